"""From a data file to batches.

`files` reads rows, `layouts` and `messages` turn each into a `conversation`, `template` renders and labels that, and
the `collator` adds its media. `sampler` packs rows to a budget, and `packing` flattens a pack into one row.
"""
