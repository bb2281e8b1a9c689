"""From a data file to batches.

`files` and `text_files` read rows, `layouts` and `messages` turn each into a `conversation`, `template` renders that
and finds its answers, and the `collator` labels them and adds the `media`. `survey` checks all rows before training.
`sampler` packs rows to a budget, and `packing` flattens a pack into one row.
"""
