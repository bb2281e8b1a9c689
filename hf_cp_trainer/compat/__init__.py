"""Each private name of another library that this package uses, and each workaround for a fault in one.

There is a file for each library. `tests/unit/compat` and `tests/parity/compat` fail when a name changes, and when a
workaround is no longer needed.
"""
