"""Reading a model without changing it: its parts, its family, and the probe that refuses what is not exact."""
