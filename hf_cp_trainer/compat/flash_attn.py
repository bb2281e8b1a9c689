"""FlashAttention 4's inner functions. Its public ones cannot take the log-sum-exp of a larger softmax."""

import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from inspect import signature
from typing import Any

from huggingface_hub.constants import HF_ASSETS_CACHE
from torch import Tensor

from hf_cp_trainer.compat.python import environment_defaults, is_installed, patched
from hf_cp_trainer.errors import warn_once

_OPTIONS = {
    "softmax_scale", "causal", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k", "window_size_left",
    "window_size_right",
}  # fmt: skip
# Read on import. By default it compiles again in each process, and the folder of its cache is one that all users share.
_DISK_CACHE = {
    "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "1",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": os.path.join(HF_ASSETS_CACHE, "hf_cp_trainer", "flash_attention_4"),
}


@cache
def has_flash4() -> bool:
    """Whether a known release is installed and its functions take the expected arguments. It warns if not."""
    if not is_installed("flash-attn-4", ">=4.0.0b43,<4.1"):
        return False
    try:
        with environment_defaults(_DISK_CACHE):
            from flash_attn.cute import interface

        _check_signature(interface._flash_attn_fwd, ["q", "k", "v"], _OPTIONS | {"return_lse"})
        _check_signature(interface._flash_attn_bwd, ["q", "k", "v", "out", "dout", "lse"], _OPTIONS)
    except Exception as error:  # it fails in many ways with another release of CUTLASS
        warn_once(f"FlashAttention 4 is installed, but cannot be used: {error!r}. Using torch's kernels.")
        return False
    warnings.filterwarnings("ignore", "Argument aux_data")  # CUTLASS says so of each call
    return True


def flash4_forward(*args: Any, **kwargs: Any) -> Any:
    from flash_attn.cute.interface import _flash_attn_fwd

    return _flash_attn_fwd(*args, **kwargs)


def flash4_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    """Run bidirectional attention on `[items, tokens, heads, dim]`, with autograd."""
    from flash_attn.cute.interface import flash_attn_func

    return flash_attn_func(q, k, v, softmax_scale=scale)[0]


def flash4_backward(*args: Any, **kwargs: Any) -> Any:
    from flash_attn.cute import interface

    if not _has_tested_tiles():
        return interface._flash_attn_bwd(*args, **kwargs)
    with patched(interface, "select_bwd_config", partial(_with_taller_tiles, interface.select_bwd_config)):
        return interface._flash_attn_bwd(*args, **kwargs)


@cache
def _has_tested_tiles() -> bool:
    return is_installed("flash-attn-4", "==4.0.0b43")


def _with_taller_tiles(select: Callable[[Any], Any], inputs: Any) -> Any:
    """Choose backward tiles of 80 queries for heads of width 128.

    Under a causal mask the library takes 64, which is slower on long documents.
    """
    config = select(inputs)
    return replace(config, tile_m=80, dQ_swapAB=True) if inputs.head_dim == 128 and not inputs.local else config


def _check_signature(function: Callable[..., Any], tensors: list[str], options: set[str]) -> None:
    found = list(signature(function).parameters)
    if found[: len(tensors)] != tensors or not options.issubset(found):
        raise TypeError(f"`{function.__name__}` takes different arguments than in 4.0.0b43")
