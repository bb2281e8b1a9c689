"""Attention on one device. A new kernel is a file with a `base.Kernel`, and a condition in `choice`."""
