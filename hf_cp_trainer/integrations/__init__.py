"""The engine under Accelerate, `Trainer` and TRL, in a package for each. Each builds on the one before."""
