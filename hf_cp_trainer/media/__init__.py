"""Images, video and audio, from the batch to the decoder's input.

A multimodal model encodes its media with *towers*, and *merges* their features into the text's embeddings. No rank
should do all of that for a long video, so the ranks share both steps, while the model's own code stays as it is:

    pixels -> towers: each rank encodes some items -> merge, on ids in place of values -> each rank fetches its tokens'

- The towers: start at `towers.py`.
- The merge: start at `lazy_embeddings.py`. `merge.py` decides when it is lazy.
- `merge_hook.py` serves models that merge their media themselves.
- `mrope.py` handles the positions that a model computes for its media's tokens.
- `attention.py`, `patch_embedding.py` and `rotary.py` make towers faster.
- `precision.py` and `batch_norm.py` keep their numbers right.
"""
