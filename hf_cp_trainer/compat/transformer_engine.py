"""The inner attention functions of Transformer Engine."""

from functools import cache
from typing import Any

from hf_cp_trainer.compat.python import is_installed


@cache
def fused_attention() -> Any:
    """Return Transformer Engine's kernels, or `None`. Unlike its module, they give and take the log-sum-exp."""
    try:
        if is_installed("transformer_engine", "==2.21.*"):
            from transformer_engine.pytorch.cpp_extensions import fused_attn

            return fused_attn
    except (ImportError, OSError, RuntimeError):  # built for another torch or CUDA
        pass
    return None
