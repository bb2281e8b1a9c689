"""Patches that keep a tower's numbers right: in mixed precision under FSDP2, and in front of BatchNorm."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import BatchNorm
from hf_cp_trainer.compat.transformers import attention_of, attention_replaced
from hf_cp_trainer.layers.patch import Undoable
from hf_cp_trainer.model.parts import ModelParts


@contextmanager
def in_mixed_precision(
    tower: nn.Module, parts: ModelParts, dtype: torch.dtype | None, device: torch.device
) -> Iterator[None]:
    """Run a tower under autocast. FSDP2 casts only its weights, while its buffers and its own casts stay in fp32.

    Args:
        tower: The module to patch.
        parts: Its model. Nothing changes unless that is an FSDP2 unit.
        dtype: The dtype of mixed precision, or `None` without it.
        device: Where the tower runs.
    """
    with ExitStack() as stack:
        if dtype and isinstance(parts.model, FSDPModule):
            if parts.outer.config.dtype != dtype:
                stack.enter_context(patched(tower, "forward", torch.autocast(device.type, dtype)(tower.forward)))
            for norm in _batch_norms(tower):
                stack.enter_context(patched(norm, "forward", partial(_call_in_dtype_of_buffers, norm, norm.forward)))
        yield


def towers_with_batch_norm(parts: ModelParts) -> list[PreTrainedModel]:
    """Return the towers that are Hugging Face models and contain a BatchNorm."""
    return [tower for tower in parts.towers().values() if isinstance(tower, PreTrainedModel) and _batch_norms(tower)]


def use_eager_attention(tower: PreTrainedModel, _: object) -> Undoable:
    """Make a tower use eager attention in place of SDPA.

    Fused SDPA gets the gradients of fully masked queries wrong. Those are padding, which BatchNorm lets reach the loss.
    """
    return attention_replaced(tower.config, "eager") if attention_of(tower.config) == "sdpa" else nullcontext()


def _batch_norms(tower: nn.Module) -> list[nn.Module]:
    return [module for module in tower.modules() if isinstance(module, BatchNorm)]


def _call_in_dtype_of_buffers(
    norm: nn.Module, forward: Callable[..., Tensor], *args: Tensor, **kwargs: Tensor
) -> Tensor:
    """Call a BatchNorm with its parameters cast to the dtype of its running statistics, which they must match."""
    statistics = next(norm.buffers(), None)
    with ExitStack() as stack:
        if statistics is not None:
            for name, parameter in norm.named_parameters(recurse=False):
                stack.enter_context(patched(norm, name, parameter.to(statistics)))
        return forward(*args, **kwargs)
