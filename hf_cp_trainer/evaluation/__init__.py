"""What `hf-cp-trainer evaluate` does: the loss by position, the needle test, and their table and picture."""
