"""What `hf-cp-trainer train` does: an ordinary use of the reader, the collator, the sampler and the trainer."""
