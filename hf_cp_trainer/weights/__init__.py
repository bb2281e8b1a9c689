"""The model's weights under FSDP2: sharding them, their gradients and optimizers, and using them between steps."""
