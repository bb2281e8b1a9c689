"""Layers whose weights are split between ranks: expert, tensor and sequence parallelism."""
