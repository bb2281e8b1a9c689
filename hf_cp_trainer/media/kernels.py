"""How the towers compute during a step: their precision, their kernels, and the merge of their features.

Nothing here depends on sharding. It keeps one rank's part of a long video from being slow, large or wrong.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import BatchNorm
from hf_cp_trainer.compat.transformers import attention_of, attention_replaced
from hf_cp_trainer.model.parts import ModelParts


@contextmanager
def in_mixed_precision(parts: ModelParts, dtype: torch.dtype | None, device: torch.device) -> Iterator[None]:
    """FSDP2 casts weights in place of autocast. A tower in fp32 still meets that type, in its buffers and its casts."""
    with ExitStack() as stack:
        for tower in parts.towers().values() if dtype and isinstance(parts.model, FSDPModule) else ():
            if parts.outer.config.dtype != dtype:
                stack.enter_context(patched(tower, "forward", torch.autocast(device.type, dtype)(tower.forward)))
            for norm in batch_norms(tower):
                stack.enter_context(patched(norm, "forward", partial(_like_buffers, norm, norm.forward)))
        yield


@contextmanager
def eager_before_batch_norm(towers: Iterable[nn.Module]) -> Iterator[None]:
    """Through BatchNorm, padding reaches the loss, and fused SDPA gets the gradients of fully masked rows wrong."""
    with ExitStack() as stack:
        for tower in filter(batch_norms, towers):
            if isinstance(tower, PreTrainedModel) and attention_of(tower.config) == "sdpa":
                stack.enter_context(attention_replaced(tower.config, "eager"))
        yield


def batch_norms(tower: nn.Module) -> list[nn.Module]:
    return [module for module in tower.modules() if isinstance(module, BatchNorm)]


@contextmanager
def patches_by_product(modules: Iterable[nn.Module]) -> Iterator[None]:
    with ExitStack() as stack:
        for conv in filter(is_plain_conv3d, modules):
            stack.enter_context(patched(conv, "forward", partial(_embed_patches, conv)))
        yield


def is_plain_conv3d(module: nn.Module) -> bool:
    return type(module) is nn.Conv3d and "forward" not in vars(module)


def _embed_patches(conv: Any, input: Tensor) -> Tensor:
    """A kernel that covers its whole input is a matrix product, for which cuDNN has no fast convolution."""
    plain = (conv.groups, conv.padding, conv.dilation) == (1, (0, 0, 0), (1, 1, 1))
    if not plain or input.shape[1:] != conv.weight.shape[1:]:
        return nn.Conv3d.forward(conv, input)
    return nn.functional.linear(input.flatten(1), conv.weight.flatten(1), conv.bias).unflatten(1, (-1, 1, 1, 1))


def _like_buffers(norm: nn.Module, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    statistics = next(norm.buffers(), None)
    with ExitStack() as stack:
        for name, parameter in norm.named_parameters(recurse=False) if statistics is not None else ():
            stack.enter_context(patched(norm, name, parameter.to(statistics)))
        return forward(*args, **kwargs)


def merging_by_token() -> AbstractContextManager:
    """A context in which `masked_scatter` moves whole tokens. By element, its backward takes 24 bytes for each."""
    by_element = Tensor.masked_scatter

    def masked_scatter(self: Tensor, mask: Tensor, source: Tensor) -> Tensor:
        same_along_width = (
            type(self) is type(source) is Tensor
            and mask.ndim == self.ndim == 3
            and (mask.shape[2] == 1 or mask.stride(2) == 0)
        )
        if same_along_width and mask.shape[:2] == self.shape[:2] and source.dtype == self.dtype:
            tokens = mask[..., 0].flatten().nonzero()[:, 0]
            if source.numel() == len(tokens) * self.shape[2]:
                return self.flatten(0, 1).index_put((tokens,), source.reshape(-1, self.shape[2])).view_as(self)
        return by_element(self, mask, source)

    return patched(Tensor, "masked_scatter", masked_scatter)
