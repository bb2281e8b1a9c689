"""The standard loss in one pass: each chunk's gradient is taken while its logits exist."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor

from hf_cp_trainer.layers.chunks import ChunkGradients
from hf_cp_trainer.layers.fast.fusion import compiled_for_all_lengths
from hf_cp_trainer.loss.logits.chunks import WIDE_ELEMENTS
from hf_cp_trainer.loss.logits.evaluate import Share
from hf_cp_trainer.loss.logits.graph import Lazy, Map, Rows
from hf_cp_trainer.plan.batch import check_range
from hf_cp_trainer.tensors import pad_first_axis, spans, upload

Transform = Callable[[Tensor], Tensor]
FUSED_ELEMENTS = 2**27  # the logits that the compiled softmax sees at once: enough rows to fill a GPU


def summed_cross_entropy(logits: Lazy, targets: Tensor, ignore: int) -> Tensor | None:
    """Return the sum over the whole rows, or `None` unless the logits are a head's, scaled or capped."""
    targets = targets.flatten().cpu()
    is_scored = targets != ignore
    targets = targets[is_scored]
    check_range("labels", targets, logits.shape[-1])
    share = Share(Rows(logits.node, logits.rows.tokens[is_scored]))
    maps: list[Any] = [instruction.node for instruction in share.program[1:]]
    if not maps or not all(isinstance(node, Map) and len(node.inputs) == 1 for node in maps):
        return None
    projection, *steps = maps
    if projection.sample.dtype == torch.float16:  # the gradient must wait for the loss's scale, or it overflows
        return None
    # A rank with no target still scores one ignored token, so that every rank has the same gradients to reduce.
    count = max(1, len(share.mine))
    own = upload(pad_first_axis(share.own(targets), count, ignore), share.cp.device)
    score = partial(_score_chunk, steps, ignore, share.context.fuses)
    size, learns = share.context.config.loss_chunk_tokens, logits.node.sample.requires_grad

    def run(leaves: dict[int, Tensor], weights: list[Tensor]) -> Tensor:
        return _ChunkedLoss.apply(
            projection, score, own, size, learns, pad_first_axis(leaves[0], count)[None], *weights
        )

    return share.cp.all_reduce(share.with_heads(run, share.leaves()))


def _score_chunk(
    steps: Sequence[Transform], ignore: int, fuses: bool, logits: Tensor, targets: Tensor, grad: Tensor | None
) -> Tensor:
    """Return the summed cross-entropy, and write its gradient into `grad`."""
    softmax = compiled_for_all_lengths(_softmax, (0, 0, 0)) if fuses else _softmax
    most = FUSED_ELEMENTS if fuses else WIDE_ELEMENTS
    losses = [
        _score(steps, ignore, softmax, logits[at], targets[at], None if grad is None else grad[at])
        for at in spans(len(logits), max(1, most // logits.shape[-1]))
    ]
    return torch.stack(losses).sum()


def _score(
    steps: Sequence[Transform], ignore: int, softmax: Callable, logits: Tensor, targets: Tensor, grad: Tensor | None
) -> Tensor:
    start = logits = logits.detach().requires_grad_(grad is not None)
    with torch.enable_grad():
        for step in steps:
            logits = step(logits)
    scored = (targets != ignore)[:, None]
    chosen = targets[:, None] * scored
    if grad is None:
        return -softmax(logits.detach(), chosen, None).where(scored, 0).sum()
    slope = grad if logits is start else torch.empty_like(logits)  # the gradient after the steps
    log_probs = softmax(logits.detach(), chosen, slope.detach())
    slope.scatter_(1, chosen, log_probs.expm1().to(slope.dtype))
    if len(targets) == 1:  # only a lone token can be an ignored one
        slope *= scored
    if logits is not start:
        grad.copy_(torch.autograd.grad(logits, start, slope)[0])
    return -log_probs.where(scored, 0).sum()


def _softmax(logits: Tensor, chosen: Tensor, probs: Tensor | None) -> Tensor:
    """Return the log-probabilities of the `chosen` entries, and write all the probabilities into `probs`."""
    log_probs = logits.float().log_softmax(-1)
    of_chosen = log_probs.gather(1, chosen)
    if probs is not None:
        probs.copy_(log_probs.exp_())
    return of_chosen


class _ChunkedLoss(torch.autograd.Function):
    """Takes the gradients while each chunk's logits exist, so that nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any, head: Callable, score: Callable, targets: Tensor, size: int, learn: bool, x: Tensor, *weights: Tensor
    ) -> Tensor:
        total, chunks = x.new_zeros((), dtype=torch.float32), spans(len(targets), size)
        gradients = ChunkGradients(x, weights, len(chunks)) if learn else None
        for span in chunks:
            chunk = x[:, span].detach().requires_grad_(learn)
            with torch.set_grad_enabled(learn):
                logits = head(chunk[0])
            grad = torch.empty_like(logits)
            total += score(logits, targets[span], grad if learn else None)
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
