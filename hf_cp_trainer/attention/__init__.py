"""The attention function that the decoder runs during a step."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from .. import upstream
from ..errors import UnsupportedError
from ..layout import upload
from ..plan import Active, Plan
from . import transformer_engine
from .all_to_all import Exchange
from .kernels import Scores
from .masks import Mask, make_mask
from .route import Route

NAME = "context_parallel"
HARMLESS_TENSORS = frozenset({"position_ids", "cache_position"})


def find_route(mask: Mask, plan: Plan) -> Route:
    if mask.route is None or (Active.plan is plan and mask.route.plan is not plan):
        mask.route = Route(mask, plan)
    return mask.route


def prepare_route(mask: Mask, plan: Plan) -> None:
    """Find it early, so that no layer has to wait for the device. A mask that no layer uses may be of any kind."""
    with suppress(UnsupportedError):
        find_route(mask, plan)


@torch.compiler.disable
def _make_mask(**kwargs: Any) -> Mask:
    mask = make_mask(**kwargs)
    if Active.plan is not None and not Active.plan.probing:
        prepare_route(mask, Active.plan)
    return mask


@torch.compiler.disable
def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """`[rows, heads, local tokens, dim]` to `[rows, local tokens, heads, dim]`."""
    name = type(module).__name__
    if not isinstance(attention_mask, Mask) or key.shape[2] != query.shape[2]:
        raise UnsupportedError(
            f"{name} is cross-attention, or builds its mask without transformers' mask functions, so context "
            "parallelism cannot tell which tokens it joins. Train this model with `transformers.Trainer`."
        )
    if Active.plan is None and attention_mask.route is None:
        raise UnsupportedError(
            f"{name} belongs to another model that shares the trained model's config object, which names other "
            "attention during a step. Build that model from `copy.deepcopy(config)`."
        )
    plan = Active.plan or attention_mask.route.plan
    tensors = {key for key, argument in kwargs.items() if isinstance(argument, Tensor)}
    if unknown := sorted(tensors - HARMLESS_TENSORS - plan.passed_keys):
        raise UnsupportedError(
            f"{name} gives attention `{unknown[0]}`, which context parallelism does not support. "
            "Train this model with `transformers.Trainer`."
        )
    if (query.shape[0], query.shape[2]) != (plan.layout.rows, plan.layout.local):
        raise UnsupportedError(
            f"{name} attends over other tokens than the decoder's input, such as learned prefixes or several streams. "
            "Train this model with `transformers.Trainer`."
        )
    if plan.query_scale and (factor := _query_factor(module, plan)) is not None:
        query = (query * factor).to(query.dtype)
    if plan.probing:
        return _token_local(query, key, value), None

    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    q, k, v = (x.to(dtype).transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    scores = Scores(float(q.shape[-1] ** -0.5 if scaling is None else scaling), softcap, float(dropout))
    with torch.autocast(device, enabled=False):
        if plan.config.strategy == "transformer_engine":
            out = transformer_engine.attend(plan, attention_mask, scores, q, k, v, s_aux)
        else:
            exchange = Exchange(find_route(attention_mask, plan), scores, q, k, v)
            out = _Attention.apply(exchange, not dropout, q, k, v, s_aux)
    return out.unflatten(0, (len(query), -1)), None


class _Attention(torch.autograd.Function):
    """Saves only this rank's own tokens, so recomputing a layer whose output was kept needs no communication."""

    @staticmethod
    def forward(ctx: Any, exchange: Exchange, keepable: bool, q: Tensor, k: Tensor, v: Tensor, sinks: Any) -> Tensor:
        region, plan = Active.region, exchange.route.plan
        kept = region.kept.popleft() if region and region.replaying and region.kept else None
        if kept and upstream.version(kept[0]) == kept[1]:
            out, ctx.states = kept[0].detach(), kept[2]
        else:
            out, ctx.states = exchange.forward(q, k, v, sinks)
            out = out.detach()  # not a view, so that the model may change it in place
        if region and not region.replaying:
            keep = keepable and out.nbytes <= plan.keep_bytes
            plan.keep_bytes -= out.nbytes * keep
            region.kept.append((out.detach(), upstream.version(out), ctx.states) if keep else None)
        ctx.exchange = exchange
        ctx.save_for_backward(q, k, v, out, sinks)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        *saved, sinks = ctx.saved_tensors
        with torch.autocast(grads[0].device.type, enabled=False):
            return None, None, *ctx.exchange.backward(grads[0], saved, sinks, ctx.states)


def _query_factor(module: nn.Module, plan: Plan) -> Tensor | None:
    """Undo a scale that the layer took from its local token numbers, and apply that of the true ones."""
    assert plan.query_scale is not None

    def numbers() -> Tensor:
        whole = torch.arange(plan.layout.length) - plan.documents.first
        return upload(plan.layout.cut(whole), plan.cp.device)

    true = plan.query_scale(module, plan.once("token numbers", numbers))
    used = plan.query_scale(module, torch.arange(plan.layout.local, device=plan.cp.device))
    return None if true is None or used is None else (true / used)[:, None, :, None]


def _token_local(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Stand in for attention: depend smoothly on each token's own query, key and value, and on nothing else."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    gate = 1 + sum(x.float().mean(-1, True) / (x.float().abs().mean(-1, True) + 1e-3) for x in (query, key))
    return (value * gate).to(value.dtype).transpose(1, 2).contiguous()


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, _make_mask)
