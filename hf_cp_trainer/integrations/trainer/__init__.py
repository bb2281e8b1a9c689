"""`ContextParallelTrainer`, in `core`, and the `Trainer` subclasses that it is made of: one for each concern."""
