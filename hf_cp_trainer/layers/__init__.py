"""The code that runs inside the decoder, on one rank's shard of the tokens.

`attention`, `sparse`, `recurrent` and `halo` mix tokens, and so communicate. `rope`, `mlp` and `fast` do not.
Each layer reads the call's `ShardPlan` from the active `ShardContext`, and knows nothing of the engine or of `Trainer`.
"""
