"""Ulysses attention: an all-to-all exchanges tokens for heads, attention runs, and another exchanges them back.

Between the two, a rank attends with its heads to one block of tokens, and through the ring to any others.

A rank's heads may be cut into groups, each of which is a *stage* with its own exchanges.
All stages start at once, so that one is computed while the next arrives and the previous leaves.
For very long sequences they take turns instead, to save memory.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hf_cp_trainer.layers.attention.kernels.base import KernelOutput, Scores
from hf_cp_trainer.layers.attention.kernels.choice import Problem
from hf_cp_trainer.layers.attention.kernels.lse import merge_into
from hf_cp_trainer.layers.attention.ring import ring_backward, ring_forward
from hf_cp_trainer.layers.attention.schedule import Schedule
from hf_cp_trainer.layers.checkpointing import is_in_checkpoint
from hf_cp_trainer.layers.heads import HeadSplit, head_groups
from hf_cp_trainer.tensors import ceil_div, copy_into, dense

Transfer = Callable[[], list[Tensor]]  # waits for an all-to-all, and returns the tensors that have arrived
StageFunction = Callable[[int, list[Tensor]], Sequence[Tensor]]  # takes a stage's number and its block's tensors
MIN_OVERLAP_TOKENS = 16384  # shorter sequences do not fill a GPU with half their heads


class StageState(NamedTuple):
    """What one stage's forward pass leaves for its backward pass."""

    lse: Tensor
    kernel_state: object


class ForwardState(NamedTuple):
    """What a forward pass leaves for the backward pass, beside its output."""

    stages: list[StageState]
    exchanged_inputs: list[Tensor]  # each stage's q, k and v as they arrived, if they are saved in place of the inputs


class AttentionGradients(NamedTuple):
    """The gradients of the inputs, for this rank's tokens."""

    dq: Tensor
    dk: Tensor
    dv: Tensor
    dsinks: Tensor | None


