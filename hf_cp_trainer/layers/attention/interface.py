"""The attention function that the decoder runs during a step."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from hf_cp_trainer.compat.torch import tree_leaves
from hf_cp_trainer.compat.transformers import attention_replaced
from hf_cp_trainer.errors import USE_TRAINER, UnsupportedError
from hf_cp_trainer.layers.attention.band import Beyond, attend_near, is_band, lookback
from hf_cp_trainer.layers.attention.function import attend_across_ranks
from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.kernels.lse import merged
from hf_cp_trainer.layers.attention.masks import Mask, make_mask
from hf_cp_trainer.layers.attention.schedule import Schedule
from hf_cp_trainer.layers.attention.tiles import Operands
from hf_cp_trainer.layers.attention.transformer_engine import attend_with_transformer_engine
from hf_cp_trainer.layers.context import ShardContext, active_context
from hf_cp_trainer.layers.patch import Undoable
from hf_cp_trainer.layers.sparse.attention import Chosen, attend_to_tokens
from hf_cp_trainer.layers.sparse.compressed import Compressed
from hf_cp_trainer.layers.sparse.latent import Latent
from hf_cp_trainer.model.introspection import parameters
from hf_cp_trainer.plan.batch import MEDIA_STATES

ATTENTION_NAME = "context_parallel"
HARMLESS_TENSORS = frozenset({"input_ids", "position_ids", "cache_position"})


def schedule_of(mask: Mask, context: ShardContext) -> Schedule:
    if mask.schedule is None or (active_context() is context and mask.schedule.context is not context):
        mask.schedule = Schedule(mask.key_ranges(context.plan.segments, context.device), context)
    return mask.schedule


def prepare_schedules(masks: Any, context: ShardContext) -> None:
    """Make them early, so that no layer has to wait for the device. A mask that no layer uses may be of any kind."""
    for mask in tree_leaves(masks):
        if isinstance(mask, Mask):
            with suppress(UnsupportedError):
                schedule_of(mask, context)


def use_sharded_attention(config: PreTrainedConfig, _: object) -> Undoable:
    """Make the modules that have this config call `attention`, with a `Mask`."""
    return attention_replaced(config, ATTENTION_NAME)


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
    key: Any,
    value: Any,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """`[rows, heads, local tokens, dim]` to `[rows, local tokens, heads, dim]`."""
    if _joins_no_tokens(module, query, attention_mask):
        mask = None if attention_mask is None else attention_mask.to(query.dtype)
        out = F.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scaling, enable_gqa=True)
        return out.transpose(1, 2), None
    mask = _mask_of(module, attention_mask, kwargs)
    band = kwargs.pop("position_bias", None) if any(map(is_band, module.children())) else None
    if band is not None and (sinks := kwargs.pop("sinks", None)) is not None:
        s_aux = sinks.transpose(1, 2).flatten(0, 1)[..., 0]  # one for each token and head
    context = _checked_context(module, query, key, mask, kwargs)
    if context.query_scale and (factor := _query_factor(module, context)) is not None:
        query, band = (query * factor).to(query.dtype), None if band is None else band * factor
    if isinstance(key, Latent) and (context.probing or not isinstance(mask, Chosen)):
        key, value = key.expanded()
    if context.probing:
        return _token_local(query if band is None else query + band[..., :1], key, value), None

    x = _operands(query, key, value, band)
    scores = Scores(float(query.shape[-1] ** -0.5 if scaling is None else scaling), softcap, float(dropout))
    with torch.autocast(query.device.type, enabled=False):
        out = _attend(context, mask, scores, x, s_aux)
    return out.unflatten(0, (len(query), -1)), None


def _joins_no_tokens(module: nn.Module, query: Tensor, mask: Any) -> bool:
    """Whether it is cross-attention to media, or attention over each token's own states from earlier layers."""
    if (context := active_context()) is None or isinstance(mask, Mask | Chosen):
        return False
    if mask is None and not getattr(module, "is_causal", True):
        return query.shape[:2] == context.plan.layout.local_shape
    return MEDIA_STATES in context.passed_keys and MEDIA_STATES in parameters(type(module).forward)


def _mask_of(module: Any, given: Any, kwargs: dict[str, Any]) -> Any:
    """Return whatever says which keys a query sees, and take it out of `kwargs`."""
    if isinstance(given, Chosen):
        kwargs.pop("indices", None)
    if kwargs.get("block_indices") is not None and getattr(module, "indexer", None):
        return Chosen(kwargs.pop("block_indices"), module.indexer.block_size)
    return kwargs.pop("compressed", given)


