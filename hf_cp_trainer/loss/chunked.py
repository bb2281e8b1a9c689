"""The model's own cross-entropy in one pass: each chunk's gradient is computed while its logits exist.

Any other loss runs the head again in backward (see `logits/chunks.py`). This one need not, because its gradient with
respect to the logits is known in advance, up to one factor: `softmax(logits) - one_hot(target)`. So forward computes
the gradients of the hidden states and of the head, and backward only multiplies them by that factor.

If another term of the loss will run the head's backward anyway, this one shares that pass instead.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

from hf_cp_trainer.compat.torch import is_cast_of
from hf_cp_trainer.distributed.mesh import is_sharded
from hf_cp_trainer.layers.chunks import ChunkGradients
from hf_cp_trainer.layers.fast.fusion import compiled_for_all_lengths
from hf_cp_trainer.loss.logits.assignment import TokenAssignment
from hf_cp_trainer.loss.logits.distinct import find_distinct_tokens
from hf_cp_trainer.loss.logits.graph import Lazy, Map, Projection, Selection
from hf_cp_trainer.loss.logits.head import Head
from hf_cp_trainer.loss.logits.operations import class_loss, elementwise
from hf_cp_trainer.loss.logits.program import Program, Values, main_projection, run_with_heads
from hf_cp_trainer.plan.batch import check_range
from hf_cp_trainer.tensors import pad_first_axis, spans, upload

FUSED_BLOCK_VALUES = 2**27  # the logits that the compiled softmax sees at once: enough tokens to fill a GPU


def summed_cross_entropy(logits: Lazy, targets: Tensor, ignore_index: int) -> Tensor | None:
    """Return the cross-entropy summed over the batch, on every rank.

    Args:
        logits: With the vocabulary on the last axis.
        targets: One for each of their tokens.
        ignore_index: The target of the tokens that are not scored. The head does not run on those.

    Returns:
        `None` if this path does not apply: the logits must be a head's, at most scaled or capped, and not in fp16.
    """
    targets = targets.flatten().cpu()
    is_scored = targets != ignore_index
    targets = targets[is_scored]
    check_range("labels", targets, logits.shape[-1])
    tokens = logits.selection.tokens[is_scored]
    assignment = TokenAssignment(Selection(logits.node, tokens))
    maps = _as_chain(assignment.program)
    if not maps:
        return None
    head, *transforms = maps
    if transforms and _only_casts_to_fp32(transforms[-1]):  # the softmax does that itself, without a copy
        transforms.pop()
    if head.prototype.dtype == torch.float16:  # the gradient must wait for the loss's scale, or it overflows
        return None

    needs_grad = logits.node.prototype.requires_grad
    scored = main_projection(assignment.program)
    forecast = scored.node.shard.forecast
    forecast.note_scored(scored)
    if needs_grad and forecast.expects_second_gradient and not _is_fsdp_unit(scored.node):
        in_fp32 = elementwise(Tensor.float, Lazy(logits.storage, tokens, axis=1))
        arguments = (in_fp32, upload(targets, logits.device))
        return class_loss(F.cross_entropy, *arguments, ignore_index=ignore_index, reduction="sum")
    forecast.note_read(scored, None, needs_grad)

    # A token of a shared prefix is scored once, and counts once for each sequence that has the same target for it.
    distinct = find_distinct_tokens(assignment.program, targets)
    if distinct is not None:
        targets = targets[distinct.tokens]
        assignment = TokenAssignment(Selection(logits.node, tokens[distinct.tokens]))

    # A rank with no target still scores one ignored token, so that every rank has the same gradients to reduce.
    num_tokens = max(1, assignment.num_local_tokens)
    cp = assignment.cp
    local_targets = upload(pad_first_axis(assignment.take_local(targets), num_tokens, ignore_index), cp.device)
    weights = None
    if distinct is not None:
        weights = upload(pad_first_axis(assignment.take_local(distinct.copies.bincount()), num_tokens), cp.device)
    config = assignment.context.config
    if assignment.context.fuses:
        scorer = _Scorer(transforms, ignore_index, compiled_for_all_lengths(_softmax, (0, 0, 0)), FUSED_BLOCK_VALUES)
    else:
        scorer = _Scorer(transforms, ignore_index, _softmax, config.thresholds.logit_block_values)

    def local_loss(leaves: Values, parameters: list[Tensor]) -> Tensor:
        hidden = pad_first_axis(leaves[0], num_tokens)[None]
        chunk_size = config.loss_chunk_tokens
        return _ChunkedLoss.apply(
            head, scorer, _Targets(local_targets, weights), chunk_size, needs_grad, hidden, *parameters
        )

    return cp.all_reduce(run_with_heads(assignment.program, local_loss, assignment.local_leaves()))


def _is_fsdp_unit(projection: Projection) -> bool:
    """Whether the head's backward runs collectives over all replicas, which must then all take the same path."""
    return isinstance(projection.function, Head) and is_sharded(projection.function.module)


def _as_chain(program: Program) -> list[Map]:
    """Return the maps of a program that applies one after the other to a single leaf. For any other, return none."""
    maps = []
    for instruction in program[1:]:
        if not (isinstance(instruction.node, Map) and len(instruction.node.inputs) == 1):
            return []
        maps.append(instruction.node)
    return maps


