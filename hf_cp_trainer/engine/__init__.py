"""The engine: preparing a model, opening a step, and running a forward call with the decoder sharded.

Read it from the top down: `engine` opens a step, `forward` runs a call, and `decoder` shards the sequences.
`patches` lists every change to the user's model. The engine knows nothing of `Trainer`, Accelerate or TRL.
"""