class Ulysses:
    """One layer's attention. Its methods take and return `[local tokens, heads, dim]` tensors, outside autograd.

    Args:
        schedule: The order of the tokens after the all-to-all, and their mask.
        scores: The scale, the soft cap and the dropout.
        q: The queries. Only the shapes and types of `q`, `k` and `v` are read here.
        k: The keys.
        v: The values.

    Attributes:
        stages: Which of this rank's heads each stage has.
        turns: The numbers of the stages that are in flight together, turn by turn.
        saves_exchanged_inputs: Whether q, k and v are saved as they arrive, so that backward need not exchange them.
    """

    def __init__(self, schedule: Schedule, scores: Scores, q: Tensor, k: Tensor, v: Tensor) -> None:
        context = schedule.context
        self.schedule = schedule
        self.group = context.ulysses
        self.heads = HeadSplit(q.shape[1], self.group.size)
        self.head_counts = [x.shape[1] for x in (q, k, v)]

        local_heads = self.heads.heads_per_rank
        local_kv_heads = self.heads.local_count(k.shape[1])
        is_long = context.plan.layout.length >= MIN_OVERLAP_TOKENS
        can_overlap = self.group.size > 1 and local_kv_heads % 2 == 0 and is_long
        num_groups = context.config.head_groups or (2 if can_overlap else 1)
        values_per_head = len(q) * self.group.size * q.shape[2]
        max_heads_at_once = max(1, context.config.thresholds.exchanged_query_values // values_per_head)
        heads_per_stage = min(ceil_div(local_heads, num_groups), max_heads_at_once)
        self.stages = list(head_groups(local_heads, local_kv_heads, heads_per_stage))
        stage_numbers = list(range(len(self.stages)))
        self.turns = [stage_numbers] if local_heads <= max_heads_at_once else [[stage] for stage in stage_numbers]

        max_stage_heads = self.stages[0].query_heads.stop
        problem = Problem(scores, max_stage_heads, (k.shape[-1], v.shape[-1]), q.dtype, q.device)
        self.launches = schedule.launches(problem)

        # What arrives is saved only if it is no larger than the inputs: no head is padded, repeated or sent twice.
        divides_evenly = all(count % self.group.size == 0 for count in self.head_counts)
        stages_share_keys = len({stage.kv_heads.start for stage in self.stages}) < len(self.stages)
        is_no_larger = len(self.turns) == 1 and divides_evenly and not stages_share_keys
        self.saves_exchanged_inputs = self.group.size > 1 and is_no_larger and not is_in_checkpoint()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, ForwardState]:
        """Return the output, and what `backward` needs. `sinks` has a score for each head."""
        state = ForwardState(stages=[], exchanged_inputs=[])

        def attend(stage: int, qkv: list[Tensor]) -> list[Tensor]:
            out, lse, kernel_state = ring_forward(self.schedule, self.launches, *qkv)
            if sinks is not None:
                merge_into(out, lse, None, self._stage_sinks(stage, sinks))
            state.stages.append(StageState(lse, kernel_state))
            if self.saves_exchanged_inputs:
                state.exchanged_inputs.extend(qkv)
            return [out]

        (out,) = self._run_stages(attend, [q, k, v], result_heads=[q.shape[1]])
        return out, state

    def local_lse(self, states: list[StageState]) -> Tensor:
        """Return the log-sum-exp of this rank's own tokens, as `[local tokens, heads]`."""
        by_head = torch.cat([state.lse for state in states])
        (received,) = self._start_to_tokens([by_head.T[..., None]])()
        return self.heads.join(received, self.heads.num_heads)[..., 0]

    def backward(
        self, dout: Tensor, out: Tensor, saved: Sequence[Tensor], sinks: Tensor | None, states: list[StageState]
    ) -> AttentionGradients:
        """Return the gradients of the inputs.

        Args:
            dout: The gradient of the output.
            out: The output.
            saved: The `exchanged_inputs` of the forward pass if it has any, and otherwise its q, k and v.
            sinks: The scores of the sinks, only if they require a gradient.
            states: The `stages` of the forward pass.
        """
        dsinks = dout.new_zeros(self.group.size, self.heads.heads_per_rank, dtype=torch.float32)

        def attend_backward(stage: int, received: list[Tensor]) -> Sequence[Tensor]:
            block_dout, block_out = received[:2]
            q, k, v = saved[3 * stage : 3 * stage + 3] if self.saves_exchanged_inputs else received[2:]
            lse, kernel_state = states[stage]
            if sinks is not None:
                sink_weights = (self._stage_sinks(stage, sinks) - lse).exp()
                heads = self.stages[stage].query_heads
                dsinks[self.group.rank, heads] = -(sink_weights * (block_dout.float() * block_out).sum(-1).T).sum(1)
            result = KernelOutput(block_out, lse, kernel_state)
            return ring_backward(self.schedule, self.launches, block_dout, q, k, v, result)

        sent = [dout, out] if self.saves_exchanged_inputs else [dout, out, *saved]
        dq, dk, dv = self._run_stages(attend_backward, sent, result_heads=self.head_counts)
        if sinks is None:
            return AttentionGradients(dq, dk, dv, None)
        return AttentionGradients(dq, dk, dv, dsinks.flatten()[: len(sinks)].to(sinks.dtype))

    def _run_stages(self, function: StageFunction, tensors: list[Tensor], result_heads: list[int]) -> list[Tensor]:
        """Exchange `tensors` for heads, call `function` on each stage, and return its results for this rank's tokens.

        `result_heads` has the number of heads of each result, over all ranks.
        """
        by_rank = [self.heads.split(x) for x in tensors]  # [ranks, local tokens, local heads, dim]
        results: dict[int, Tensor] = {}  # [local tokens, ranks, local heads, dim]
        for turn in self.turns:
            inputs = [self._start_to_heads(self._select_stage(stage, by_rank)) for stage in turn]
            outputs = [self._start_to_tokens(function(stage, wait())) for stage, wait in zip(turn, inputs, strict=True)]
            for stage in turn:  # each transfer is popped, so that its buffers are freed once it has been stored
                self._store_stage(results, stage, outputs.pop(0)(), result_heads)
        return [self.heads.join(results[i].transpose(0, 1), count) for i, count in enumerate(result_heads)]

    def _select_stage(self, stage: int, by_rank: list[Tensor]) -> list[Tensor]:
        """Return views of one stage's heads in `[ranks, local tokens, local heads, dim]` tensors."""
        return [x[:, :, self._stage_heads(stage, x.shape[2])] for x in by_rank]

    def _store_stage(
        self, results: dict[int, Tensor], stage: int, parts: list[Tensor], result_heads: list[int]
    ) -> None:
        """Write a stage's heads into the results."""
        for i, (part, count) in enumerate(zip(parts, result_heads, strict=True)):
            part = part.transpose(0, 1)
            local_heads = self.heads.local_count(count)
            heads = self._stage_heads(stage, local_heads)
            if len(self.stages) == 1:
                results[i] = dense(part)
            elif stage > 0 and heads == self._stage_heads(stage - 1, local_heads):  # stages share this key/value head
                results[i][:, :, heads] += part
            else:
                if stage == 0:
                    results[i] = part.new_empty(*part.shape[:2], local_heads, part.shape[3])
                copy_into(results[i][:, :, heads], part)

    def _stage_heads(self, stage: int, local_heads: int) -> slice:
        """Return a stage's heads in a tensor of which a rank has `local_heads`: its query or its key/value heads."""
        query_heads, kv_heads = self.stages[stage]
        return query_heads if local_heads == self.heads.heads_per_rank else kv_heads

    def _stage_sinks(self, stage: int, sinks: Tensor) -> Tensor:
        """Return the sinks of a stage's heads, as `[heads, 1]`."""
        return self.heads.split(sinks[None].float())[self.group.rank, :, self.stages[stage].query_heads].T

    def _start_to_heads(self, parts: list[Tensor]) -> Transfer:
        """Send `[ranks, local tokens, heads, dim]` tensors in one buffer, and receive `[block tokens, heads, dim]`."""
        route = self.schedule.route
        if self.group.size == 1:
            return lambda: [route.start(x[0])().contiguous() for x in parts]
        if len(self.turns) > 1 and len(parts) > 1:  # kernels could not index one buffer for all, and would copy it
            transfers = [self._start_to_heads([x]) for x in parts]
            return lambda: [wait()[0] for wait in transfers]
        shapes = [x.shape[-2:] for x in parts]
        wait = route.start(_pack(parts).flatten(0, 1))
        return lambda: _unpack(wait(), shapes)

    def _start_to_tokens(self, parts: Sequence[Tensor]) -> Transfer:
        """Send `[block tokens, heads, dim]` tensors in one buffer, and receive `[ranks, local tokens, heads, dim]`.

        Padding tokens that were not in the block get zeros.
        """
        route = self.schedule.route
        if self.group.size == 1:
            return lambda: [route.start_adjoint(x)()[None] for x in parts]
        shapes = [x.shape[-2:] for x in parts]
        wait = route.start_adjoint(_pack(parts))
        return lambda: _unpack(wait().unflatten(0, (self.group.size, -1)), shapes)


def _pack(tensors: Sequence[Tensor]) -> Tensor:
    """Copy `[..., heads, dim]` tensors side by side into one contiguous `[..., width]` buffer."""
    if len(tensors) == 1:
        return dense(tensors[0]).flatten(-2)
    shapes = [x.shape[-2:] for x in tensors]
    buffer = tensors[0].new_empty(*tensors[0].shape[:-2], sum(shape.numel() for shape in shapes))
    for target, x in zip(_unpack(buffer, shapes), tensors, strict=True):
        copy_into(target, x)
    return buffer


def _unpack(buffer: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Return views of the tensors in such a buffer. `shapes` has the `[heads, dim]` of each."""
    parts = buffer.split([shape.numel() for shape in shapes], -1)
    return [part.unflatten(-1, shape) for part, shape in zip(parts, shapes, strict=True)]
