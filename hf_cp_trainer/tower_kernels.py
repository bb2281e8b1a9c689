"""How the towers compute during a step: their precision, their kernels, and the merge of their features.

Nothing here depends on sharding. It keeps one rank's part of a long video from being slow, large or wrong.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from . import upstream
from .anatomy import Anatomy, named, parameters, source_of
from .session import Session
from .tower_rotary import rotating_in_two_passes

BY_LENGTH = "flash_by_length"  # with "flash" in the name, a tower passes its items' boundaries instead of looping


def is_batch_norm(module: nn.Module) -> bool:
    return "BatchNorm" in type(module).__name__


@contextmanager
def tuned_towers(anatomy: Anatomy, session: Session) -> Iterator[None]:
    """Open for a whole step, so that recomputation runs the same code."""
    accelerator = session.mesh.accelerator
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(accelerator.mixed_precision)
    with ExitStack() as stack:
        for tower in anatomy.towers().values():
            norms = list(filter(is_batch_norm, tower.modules()))
            if dtype and isinstance(anatomy.model, FSDPModule):
                # FSDP2 casts the weights in place of autocast. A tower that was loaded in fp32 still meets that, in
                # its buffers and its own casts.
                if anatomy.outer.config.dtype != dtype:
                    autocast = torch.autocast(accelerator.device.type, dtype)
                    stack.enter_context(upstream.patched(tower, "forward", autocast(tower.forward)))
                for norm in norms:
                    stack.enter_context(upstream.patched(norm, "forward", partial(_like_buffers, norm, norm.forward)))
            if norms and isinstance(tower, PreTrainedModel) and upstream.attention_of(tower.config) == "sdpa":
                # Through BatchNorm, padding reaches the loss, and fused SDPA gets fully masked rows' gradients wrong.
                stack.enter_context(upstream.attention_replaced(tower.config, "eager"))
            stack.enter_context(rotating_in_two_passes(tower))
            for conv in tower.modules():
                if type(conv) is nn.Conv3d and "forward" not in vars(conv):
                    stack.enter_context(upstream.patched(conv, "forward", partial(_embed_patches, conv)))
            for module in filter(_loops_over_items, tower.modules()):
                stack.enter_context(upstream.patched(module, "config", copy.copy(module.config)))
                stack.enter_context(upstream.attention_replaced(module.config, BY_LENGTH))
                if "max_seqlen" in parameters(module.forward):
                    stack.enter_context(upstream.patched(module, "forward", partial(_without_longest, module.forward)))
        yield


def _embed_patches(conv: Any, input: Tensor) -> Tensor:
    """A kernel that covers its whole input is a matrix product, for which cuDNN has no fast convolution."""
    plain = (conv.groups, conv.padding, conv.dilation) == (1, (0, 0, 0), (1, 1, 1))
    if not plain or input.shape[1:] != conv.weight.shape[1:]:
        return nn.Conv3d.forward(conv, input)
    return nn.functional.linear(input.flatten(1), conv.weight.flatten(1), conv.bias).unflatten(1, (-1, 1, 1, 1))


def _without_longest(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Each layer would wait for the device to learn the longest item's length, which `_attend_by_length` ignores."""
    return forward(**(named(forward, args, kwargs) or {}) | {"max_seqlen": 1})


def _like_buffers(norm: nn.Module, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    statistics = next(norm.buffers(), None)
    with ExitStack() as stack:
        for name, parameter in norm.named_parameters(recurse=False) if statistics is not None else ():
            stack.enter_context(upstream.patched(norm, name, parameter.to(statistics)))
        return forward(*args, **kwargs)


def _loops_over_items(module: nn.Module) -> bool:
    """Whether this attention calls SDPA once for each frame, and would give a flash kernel only their boundaries."""
    if upstream.attention_of(vars(module).get("config")) != "sdpa" or isinstance(module, PreTrainedModel):
        return False
    marks = ("is_flash_attention_requested", "attention_mask=None", "cu_seq_lens_q=cu_seqlens", "in zip(*splits)")
    return all(mark in source_of(type(module).forward) for mark in marks)


def _attend_by_length(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """One SDPA call for each run of items of one length. `[1, heads, tokens, dim]` to `[1, tokens, heads, dim]`."""
    if (edges := kwargs.pop("cu_seq_lens_q", None)) is None:
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)
    if "runs" not in vars(edges):  # wait for the device in the first layer only
        edges.runs = [(len(list(run)), length) for length, run in groupby(edges.diff().tolist())]
    runs = edges.runs
    tokens = [x.squeeze(0).transpose(0, 1) for x in (query, key, value)]  # the backward of an index or a split copies
    parts = [x.split([count * length for count, length in runs]) if len(runs) > 1 else [x] for x in tokens]
    outputs = [
        sdpa_attention_forward(module, *(x.unflatten(0, run).transpose(1, 2) for x in qkv), *args, **kwargs)[0]
        for run, *qkv in zip(runs, *parts, strict=True)
    ]
    outputs = [out.flatten(0, 1) for out in outputs]
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[None], None


def merging_by_token() -> Any:
    """A context in which `masked_scatter` moves whole tokens. By element, its backward takes 24 bytes for each."""
    by_element = Tensor.masked_scatter

    def masked_scatter(self: Tensor, mask: Tensor, source: Tensor) -> Tensor:
        same_along_width = mask.ndim == self.ndim == 3 and (mask.shape[2] == 1 or mask.stride(2) == 0)
        if same_along_width and mask.shape[:2] == self.shape[:2] and source.dtype == self.dtype:
            tokens = mask[..., 0].flatten().nonzero()[:, 0]
            if source.numel() == len(tokens) * self.shape[2]:
                return self.flatten(0, 1).index_put((tokens,), source.reshape(-1, self.shape[2])).view_as(self)
        return by_element(self, mask, source)

    return patch.object(Tensor, "masked_scatter", masked_scatter)


AttentionInterface.register(BY_LENGTH, _attend_by_length)
