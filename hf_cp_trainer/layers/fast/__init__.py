"""Faster forms of what treats each token alone: `pointwise` norms and RoPE, `gated_mlp`, `lora`, and `experts`."""
