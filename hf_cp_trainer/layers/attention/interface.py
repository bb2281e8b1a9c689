"""The attention function that the decoder runs during a step."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from hf_cp_trainer.compat.torch import tensor_version, tree_leaves
from hf_cp_trainer.compat.transformers import attention_replaced
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.masks import Mask, make_mask
from hf_cp_trainer.layers.attention.schedule import Schedule
from hf_cp_trainer.layers.attention.transformer_engine import attend_with_transformer_engine
from hf_cp_trainer.layers.attention.ulysses import Ulysses
from hf_cp_trainer.layers.context import ShardContext, active_checkpoint, active_context
from hf_cp_trainer.tensors import upload

ATTENTION_NAME = "context_parallel"
HARMLESS_TENSORS = frozenset({"position_ids", "cache_position"})


def schedule_of(mask: Mask, context: ShardContext) -> Schedule:
    if mask.schedule is None or (active_context() is context and mask.schedule.context is not context):
        mask.schedule = Schedule(mask, context)
    return mask.schedule


def prepare_schedules(masks: Any, context: ShardContext) -> None:
    """Make them early, so that no layer has to wait for the device. A mask that no layer uses may be of any kind."""
    for mask in tree_leaves(masks):
        if isinstance(mask, Mask):
            with suppress(UnsupportedError):
                schedule_of(mask, context)


@contextmanager
def attention_across_ranks(configs: Iterable[Any]) -> Iterator[None]:
    """Make the modules that have these configs call `attention`, with a `Mask`."""
    with ExitStack() as stack:
        for config in configs:
            stack.enter_context(attention_replaced(config, ATTENTION_NAME))
        yield


@torch.compiler.disable
def _make_mask(**kwargs: Any) -> Mask:
    mask = make_mask(**kwargs)
    if (context := active_context()) and not context.probing:
        prepare_schedules(mask, context)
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
    if active_context() is None and attention_mask.schedule is None:
        raise UnsupportedError(
            f"{name} belongs to another model that shares the trained model's config object, which names other "
            "attention during a step. Build that model from `copy.deepcopy(config)`."
        )
    context = active_context() or attention_mask.schedule.context
    tensors = {key for key, argument in kwargs.items() if isinstance(argument, Tensor)}
    if unknown := sorted(tensors - HARMLESS_TENSORS - context.passed_keys):
        raise UnsupportedError(
            f"{name} gives attention `{unknown[0]}`, which context parallelism does not support. "
            "Train this model with `transformers.Trainer`."
        )
    if (query.shape[0], query.shape[2]) != (context.layout.rows, context.layout.local):
        raise UnsupportedError(
            f"{name} attends over other tokens than the decoder's input, such as learned prefixes or several streams. "
            "Train this model with `transformers.Trainer`."
        )
    if context.query_scale and (factor := _query_factor(module, context)) is not None:
        query = (query * factor).to(query.dtype)
    if context.probing:
        return _token_local(query, key, value), None

    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    q, k, v = (x.to(dtype).transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    scores = Scores(float(q.shape[-1] ** -0.5 if scaling is None else scaling), softcap, float(dropout))
    with torch.autocast(device, enabled=False):
        if context.config.strategy == "transformer_engine":
            out = attend_with_transformer_engine(context, attention_mask, scores, q, k, v, s_aux)
        else:
            exchange = Ulysses(schedule_of(attention_mask, context), scores, q, k, v)
            out = _Attention.apply(exchange, not dropout, q, k, v, s_aux)
    return out.unflatten(0, (len(query), -1)), None


class _Attention(torch.autograd.Function):
    """Saves only this rank's own tokens, so recomputing a layer whose output was kept needs no communication."""

    @staticmethod
    def forward(ctx: Any, exchange: Ulysses, keepable: bool, q: Tensor, k: Tensor, v: Tensor, sinks: Any) -> Tensor:
        checkpoint, context = active_checkpoint(), exchange.schedule.context
        kept = checkpoint.kept.popleft() if checkpoint and checkpoint.recomputing and checkpoint.kept else None
        if kept and tensor_version(kept[0]) == kept[1]:
            out, ctx.states = kept[0].detach(), kept[2]
        else:
            out, ctx.states = exchange.forward(q, k, v, sinks)
            out = out.detach()  # not a view, so that the model may change it in place
        if checkpoint and not checkpoint.recomputing:
            keep = keepable and context.budget.spend(out.nbytes)
            checkpoint.kept.append((out.detach(), tensor_version(out), ctx.states) if keep else None)
        ctx.exchange = exchange
        ctx.save_for_backward(q, k, v, out, sinks)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        *saved, sinks = ctx.saved_tensors
        learning_sinks = sinks if sinks is not None and ctx.needs_input_grad[-1] else None
        with torch.autocast(grads[0].device.type, enabled=False):
            return None, None, *ctx.exchange.backward(grads[0], saved, learning_sinks, ctx.states)


def _query_factor(module: nn.Module, context: ShardContext) -> Tensor | None:
    """Undo a scale that the layer took from its local token numbers, and apply that of the true ones."""
    assert context.query_scale is not None

    def numbers() -> Tensor:
        documents = context.documents  # an unpacked row's left padding counts, as it does on one process
        whole = documents.offsets.clamp(min=0) if documents.packed else torch.arange(context.layout.length)[None]
        return upload(context.layout.shard(whole), context.cp.device)

    true = context.query_scale(module, context.once("token numbers", numbers))
    used = context.query_scale(module, torch.arange(context.layout.local, device=context.cp.device))
    return None if true is None or used is None else (true / used)[:, None, :, None]


def _token_local(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Stand in for attention: depend smoothly on each token's own query, key and value, and on nothing else."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    gate = 1 + sum(x.float().mean(-1, True) / (x.float().abs().mean(-1, True) + 1e-3) for x in (query, key))
    return (value * gate).to(value.dtype).transpose(1, 2).contiguous()


AttentionInterface.register(ATTENTION_NAME, attention)
AttentionMaskInterface.register(ATTENTION_NAME, _make_mask)
