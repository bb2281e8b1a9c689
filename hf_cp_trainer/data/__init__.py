"""From a data file to batches.

- Files to rows: `files` joins `sources`, which `folders` chooses: `text_files` (with `json_files` and `tables`),
  `documents` and `arrow`.
- A row to a `conversation`: `layouts`, `messages`, `parts` and `media` read its `fields`, and `leftovers` judges the
  keys that they pass over, by their `key_names` and values. `control_tokens` keeps its text from acting as markup.
- A conversation to examples: `rendering` runs the `template` and finds the `answers`, `processing` adds the media's
  tokens, and `labels` marks what is learnt. A long text is cut into `pieces`. The `collator` joins these steps.
- Media: `decoding` reads images and sound. `video_sampling` chooses `clips`, which `video` decodes by their
  `timeline`, and `frames` hands to the processor.
- Before training: `survey` checks all rows in `workers`, and the `cache` keeps the result for an `inventory`.
- An epoch: the `mixture` holds rows out, and takes the `amounts` that the user asks for.
- Batches: `sampler` packs examples to a budget, and `packing` flattens a pack into one sequence.
"""
