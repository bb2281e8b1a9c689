"""What runs inside the decoder on a shard: attention and recurrent layers, which communicate, RoPE, and MLP chunks.

Each finds the call's `ShardContext`, and knows nothing of the engine or of `Trainer`.
"""
