"""Fused forms of layers that treat each token alone: `pointwise` norms and RoPE, `gated_mlp`, `lora` and `experts`.

Each replaces the model's own code only where `guards` allows it. `fusion` compiles their small operations.
"""
