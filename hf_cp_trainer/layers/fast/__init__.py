"""Faster forms of what treats each token alone: `pointwise` norms and RoPE, `lora`, and `experts`."""
