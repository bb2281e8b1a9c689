"""The work of `hf-cp-trainer train`: an ordinary use of the reader, the collator, the sampler and the trainer."""
