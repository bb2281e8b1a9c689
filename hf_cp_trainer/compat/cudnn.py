"""The top-k attention of `nvidia-cudnn-frontend`, which calls it experimental."""

from functools import cache
from importlib import import_module
from typing import Any

from hf_cp_trainer.compat.python import is_installed


@cache
def top_k_kernels() -> Any:
    """Return the package's `DSA` namespace, or `None` if no known release is installed."""
    return import_module("cudnn").DSA if is_installed("nvidia-cudnn-frontend", ">=1.35.1,<1.36") else None
