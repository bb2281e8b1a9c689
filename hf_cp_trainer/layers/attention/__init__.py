"""Attention across the ranks: Ulysses (all-to-all) inside a node, a ring beyond it, and any mix of the two.

One call goes through these modules, in this order:

- `interface` is what the model calls, and `checks` refuses what would not be exact.
- `masks` turns the model's mask into a range of keys for each query.
- `schedule` orders a rank's tokens, and covers their mask with `kernels`.
- `function` is the autograd function, in which `ulysses` and `ring`, or `window`, move the tensors.

Position biases (`band`, `near_keys`) and sparse attention leave the queries on their rank, and run in `tiles`.
"""
