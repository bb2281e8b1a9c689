"""Running dense MLPs on one chunk of tokens at a time, forward and backward."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import random_state, replayed
from hf_cp_trainer.distributed.mesh import is_sharded
from hf_cp_trainer.layers.checkpointing import SavedInputs, SaveEarly
from hf_cp_trainer.layers.chunks import ChunkGradients
from hf_cp_trainer.layers.context import active_context, in_unbound_checkpoint
from hf_cp_trainer.layers.patch import Undoable
from hf_cp_trainer.model.introspection import parameters, trainable
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.model.settings import Settings
from hf_cp_trainer.model.users_code import has_hook
from hf_cp_trainer.tensors import ceil_div, spans


def mlps(parts: ModelParts) -> list[nn.Module]:
    """Return the dense MLPs of the decoder's layers."""
    return list(dense_mlps(parts.layers, parts.width))


def dense_mlps(module: nn.Module, hidden_size: int) -> Iterator[nn.Module]:
    """Yield the outermost modules that take one tensor, and project from `hidden_size` and back to it.

    That leaves out attention and recurrent layers, which take more arguments. Experts are left out too.
    """
    for child in module.children():
        projections = [part for part in child.children() if hidden_size in _matrix_shape(part)]
        if len(projections) >= 2 and len(parameters(child.forward)) == 1 and not _has_experts(child):
            yield child
        else:
            yield from dense_mlps(child, hidden_size)


def _matrix_shape(module: nn.Module) -> tuple[object, ...]:
    """Return the two sizes of a linear layer, in either order. For any other module, return none."""
    if hasattr(module, "in_features"):  # a quantized weight does not have its matrix's shape
        return module.in_features, module.out_features
    weight = getattr(module, "weight", None)  # GPT-2's projections do not name their sizes
    shape = tuple(getattr(weight, "shape", ()))
    return shape if len(shape) == 2 else ()


def _has_experts(module: nn.Module) -> bool:
    """Whether it holds experts, stacked in a 3-D weight or in a list of modules."""
    has_stacked_weight = any(parameter.ndim > 2 for parameter in module.parameters())
    return has_stacked_weight or any(isinstance(part, nn.ModuleList) for part in module.modules())


def chunk_mlp(module: nn.Module, size: int, communicates: bool) -> Undoable:
    """Patch a dense MLP so that it holds the activations of at most `size` tokens at a time.

    If it `communicates`, as under tensor parallelism, all ranks must run the same chunks, whatever hooks each has.
    It stays whole if other code has made FSDP2 units of its parts, whose full weights exist only during their calls.
    """
    if any(map(is_sharded, module.children())):
        return nullcontext()
    return patched(module, "forward", partial(_forward, module, module.forward, size, communicates))


def _forward(
    module: nn.Module, original: Callable[..., Tensor], size: int, communicates: bool, *args: Any, **kwargs: Any
) -> Tensor:
    """Run the MLP in chunks if its one argument is `[batch, length, hidden]`, with more than `size` tokens."""
    if kwargs or len(args) != 1 or args[0].ndim != 3 or args[0].shape[:2].numel() <= size:
        return original(*args, **kwargs)
    # A hook inside the MLP would see the values of a chunk, which have no gradient.
    if not communicates and any(has_hook(part) for part in module.modules() if part is not module):
        return original(*args, **kwargs)
    return _run_in_chunks(module, original, size, communicates, args[0])


def _planned_size(size: int) -> int:
    """Return the size of a chunk in this call of the decoder. A rank that is short of memory takes smaller ones."""
    context = None if in_unbound_checkpoint() else active_context()
    return small_chunk_tokens(size) if context and context.budget.has_small_chunks else size


def small_chunk_tokens(size: int) -> int:
    """Return what takes the place of `mlp_chunk_tokens` when memory is short."""
    return ceil_div(size, 4)


@torch.compiler.disable
def _run_in_chunks(
    module: nn.Module, original: Callable[..., Tensor], size: int, communicates: bool, x: Tensor
) -> Tensor:
    size = size if communicates else _planned_size(size)
    weights = trainable(module)
    tokens = SaveEarly.apply(x.flatten(0, 1)[None], *weights)
    out = _ChunkedMLP.apply(module, original, size, tokens.grad_fn, tokens, *weights)
    return out.squeeze(0).unflatten(0, x.shape[:2])  # the backward of `out[0]` would copy the gradient


class _ChunkedMLP(torch.autograd.Function):
    """Runs an MLP on chunks of `[1, tokens, hidden]`, and saves no activations. Backward runs each chunk again."""

    @staticmethod
    def forward(
        ctx: Any,
        module: nn.Module,
        original: Callable[..., Tensor],
        size: int,
        saved: SavedInputs,
        x: Tensor,
        *weights: Tensor,
    ) -> Tensor:
        ctx.original = original
        ctx.spans = spans(x.shape[1], size)
        ctx.saved = saved
        ctx.weights = weights
        ctx.autocast_dtype = torch.get_autocast_dtype(x.device.type)
        ctx.autocast_enabled = torch.is_autocast_enabled(x.device.type)
        ctx.random_state = random_state(x.device)
        ctx.settings = Settings(module.modules())
        return torch.cat([original(x[:, span]) for span in ctx.spans], 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (dout,) = grads
        x, *_ = ctx.saved.saved_tensors
        gradients = ChunkGradients(x, ctx.weights, len(ctx.spans))
        with replayed(ctx.random_state, x.device), ctx.settings.restored():
            for span in ctx.spans:
                chunk = x[:, span].detach().requires_grad_()
                with torch.enable_grad(), torch.autocast(x.device.type, ctx.autocast_dtype, ctx.autocast_enabled):
                    output = ctx.original(chunk)
                gradients.add(span, chunk, output, dout[:, span])
        return None, None, None, None, *gradients.result()
