"""Ranks: their groups, differentiable collectives, and what a group must agree on (errors, batches, randomness)."""
