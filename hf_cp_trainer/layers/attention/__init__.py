"""Attention across the ranks: Ulysses (all-to-all) inside a node, a ring beyond it, and any mix of the two.

`interface` is what the model calls. `masks` turns the model's mask into ranges of keys, `schedule` orders the tokens
and assigns `kernels` to them, and `ulysses`, `ring` and `window` move the tensors inside one autograd `function`.
"""
