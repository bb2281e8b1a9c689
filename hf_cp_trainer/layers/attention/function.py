"""Attention across the ranks as one autograd function, around `Ulysses` or `Window`.

Queries, keys, values and outputs are `[local tokens, heads, dim]`.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.kernels.lse import PartialAttention, with_lse_gradient
from hf_cp_trainer.layers.attention.schedule import Schedule
from hf_cp_trainer.layers.attention.ulysses import Ulysses
from hf_cp_trainer.layers.attention.window import Window, suits_window
from hf_cp_trainer.layers.checkpointing import keep_through_checkpoint


def attend_across_ranks(
    schedule: Schedule, scores: Scores, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
) -> Tensor:
    """Return the output of attention for this rank's tokens. `sinks` has a score for each head."""
    algorithm = Window if suits_window(schedule, q) else Ulysses
    out: Tensor = _Attention.apply(algorithm(schedule, scores, q, k, v), scores, False, q, k, v, sinks)
    return out


def attend_across_ranks_with_lse(
    schedule: Schedule, scores: Scores, q: Tensor, k: Tensor, v: Tensor
) -> PartialAttention:
    """Return the output and its log-sum-exp, which can be merged with attention to other keys."""
    out, lse = _Attention.apply(Ulysses(schedule, scores, q, k, v), scores, True, q, k, v, None)
    return out, lse


class _Attention(torch.autograd.Function):
    """Runs the algorithm's forward and backward passes.

    In a checkpoint it saves only this rank's own tokens, so a recomputation that has the kept output sends nothing.
    """

    @staticmethod
    def forward(
        ctx: Any,
        algorithm: Ulysses | Window,
        scores: Scores,
        returns_lse: bool,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
    ) -> Tensor | PartialAttention:
        def has_room(nbytes: int) -> bool:
            # With dropout the kernels must run again, or the rest of the layer would draw different random numbers.
            return not scores.dropout and algorithm.schedule.context.budget.spend(nbytes)

        out, state = keep_through_checkpoint(partial(algorithm.forward, q, k, v, sinks), has_room)
        ctx.algorithm = algorithm
        ctx.stage_states = state.stages
        ctx.save_for_backward(out, sinks, *(state.exchanged_inputs or (q, k, v)))
        if not returns_lse:
            return out
        assert isinstance(algorithm, Ulysses)
        return out, algorithm.local_lse(state.stages)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        out, sinks, *inputs = ctx.saved_tensors
        dout = grads[0]
        if len(grads) > 1:
            out = with_lse_gradient(out, dout, dlse=grads[1])
        trainable_sinks = sinks if ctx.needs_input_grad[-1] else None
        with torch.autocast(dout.device.type, enabled=False):
            dq, dk, dv, dsinks = ctx.algorithm.backward(dout, out, inputs, trainable_sinks, ctx.stage_states)
        return None, None, None, dq, dk, dv, dsinks
