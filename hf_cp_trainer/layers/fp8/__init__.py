"""The decoder's linear layers in FP8, by torchao's row-wise recipe.

- `recipe` says which layers those are, and patches them for a step. The weights stay as they are.
- `products` has the casts and the matrix product, from which `linear` and `gated_mlp` build their layers.

torchao's own `Float8Linear` would replace the model's modules, and cast each operand alone. Here layers share the casts
of one input, and an MLP's casts are fused with its activation. `verify --gpu --fp8` compares the two.
"""
