"""Turning examples into batches."""
