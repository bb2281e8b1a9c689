"""Attention across the ranks as one autograd function, around either way of bringing queries and keys together."""

from typing import Any

import torch
from torch import Tensor

from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.kernels.lse import with_lse_gradient
from hf_cp_trainer.layers.attention.schedule import Schedule
from hf_cp_trainer.layers.attention.ulysses import Ulysses
from hf_cp_trainer.layers.attention.window import Window, suits_window
from hf_cp_trainer.layers.keeping import kept_through_checkpoint


def attend_across_ranks(
    schedule: Schedule,
    scores: Scores,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None = None,
    as_part: bool = False,
) -> Any:
    """Return the output. `as_part` adds its log-sum-exp, for merging with attention to other keys."""
    kind = Window if not as_part and suits_window(schedule, q) else Ulysses
    return _Attention.apply(kind(schedule, scores, q, k, v), not scores.dropout, as_part, q, k, v, sinks)


class _Attention(torch.autograd.Function):
    """In a checkpoint it saves only this rank's own tokens, so that recomputing with a kept output sends nothing."""

    @staticmethod
    def forward(ctx: Any, exchange: Any, keepable: bool, as_part: bool, *tensors: Any) -> Any:
        budget, (*inputs, sinks) = exchange.schedule.context.budget, tensors
        out, (ctx.states, blocks) = kept_through_checkpoint(
            lambda: exchange.forward(*tensors), lambda size: keepable and budget.spend(size)
        )
        ctx.exchange = exchange
        ctx.save_for_backward(out, sinks, *(blocks or inputs))
        return (out, exchange.lse(ctx.states)) if as_part else out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        (out, sinks, *saved), dout = ctx.saved_tensors, grads[0]
        out = with_lse_gradient(out, *grads) if len(grads) > 1 else out
        learning_sinks = sinks if sinks is not None and ctx.needs_input_grad[-1] else None
        with torch.autocast(dout.device.type, enabled=False):
            return None, None, None, *ctx.exchange.backward(dout, out, saved, learning_sinks, ctx.states)
