"""The standard loss, computed on each rank's own tokens, a chunk of logits at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

from hf_cp_trainer.compat.fsdp import is_fsdp_code
from hf_cp_trainer.compat.liger import liger_cross_entropy
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import call_with_hooks, forward_hooks, hooks_filtered
from hf_cp_trainer.layers.chunks import ChunkGradients
from hf_cp_trainer.loss.deferred import Deferred, Transform
from hf_cp_trainer.model.introspection import trainable
from hf_cp_trainer.tensors import spans

SOFTMAX_ELEMENTS = 2**25  # the logits that are in fp32 at once


def summed_cross_entropy(logits: Deferred, targets: Tensor, ignore: int, liger: bool) -> Tensor:
    """Return the sum over the whole rows."""
    context, head, hidden = logits.context, logits.head, logits.local
    assert head is not None
    targets = targets.to(hidden.device).reshape(context.layout.rows, context.layout.length)
    targets = context.layout.shard(targets, fill=ignore).flatten()
    # A rank with no target still scores one ignored token, so that every rank has the same gradients to reduce.
    scored = (targets != ignore).nonzero()[:, 0]
    scored = scored if len(scored) else scored.new_zeros(1)
    if len(scored) < len(targets):
        hidden, targets = hidden.flatten(0, 1).index_select(0, scored), targets[scored]
    project = head.forward

    def run(x: Tensor) -> Tensor:
        with patched(head, "forward", project), _hooks(head, fsdp=False, every=hooks):
            score = partial(_score_chunk, logits.steps, ignore, liger)
            size = context.config.loss_chunk_tokens
            return _ChunkedLoss.apply(head, score, targets, size, torch.is_grad_enabled(), x, *trainable(head))

    # FSDP2 sees one call of the head, whatever the number of chunks. All other hooks see each chunk.
    hooks = forward_hooks(head)
    with patched(head, "forward", run), _hooks(head, fsdp=True, every=hooks):
        local = call_with_hooks(head, hidden.reshape(1, -1, hidden.shape[-1]))
    return context.cp.sum(local)


def _hooks(head: nn.Module, fsdp: bool, every: Any) -> Any:
    return hooks_filtered(head, every, lambda hook: is_fsdp_code(hook) == fsdp)


def _score_chunk(
    steps: Sequence[Transform], ignore: int, liger: bool, logits: Tensor, targets: Tensor, grad: Tensor | None
) -> Tensor:
    """Return the summed cross-entropy, and write its gradient into `grad`."""
    if liger and grad is not None and grad.is_contiguous() and not steps:
        return liger_cross_entropy(grad.copy_(logits.detach()), targets, ignore)  # the head may need `logits`
    parts = spans(len(logits), max(1, SOFTMAX_ELEMENTS // logits.shape[-1]))
    losses = [_score(steps, ignore, logits[at], targets[at], None if grad is None else grad[at]) for at in parts]
    return torch.stack(losses).sum()


def _score(steps: Sequence[Transform], ignore: int, logits: Tensor, targets: Tensor, grad: Tensor | None) -> Tensor:
    start = logits = logits.detach().requires_grad_(grad is not None)
    with torch.enable_grad():
        for step in steps:
            logits = step(logits)
    log_probs = logits.detach().float().log_softmax(-1)
    loss = F.nll_loss(log_probs, targets, ignore_index=ignore, reduction="sum")
    if grad is not None:
        scored = (targets != ignore)[:, None]
        chosen = targets[:, None] * scored
        slope = grad if logits is start else torch.empty_like(logits)
        torch.exp(log_probs, out=slope).scatter_(1, chosen, log_probs.gather(1, chosen).expm1().to(slope.dtype))
        if len(targets) == 1:  # only a lone token can be an ignored one
            slope *= scored
        if logits is not start:
            grad.copy_(torch.autograd.grad(logits, start, slope)[0])
    return loss


class _ChunkedLoss(torch.autograd.Function):
    """Takes the gradients while each chunk's logits exist, so that nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any, head: nn.Module, score: Callable, targets: Tensor, size: int, learn: bool, x: Tensor, *weights: Tensor
    ) -> Tensor:
        total, chunks = x.new_zeros((), dtype=torch.float32), spans(len(targets), size)
        gradients = ChunkGradients(x, weights, len(chunks)) if learn else None
        for span in chunks:
            chunk = x[:, span].detach().requires_grad_(learn)
            with torch.set_grad_enabled(learn):
                logits = call_with_hooks(head, chunk)
            grad = torch.empty_like(logits)
            total += score(logits[0], targets[span], grad[0] if learn else None)
            edge = get_gradient_edge(logits) if gradients else None
            del logits  # before the head's gradient is made
            if gradients and edge:
                gradients.add(span, chunk, edge, grad)
            del grad, edge
        if gradients:
            ctx.save_for_backward(*gradients.result())
        return total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return *[None] * 5, *(None if x is None else _scaled(x, grads[0]) for x in ctx.saved_tensors)


def _scaled(x: Tensor, factor: Tensor) -> Tensor:
    """A plain product would first round the factor, one over the token count, to 16 bits."""
    return x * factor if isinstance(x, DTensor) else torch.mul(x, factor[None], out=torch.empty_like(x))
