"""The engine on Accelerate: `ContextParallelAccelerator`, and the base that the trainer shares with it."""