def _only_casts_to_fp32(transform: Map) -> bool:
    """Whether it is `logits.float()`, as autograd's record of it shows."""
    x = transform.inputs[0].node.prototype.detach()
    if not x.is_floating_point() or transform.prototype.dtype != torch.float32:
        return False
    with torch.inference_mode(False), torch.enable_grad():
        x = x.clone().requires_grad_()
        return is_cast_of(transform.function(x), x)


@dataclass(frozen=True)
class _Targets:
    """What some tokens must predict.

    Args:
        ids: `[tokens]`.
        weights: `[tokens]`: how many times each counts. By default that is once.
    """

    ids: Tensor
    weights: Tensor | None

    def __getitem__(self, tokens: slice) -> "_Targets":
        return _Targets(self.ids[tokens], None if self.weights is None else self.weights[tokens])

    def weighted_sum(self, values: Tensor) -> Tensor:
        """Return the sum of `[tokens, 1]` values."""
        return (values if self.weights is None else values * self.weights[:, None]).sum()


@dataclass(frozen=True)
class _Scorer:
    """Computes the cross-entropy of the head's output, and its gradient.

    Args:
        transforms: What the model does to the logits after the head, such as scaling or capping them.
        ignore_index: The target of a token that is not scored.
        softmax: `_softmax`, or its compiled form.
        block_values: How many logits to work on at once, since the softmax takes them in fp32.
    """

    transforms: Sequence[Callable[[Tensor], Tensor]]
    ignore_index: int
    softmax: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    block_values: int

    def score(self, logits: Tensor, targets: _Targets, grad: Tensor | None) -> Tensor:
        """Return the summed loss of `[tokens, vocabulary]` logits, and write their gradient into `grad` if given."""
        block_size = max(1, self.block_values // logits.shape[-1])
        losses = [
            self._score_block(logits[block], targets[block], None if grad is None else grad[block])
            for block in spans(len(logits), block_size)
        ]
        return torch.stack(losses).sum()

    def _score_block(self, head_output: Tensor, targets: _Targets, grad: Tensor | None) -> Tensor:
        head_output = head_output.detach().requires_grad_(grad is not None)
        logits = head_output
        with torch.enable_grad():
            for transform in self.transforms:
                logits = transform(logits)
        is_scored = (targets.ids != self.ignore_index)[:, None]
        classes = targets.ids[:, None] * is_scored  # an ignored token gets class 0
        if grad is None:
            return -targets.weighted_sum(self.softmax(logits.detach(), classes, None).where(is_scored, 0))

        # The gradient is the probabilities, less 1 at the target. `expm1` keeps that difference precise.
        logits_grad = grad if logits is head_output else torch.empty_like(logits)
        log_probs = self.softmax(logits.detach(), classes, logits_grad.detach())
        logits_grad.scatter_(1, classes, log_probs.expm1().to(logits_grad.dtype))
        if len(classes) == 1:  # only a lone token can be an ignored one
            logits_grad *= is_scored
        if targets.weights is not None:
            logits_grad *= targets.weights[:, None]
        if logits is not head_output:
            grad.copy_(torch.autograd.grad(logits, head_output, logits_grad)[0])
        return -targets.weighted_sum(log_probs.where(is_scored, 0))


def _softmax(logits: Tensor, classes: Tensor, probs: Tensor | None) -> Tensor:
    """Return the log-probabilities of the `[tokens, 1]` classes, and write all probabilities into `probs` if given."""
    log_probs = logits.float().log_softmax(-1)
    class_log_probs = log_probs.gather(1, classes)
    if probs is not None:
        probs.copy_(log_probs.exp_())
    return class_log_probs


class _ChunkedLoss(torch.autograd.Function):
    """The summed loss of `[1, tokens, hidden]` states. Forward computes the gradients, and backward scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        head: Callable[[Tensor], Tensor],
        scorer: _Scorer,
        targets: _Targets,
        chunk_size: int,
        needs_grad: bool,
        hidden: Tensor,
        *parameters: Tensor,
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        chunks = spans(len(targets.ids), chunk_size)
        gradients = ChunkGradients(hidden, parameters, len(chunks)) if needs_grad else None
        for chunk in chunks:
            chunk_hidden = hidden[:, chunk].detach().requires_grad_(needs_grad)
            with torch.set_grad_enabled(needs_grad):
                logits = head(chunk_hidden[0])
            logits_grad = torch.empty_like(logits)
            total += scorer.score(logits, targets[chunk], logits_grad if needs_grad else None)
            edge = get_gradient_edge(logits) if gradients else None
            del logits  # before the head's gradient is made
            if gradients and edge:
                gradients.add(chunk, chunk_hidden, edge, logits_grad)
            del logits_grad, edge
        if gradients:
            ctx.save_for_backward(*gradients.result())
        return total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (factor,) = grads
        scaled = [None if x is None else _scale(x, factor) for x in ctx.saved_tensors]
        return None, None, None, None, None, *scaled


def _scale(x: Tensor, factor: Tensor) -> Tensor:
    """Return `x * factor`. A plain product would first round the factor, one over the token count, to 16 bits."""
    if isinstance(x, DTensor):
        return x * factor
    return torch.mul(x, factor[None], out=torch.empty_like(x))
