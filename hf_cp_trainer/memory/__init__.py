"""A rank's GPU memory: estimated before a job starts, and measured and spent while it runs.

- Before: `estimate` predicts the peak from the model's `sizes` and its `vision` tower, and `cluster` chooses `cp_size`.
  `sharding` says how the weights are divided, `wire` models the traffic, and `candidates` compares such divisions.
- During: `planner` uses free memory to recompute less, from a `measurement` of an earlier step.
- When it is short: `shortage` compares a step's `demand` with the room on the device and on the `host`. `offload` then
  moves layers' inputs to `pinned` memory. `release` frees tensors that are no longer read.
"""
