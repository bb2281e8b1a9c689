"""Attention in the towers that would call it once for each image or frame."""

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

BY_LENGTH = "flash_by_length"  # with "flash" in the name, a tower passes its items' boundaries instead of looping
# cuDNN is left out: it takes 0.1 s to plan for each new number or size of images.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention_loops(parts: ModelParts) -> list[nn.Module]:
    return list(filter(loops_over_items, parts.tower_modules()))


@contextmanager
def attend_by_length(module: nn.Module, _: object = None) -> Iterator[None]:
    """Make one attention module call `_attend_by_length`, through a config of its own."""
    if not loops_over_items(module):  # its config has changed since it was found
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(patched(module, "config", copy.copy(module.config)))
        stack.enter_context(attention_replaced(module.config, BY_LENGTH))
        if "max_seqlen" in parameters(module.forward):
            stack.enter_context(patched(module, "forward", partial(_without_longest, module.forward)))
        yield


def loops_over_items(module: nn.Module) -> bool:
    """Whether this is attention that takes its items' boundaries and no mask, and so calls SDPA once for each."""
    if attention_of(vars(module).get("config")) != "sdpa" or "scaling" not in vars(module) or is_custom(module):
        return False
    taken = parameters(type(module).forward)
    return "cu_seqlens" in taken and "attention_mask" not in taken


def _without_longest(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Each layer would wait for the device to learn the longest item's length, which `_attend_by_length` ignores."""
    return forward(**(named(forward, args, kwargs) or {}) | {"max_seqlen": 1})


def _attend_by_length(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """One call for each run of items of one length. `[1, heads, tokens, dim]` to `[1, tokens, heads, dim]`."""
    if (edges := kwargs.pop("cu_seq_lens_q", None)) is None:
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)
    if "runs" not in vars(edges):  # wait for the device in the first layer only
        edges.runs = [(len(list(run)), length) for length, run in groupby(edges.diff().tolist())]
    runs = edges.runs
    tokens = [x.squeeze(0).transpose(0, 1) for x in (query, key, value)]  # the backward of an index or a split copies
    parts = [x.split([count * length for count, length in runs]) if len(runs) > 1 else [x] for x in tokens]
    outputs = [
        _attend_within_items(module, *(x.unflatten(0, run) for x in qkv), *args, **kwargs).flatten(0, 1)
        for run, *qkv in zip(runs, *parts, strict=True)
    ]
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[None], None


def _attend_within_items(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The tensors and the result are `[items, tokens, heads, dim]`."""
    if not args and _suits_flash4(q, k, v, kwargs):
        return flash4_attention(q, k, v, kwargs.get("scaling"))
    with sdpa_kernel(SDPA_BACKENDS):
        return sdpa_attention_forward(module, *(x.transpose(1, 2) for x in (q, k, v)), *args, **kwargs)[0]


def _suits_flash4(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> bool:
    is_full = options.get("is_causal") is False and options.get("attention_mask") is None
    if not (is_full and q.dtype == k.dtype == v.dtype) or torch.compiler.is_compiling() or in_selective_checkpoint():
        return False
    scores = Scores(1.0, dropout=options.get("dropout", 0.0))
    return Problem(scores, q.shape[2], (k.shape[3], v.shape[3]), q.dtype, q.device).has_flash4


AttentionInterface.register(BY_LENGTH, _attend_by_length)
