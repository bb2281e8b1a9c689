"""Running a token-wise module on a few tokens at a time, forward and backward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from . import upstream

MOST_NARROW_SUMS = 8  # a longer sum of 16-bit gradients would round too often


class Gradients:
    """The gradient of an input that is processed in chunks, and of the parameters that process it."""

    def __init__(self, x: Tensor, parameters: Sequence[Tensor], chunks: int) -> None:
        self.x, self.parameters, self.wide = torch.empty_like(x), parameters, chunks > MOST_NARROW_SUMS
        self.totals: list[Tensor | None] = [None] * len(parameters)

    def add(self, span: slice, chunk: Tensor, output: Tensor | GradientEdge, grad: Tensor) -> None:
        outputs: list[Any] = [output]
        self.x[:, span], *parts = torch.autograd.grad(outputs, [chunk, *self.parameters], [grad], allow_unused=True)
        for i, (total, part) in enumerate(zip(self.totals, parts, strict=True)):
            if part is not None:
                self.totals[i] = (part.float() if self.wide else part) if total is None else total.add_(part)

    def result(self) -> list[Tensor | None]:
        pairs = zip(self.totals, self.parameters, strict=True)
        return [self.x, *(None if total is None else total.to(parameter.dtype) for total, parameter in pairs)]


def spans(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


def trainable(module: nn.Module) -> list[Tensor]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


@contextmanager
def chunked_mlps(layers: nn.Module, size: int) -> Iterator[None]:
    """Make dense MLPs that get more than `size` tokens hold the activations of only that many."""
    with ExitStack() as stack:
        for module in layers.modules():
            if type(module).__name__.endswith("MLP"):
                parts = [name.lower() for name, _ in module.named_modules()]
                if not any(word in name for name in parts for word in ("expert", "router", "conv")):
                    stack.enter_context(
                        upstream.patched(module, "forward", partial(_mlp, module, module.forward, size))
                    )
        yield


def _mlp(module: nn.Module, forward: Callable[..., Any], size: int, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 1 or args[0].ndim != 3 or args[0].shape[:2].numel() <= size:
        return forward(*args, **kwargs)
    return _in_chunks(module, forward, size, args[0])


@torch.compiler.disable
def _in_chunks(module: nn.Module, forward: Callable[..., Any], size: int, x: Tensor) -> Tensor:
    parameters = trainable(module)
    saved = _Save.apply(x.flatten(0, 1)[None], *parameters)
    return _Chunks.apply(forward, size, saved.grad_fn, saved, *parameters)[0].unflatten(0, x.shape[:2])


class _Save(torch.autograd.Function):
    """Saves the MLP's input *before* it runs. A layer's recomputation can then stop here, and skip the MLP."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.count = len(parameters)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return grads[0], *[None] * ctx.count


class _Chunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Callable, size: int, saver: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        kind = x.device.type
        ctx.run, ctx.spans, ctx.saver, ctx.parameters = forward, spans(x.shape[1], size), saver, parameters
        ctx.autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        ctx.random = torch.get_rng_state() if kind == "cpu" else torch.get_device_module(kind).get_rng_state(x.device)
        return torch.cat([forward(x[:, span]) for span in ctx.spans], 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (x,) = ctx.saver.saved_tensors
        gradients, kind = Gradients(x, ctx.parameters, len(ctx.spans)), x.device.type
        with upstream.rng_forked(x.device):
            (torch if kind == "cpu" else torch.get_device_module(kind)).set_rng_state(ctx.random)
            for span in ctx.spans:
                chunk = x[:, span].detach().requires_grad_()
                with torch.enable_grad(), torch.autocast(kind, *ctx.autocast):
                    output = ctx.run(chunk)
                gradients.add(span, chunk, output, grads[0][:, span])
        return None, None, None, *gradients.result()
