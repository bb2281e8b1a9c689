"""The standard loss, computed on each rank's own tokens, a chunk of logits at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional as F

from . import upstream
from .chunks import Gradients, spans, trainable
from .deferred import Deferred

SOFTMAX_ELEMENTS = 2**25  # the logits that are in fp32 at once


def sharded_loss(logits: Deferred, targets: Tensor, count: Tensor | float | None, ignore: int) -> Tensor:
    """Return the summed loss of the whole rows, divided by `count` or else by their number of targets."""
    plan, head, hidden = logits.plan, logits.head, logits.local
    assert head is not None
    targets = targets.to(hidden.device).reshape(plan.layout.rows, plan.layout.length)
    divisor = torch.as_tensor((targets != ignore).sum() if count is None else count, device=hidden.device).float()
    targets = plan.layout.cut(targets, fill=ignore).flatten()
    # A rank with no target still scores one ignored token, so that every rank has the same gradients to reduce.
    scored = (targets != ignore).nonzero()[:, 0]
    scored = scored if len(scored) else scored.new_zeros(1)
    if len(scored) < len(targets):
        hidden, targets = hidden.flatten(0, 1).index_select(0, scored), targets[scored]
    # Dividing in fp32 keeps the count from being rounded, but fp16 gradients would underflow before they are scaled.
    half = hidden.dtype == torch.float16 or (
        torch.is_autocast_enabled(hidden.device.type) and torch.get_autocast_dtype(hidden.device.type) == torch.float16
    )
    early, late = (1.0, divisor) if half else (divisor, 1.0)
    project = head.forward

    def score(x: Tensor, chosen: Tensor) -> Tensor:
        for step in logits.steps:
            x = step(x)
        return F.cross_entropy(x.float(), chosen, ignore_index=ignore, reduction="sum") / early

    def run(x: Tensor) -> Tensor:
        with upstream.patched(head, "forward", project), _hooks(head, fsdp=False, every=hooks):
            size = plan.config.loss_chunk_tokens
            return _ChunkedLoss.apply(head, score, targets, size, torch.is_grad_enabled(), x, *trainable(head))

    # FSDP2 sees one call of the head, whatever the number of chunks. All other hooks see each chunk.
    hooks = upstream.forward_hooks(head)
    with upstream.patched(head, "forward", run), _hooks(head, fsdp=True, every=hooks):
        local = upstream.call_with_hooks(head, hidden.reshape(1, -1, hidden.shape[-1]))
    return plan.cp.sum(local) / late


def _hooks(head: nn.Module, fsdp: bool, every: Any) -> Any:
    return upstream.hooks_filtered(head, every, lambda code: upstream.is_fsdp_code(code) == fsdp)


class _ChunkedLoss(torch.autograd.Function):
    """Takes the gradients while each chunk's logits exist, so that nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any, head: nn.Module, score: Callable, targets: Tensor, size: int, learn: bool, x: Tensor, *weights: Tensor
    ) -> Tensor:
        total, chunks = x.new_zeros((), dtype=torch.float32), spans(len(targets), size)
        gradients = Gradients(x, weights, len(chunks)) if learn else None
        for span in chunks:
            chunk = x[:, span].detach().requires_grad_(learn)
            with torch.set_grad_enabled(learn):
                logits = upstream.call_with_hooks(head, chunk)
            grad = torch.empty_like(logits) if learn else logits
            for rows in spans(chunk.shape[1], max(1, SOFTMAX_ELEMENTS // logits.shape[-1])):
                part = logits[0, rows].detach().requires_grad_(learn)
                with torch.set_grad_enabled(learn):
                    loss = score(part, targets[span][rows])
                total += loss.detach()
                if learn:
                    grad[0, rows] = torch.autograd.grad(loss, part)[0]
            edge = get_gradient_edge(logits) if gradients else None
            del logits, part, loss  # before the head's gradient is made
            if gradients and edge:
                gradients.add(span, chunk, edge, grad)
            del grad, edge
        if gradients:
            ctx.save_for_backward(*gradients.result())
        return total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return *[None] * 5, *(None if x is None else x * grads[0] for x in ctx.saved_tensors)
