"""Running dense MLPs on a few tokens at a time, forward and backward."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import random_state, replayed
from hf_cp_trainer.layers.chunks import ChunkGradients
from hf_cp_trainer.layers.patch import Undoable
from hf_cp_trainer.model.introspection import parameters, trainable
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.model.settings import Settings
from hf_cp_trainer.model.users_code import has_hook
from hf_cp_trainer.tensors import spans


def chunk_mlp(module: nn.Module, size: int) -> Undoable:
    """Make a dense MLP that gets more than `size` tokens hold the activations of only that many."""
    return patched(module, "forward", partial(_mlp, module, module.forward, size))


def mlps(parts: ModelParts) -> list[nn.Module]:
    return list(dense_mlps(parts.layers, parts.width))


def dense_mlps(module: nn.Module, width: int) -> Iterator[nn.Module]:
    """Yield the outermost modules that take one tensor, and project from the hidden `width` and back to it.

    Attention and recurrent layers take more arguments, and experts lie in a list or in a 3-D weight.
    """
    for child in module.children():
        projections = sum(width in _sides(part) for part in child.children())
        if projections >= 2 and len(parameters(child.forward)) == 1 and not _has_experts(child):
            yield child
        else:
            yield from dense_mlps(child, width)


def _sides(linear: Any) -> tuple[int, ...]:
    """A quantized weight does not have its matrix's shape, and GPT-2's projections do not name their sizes."""
    if hasattr(linear, "in_features"):
        return linear.in_features, linear.out_features
    shape = tuple(getattr(getattr(linear, "weight", None), "shape", ()))
    return shape if len(shape) == 2 else ()


def _has_experts(module: nn.Module) -> bool:
    stacked = any(parameter.ndim > 2 for parameter in module.parameters())
    return stacked or any(isinstance(part, nn.ModuleList) for part in module.modules())


class SavedEarly(torch.autograd.Function):
    """Saves a function's inputs *before* it runs. A layer's recomputation can then stop here, and skip the function.

    It returns the first of them. The function takes that, and finds them all in the `saved_tensors` of its `grad_fn`.
    """

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return tensors[0].view_as(tensors[0])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return grads[0], *[None] * (len(ctx.needs_input_grad) - 1)


def _mlp(module: nn.Module, forward: Callable[..., Any], size: int, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 1 or args[0].ndim != 3 or args[0].shape[:2].numel() <= size:
        return forward(*args, **kwargs)
    if any(has_hook(part) for part in module.modules() if part is not module):  # a chunk's values have no gradient
        return forward(*args, **kwargs)
    return _in_chunks(module, forward, size, args[0])


@torch.compiler.disable
def _in_chunks(module: nn.Module, forward: Callable[..., Any], size: int, x: Tensor) -> Tensor:
    parameters = trainable(module)
    saved = SavedEarly.apply(x.flatten(0, 1)[None], *parameters)
    return _Chunks.apply(module, forward, size, saved.grad_fn, saved, *parameters)[0].unflatten(0, x.shape[:2])


class _Chunks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, module: nn.Module, forward: Callable, size: int, saver: Any, x: Tensor, *parameters: Tensor
    ) -> Tensor:
        kind = x.device.type
        ctx.run, ctx.spans, ctx.saver, ctx.parameters = forward, spans(x.shape[1], size), saver, parameters
        ctx.autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        ctx.random, ctx.settings = random_state(x.device), Settings(module.modules())
        return torch.cat([forward(x[:, span]) for span in ctx.spans], 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        x, *_ = ctx.saver.saved_tensors
        gradients, kind = ChunkGradients(x, ctx.parameters, len(ctx.spans)), x.device.type
        with replayed(ctx.random, x.device), ctx.settings.restored():
            for span in ctx.spans:
                chunk = x[:, span].detach().requires_grad_()
                with torch.enable_grad(), torch.autocast(kind, *ctx.autocast):
                    output = ctx.run(chunk)
                gradients.add(span, chunk, output, grads[0][:, span])
        return None, None, None, None, *gradients.result()