def _checked_context(module: nn.Module, query: Tensor, key: Any, mask: Any, kwargs: dict[str, Any]) -> ShardContext:
    name = type(module).__name__
    if not isinstance(mask, Mask | Chosen | Compressed) or key.shape[2] != query.shape[2]:
        raise UnsupportedError(
            f"{name} is cross-attention, or builds its mask without transformers' mask functions, so context "
            f"parallelism cannot tell which tokens it joins. {USE_TRAINER}"
        )
    schedule = getattr(mask, "schedule", None)
    if (context := active_context() or (schedule and schedule.context)) is None:
        raise UnsupportedError(
            f"{name} belongs to another model that shares the trained model's config object, which names other "
            "attention during a step. Build that model from `copy.deepcopy(config)`."
        )
    tensors = {key for key, argument in kwargs.items() if isinstance(argument, Tensor)}
    if unknown := sorted(tensors - HARMLESS_TENSORS - context.passed_keys):
        raise UnsupportedError(
            f"{name} gives attention `{unknown[0]}`, which context parallelism does not support. {USE_TRAINER}"
        )
    if (query.shape[0], query.shape[2]) != context.plan.layout.local_shape:
        raise UnsupportedError(
            f"{name} attends over other tokens than the decoder's input, such as learned prefixes or several streams. "
            + USE_TRAINER
        )
    return context


def _operands(query: Tensor, key: Any, value: Any, band: Tensor | None) -> Operands:
    """As `[tokens, heads, dim]`, in the precision of attention."""
    matrices: list[Tensor] = []
    if isinstance(key, Latent):
        (key, *matrices), value = key.folded(), None
    device = query.device.type
    dtype = (query if value is None else value).dtype
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else dtype
    tokens: list[Any] = [
        None if x is None else x.to(dtype).transpose(1, 2).flatten(0, 1) for x in (query, key, value, band)
    ]
    return Operands(*tokens, *(x.to(dtype) for x in matrices))


def _attend(context: ShardContext, mask: Any, scores: Scores, x: Operands, sinks: Tensor | None) -> Tensor:
    if isinstance(mask, Chosen):
        return merged([attend_to_tokens(context, mask, scores, x)], sinks)
    if isinstance(mask, Compressed):
        return merged(mask.attend(context, scores, x), sinks)
    assert x.v is not None
    if x.band is not None:
        reach = x.band.shape[-1]
        parts = [attend_near(context, mask, scores, x, reach)]
        if lookback(context, mask) > reach:
            beyond = context.once(("beyond", mask, reach), lambda: Beyond(mask, reach))
            parts.append(attend_across_ranks(schedule_of(beyond, context), scores, x.q, x.k, x.v, as_part=True))
        return merged(parts, sinks)
    if context.config.strategy == "transformer_engine":
        return attend_with_transformer_engine(context, mask, scores, x.q, x.k, x.v, sinks)
    return attend_across_ranks(schedule_of(mask, context), scores, x.q, x.k, x.v, sinks)


def _query_factor(module: nn.Module, context: ShardContext) -> Tensor | None:
    """Undo a scale that the layer took from its local token numbers, and apply that of the true ones."""
    assert context.query_scale is not None

    def numbers() -> Tensor:
        documents = context.plan.segments  # an unpacked row's left padding counts, as it does on one process
        whole = (
            documents.offsets.clamp(min=0) if documents.is_packed else torch.arange(context.plan.layout.length)[None]
        )
        return context.plan.local(whole)

    true = context.query_scale(module, context.once("token numbers", numbers))
    used = context.query_scale(module, torch.arange(context.plan.layout.local_length, device=context.device))
    return None if true is None or used is None else (true / used)[:, None, :, None]


def _token_local(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Stand in for attention: depend smoothly on each token's own query, key and value, and on nothing else."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    gate = 1 + sum(x.float().mean(-1, True) / (x.float().abs().mean(-1, True) + 1e-3) for x in (query, key))
    return (value * gate).to(value.dtype).transpose(1, 2).contiguous()


AttentionInterface.register(ATTENTION_NAME, attention)
AttentionMaskInterface.register(ATTENTION_NAME, _make_mask)
