"""Attention on one device. To add a kernel, write a `base.Kernel` in a new file, and select it in `choice`."""
