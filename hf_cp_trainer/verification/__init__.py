"""Checking a model on this machine: one training step on real ranks, against the unmodified model on one process.

- `compare` has `verify`, which does that on the CPU, and `on_gpus` does it in bf16 on a node's GPUs.
- `reference` runs the unmodified model, `fp8` gives it torchao's layers, and `ranks` starts the processes.
- `from_config` checks a model of which only the config is given. `shrink` builds a small model from that, and
  `samples` a batch, with media from `sample_media`.
"""
