"""Faster attention for towers that would call SDPA once for each image or frame.

Such a tower, like Qwen-VL's, concatenates its items' patches, and marks their boundaries with `cu_seqlens`. A video's
frames have one size, so consecutive items of equal length can be viewed as a batch, and need only one call:

    cu_seqlens [0, 64, 128, 192, 228]   ->   one call for 3 items of 64 tokens, and one for 1 item of 36
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_cp_trainer.compat.flash_attn import flash4_attention
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import in_selective_checkpoint
from hf_cp_trainer.compat.transformers import attention_of, attention_replaced
from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.kernels.choice import Problem
from hf_cp_trainer.model.introspection import is_custom, named, parameters
from hf_cp_trainer.model.parts import ModelParts

BY_LENGTH = "flash_by_length"  # with "flash" in the name, a tower passes `cu_seqlens` instead of looping
# cuDNN is left out: it takes 0.1 s to plan for each new number or size of images.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention_loops(parts: ModelParts) -> list[nn.Module]:
    """Return the towers' attention modules that loop over their items."""
    return list(filter(loops_over_items, parts.tower_modules()))


def loops_over_items(module: nn.Module) -> bool:
    """Whether this is a library's SDPA attention that takes `cu_seqlens` and no mask, and so loops over its items."""
    if attention_of(vars(module).get("config")) != "sdpa" or "scaling" not in vars(module) or is_custom(module):
        return False
    declared = parameters(type(module).forward)
    return "cu_seqlens" in declared and "attention_mask" not in declared


@contextmanager
def attend_by_length(module: nn.Module, _: object = None) -> Iterator[None]:
    """Make one attention module call `_attend_by_length`, by giving it a config of its own."""
    if not loops_over_items(module):  # its config has changed since it was found
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(patched(module, "config", copy.copy(module.config)))
        stack.enter_context(attention_replaced(module.config, BY_LENGTH))
        if "max_seqlen" in parameters(module.forward):
            stack.enter_context(patched(module, "forward", partial(_call_with_dummy_max_seqlen, module.forward)))
        yield


def _call_with_dummy_max_seqlen(forward: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
    """Give `forward` a `max_seqlen`, which `_attend_by_length` ignores. Each layer would wait for the device for it."""
    arguments = named(forward, args, kwargs) or {}
    return forward(**arguments | {"max_seqlen": 1})


def _attend_by_length(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """Attend within each item, with one call for each run of items of equal length.

    It is an attention function for transformers: it takes `[1, heads, tokens, dim]`, and returns
    `[1, tokens, heads, dim]` and no weights.
    """
    cu_seqlens = kwargs.pop("cu_seq_lens_q", None)
    if cu_seqlens is None:
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)
    if "runs" not in vars(cu_seqlens):  # kept on the tensor, so that only the first layer waits for the device
        cu_seqlens.runs = [(len(list(run)), length) for length, run in groupby(cu_seqlens.diff().tolist())]
    runs = cu_seqlens.runs  # the number of items in each, and their length

    # The backward of an index or a split copies. So this squeezes, and does not split a single run.
    qkv = [x.squeeze(0).transpose(0, 1) for x in (query, key, value)]
    run_lengths = [num_items * length for num_items, length in runs]
    qkv_by_run = [x.split(run_lengths) if len(runs) > 1 else [x] for x in qkv]
    outputs = [
        _attend_within_items(module, *(x.unflatten(0, run) for x in run_qkv), *args, **kwargs).flatten(0, 1)
        for run, *run_qkv in zip(runs, *qkv_by_run, strict=True)
    ]
    output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return output[None], None


def _attend_within_items(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Attend within each item of one run. The tensors and the result are `[items, tokens, heads, dim]`."""
    if not args and _can_use_flash4(q, k, v, kwargs):
        return flash4_attention(q, k, v, kwargs.get("scaling"))
    with sdpa_kernel(SDPA_BACKENDS):
        return sdpa_attention_forward(module, *(x.transpose(1, 2) for x in (q, k, v)), *args, **kwargs)[0]


def _can_use_flash4(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> bool:
    """Whether the attention has no mask, and FlashAttention 4 is installed and can run it here."""
    is_unmasked = options.get("is_causal") is False and options.get("attention_mask") is None
    has_one_dtype = q.dtype == k.dtype == v.dtype
    if not (is_unmasked and has_one_dtype) or torch.compiler.is_compiling() or in_selective_checkpoint():
        return False
    scores = Scores(1.0, dropout=options.get("dropout", 0.0))
    return Problem(scores, q.shape[2], (k.shape[3], v.shape[3]), q.dtype, q.device).has_flash4


AttentionInterface.register(BY_LENGTH, _attend_by_length)
