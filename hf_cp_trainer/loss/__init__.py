"""The loss: what it is divided by, and how it is computed without the whole logits."""
