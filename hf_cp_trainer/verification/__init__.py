"""Checking a model on this machine's CPU: real ranks against one plain process."""
