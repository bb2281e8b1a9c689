"""The attention function and the mask function that transformers calls during a step."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from hf_cp_trainer.compat.torch import tree_leaves
from hf_cp_trainer.compat.transformers import attention_replaced
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.layers.attention.band import is_position_bias
from hf_cp_trainer.layers.attention.checks import AnyMask, check_arguments, check_self_attention, require_context
from hf_cp_trainer.layers.attention.function import attend_across_ranks, attend_across_ranks_with_lse
from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.kernels.lse import merge
from hf_cp_trainer.layers.attention.masks import Mask, MaskFunction
from hf_cp_trainer.layers.attention.near_keys import FarKeysMask, attend_to_near_keys, max_lookback
from hf_cp_trainer.layers.attention.schedule import Schedule
from hf_cp_trainer.layers.attention.tiles import Operands
from hf_cp_trainer.layers.attention.transformer_engine import attend_with_transformer_engine
from hf_cp_trainer.layers.context import ShardContext, active_context
from hf_cp_trainer.layers.patch import Undoable
from hf_cp_trainer.layers.sparse.attention import ChosenKeys, attend_to_chosen_tokens
from hf_cp_trainer.layers.sparse.compressed import CompressedKeys
from hf_cp_trainer.layers.sparse.latent import LatentKeys
from hf_cp_trainer.model.introspection import parameters
from hf_cp_trainer.plan.batch import MEDIA_STATES

ATTENTION_NAME = "context_parallel"


def use_sharded_attention(config: PreTrainedConfig, _: object) -> Undoable:
    """Make the modules that have this config call `make_mask` and `attention`."""
    patch: Undoable = attention_replaced(config, ATTENTION_NAME)
    return patch


# Masks


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: MaskFunction,
    attention_mask: Tensor | Mask | None = None,
    **_: object,
) -> Mask:
    """Return a `Mask` where transformers would build a length x length tensor."""
    context = active_context()
    if isinstance(attention_mask, Mask):
        mask = attention_mask
    else:
        mask = Mask(mask_function, (batch_size, 1, q_length, kv_length), attention_mask, is_local=context is not None)
    if context is not None and not context.probing:
        prepare_schedules(mask, context)
    return mask


def prepare_schedules(masks: object, context: ShardContext) -> None:
    """Make the schedule of each `Mask` in a nested structure now, so that no layer has to wait for the device."""
    for mask in tree_leaves(masks):
        if isinstance(mask, Mask):
            with suppress(UnsupportedError):  # a mask is refused only if a layer uses it
                _schedule_of(mask, context)


def _schedule_of(mask: Mask, context: ShardContext) -> Schedule:
    """Return the mask's schedule. It is made again if the mask is reused in another call of the decoder."""
    if mask.schedule is None or (active_context() is context and mask.schedule.context is not context):
        mask.schedule = Schedule(mask.key_ranges(context.plan.batch, context.device), context)
    return mask.schedule


# Attention


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor | LatentKeys,
    value: Tensor | LatentKeys,
    attention_mask: object = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Attend from this rank's queries to the keys of all ranks, with the signature that transformers expects.

    Args:
        module: The attention layer.
        query: `[batch, heads, local_length, dim]`.
        key: `[batch, key/value heads, local_length, dim]`.
        value: Shaped like `key`, but its `dim` may differ.
        attention_mask: A `Mask`, or what a patch of sparse attention has put in its place.
        dropout: The probability with which an attention weight is dropped.
        scaling: The factor on the dot products. By default it is `dim ** -0.5`.
        softcap: The soft cap on the scores.
        s_aux: `[heads]`: the scores of attention sinks.

    Returns:
        The output, `[batch, local_length, heads, dim]`, and `None` for the attention weights.
    """
    if _needs_no_other_rank(module, query, attention_mask):
        return _attend_locally(query, key, value, attention_mask, dropout, scaling), None

    mask = check_self_attention(module, _pop_mask(module, attention_mask, kwargs), query.shape[2], key.shape[2])
    band = None
    if any(is_position_bias(child) for child in module.children()):
        band = kwargs.pop("position_bias", None)
    sinks = s_aux
    if band is not None and kwargs.get("sinks") is not None:
        sinks = kwargs.pop("sinks").transpose(1, 2).flatten(0, 1)[..., 0]  # [local tokens, heads]
    context = require_context(module, mask)
    check_arguments(module, context, query, kwargs)

    correction = _query_scale_correction(module, context)
    if correction is not None:
        query = (query * correction).to(query.dtype)
        band = None if band is None else band * correction
    if isinstance(key, LatentKeys) and (context.probing or not isinstance(mask, ChosenKeys)):
        key, value = key.expand()
    if context.probing:
        context.probed_masks.append(mask)
        return _probe_stand_in(query, key, value, band), None

    operands = _make_operands(query, key, value, band)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    scores = Scores(float(scale), softcap, float(dropout))
    with torch.autocast(query.device.type, enabled=False):
        out = _attend(context, mask, scores, operands, sinks)
    return out.unflatten(0, (len(query), -1)), None


def _needs_no_other_rank(module: nn.Module, query: Tensor, mask: object) -> bool:
    """Whether it is cross-attention to media, or attention over each token's own states from earlier layers."""
    context = active_context()
    if context is None or isinstance(mask, Mask | ChosenKeys):
        return False
    if mask is None and not getattr(module, "is_causal", True):
        return query.shape[:2] == context.plan.layout.local_shape
    return MEDIA_STATES in context.passed_keys and MEDIA_STATES in parameters(type(module).forward)


def _attend_locally(
    query: Tensor, key: object, value: object, mask: object, dropout: float, scale: float | None
) -> Tensor:
    """Run ordinary attention, under the model's own additive mask if it has one."""
    assert isinstance(key, Tensor) and isinstance(value, Tensor) and isinstance(mask, Tensor | None)
    bias = None if mask is None else mask.to(query.dtype)
    out = F.scaled_dot_product_attention(query, key, value, bias, dropout, scale=scale, enable_gqa=True)
    return out.transpose(1, 2)


def _pop_mask(module: nn.Module, attention_mask: object, kwargs: dict[str, Any]) -> object:
    """Return whatever says which keys a query sees. Sparse attention passes that in `kwargs`, and it is removed."""
    if isinstance(attention_mask, ChosenKeys):
        kwargs.pop("indices", None)
    indexer = getattr(module, "indexer", None)
    if kwargs.get("block_indices") is not None and indexer:
        return ChosenKeys(kwargs.pop("block_indices"), indexer.block_size)
    return kwargs.pop("compressed", attention_mask)


def _query_scale_correction(module: nn.Module, context: ShardContext) -> Tensor | None:
    """Return a factor for the queries of a layer that scales them by their index, as Llama 4 does.

    The layer has used each token's index in this rank's shard. The factor undoes that, and applies the true index.
    """
    if context.query_scale is None:
        return None
    plan = context.plan

    def find_true_indices() -> Tensor:
        if plan.batch.is_packed:
            return plan.local(plan.batch.offsets.clamp(min=0))
        return plan.local(torch.arange(plan.batch.shape[1])[None])  # left padding counts, as it does on one process

    true_scale = context.query_scale(module, context.once("token indices", find_true_indices))
    used_scale = context.query_scale(module, torch.arange(plan.layout.local_length, device=context.device))
    if true_scale is None or used_scale is None:
        return None
    return (true_scale / used_scale)[:, None, :, None]


def _probe_stand_in(query: Tensor, key: object, value: object, band: Tensor | None) -> Tensor:
    """Return an output that depends smoothly on each token's own query, key, value and bias, and on nothing else."""
    assert isinstance(key, Tensor) and isinstance(value, Tensor)
    if band is not None:
        query = query + band[..., :1]
    keys, values = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    gate = 1 + sum(x.float().mean(-1, True) / (x.float().abs().mean(-1, True) + 1e-3) for x in (query, keys))
    return (values * gate).to(values.dtype).transpose(1, 2).contiguous()


def _make_operands(
    query: Tensor, key: Tensor | LatentKeys, value: Tensor | LatentKeys, band: Tensor | None
) -> Operands:
    """Return the tensors as `[local tokens, heads, dim]`, in the precision in which attention runs."""
    dtype = value.dtype if isinstance(value, Tensor) else query.dtype
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)

    def by_token(x: Tensor) -> Tensor:
        return x.to(dtype).transpose(1, 2).flatten(0, 1)

    if isinstance(key, LatentKeys):
        latent, to_keys, to_values = key.fold()
        operands = Operands(by_token(query), by_token(latent), to_keys=to_keys.to(dtype), to_values=to_values.to(dtype))
    else:
        assert isinstance(value, Tensor)
        operands = Operands(by_token(query), by_token(key), by_token(value))
    return operands if band is None else operands._replace(band=by_token(band))


def _attend(context: ShardContext, mask: AnyMask, scores: Scores, operands: Operands, sinks: Tensor | None) -> Tensor:
    """Run the algorithm that suits the mask and the options, and return `[local tokens, heads, dim]`."""
    if isinstance(mask, ChosenKeys):
        return merge([attend_to_chosen_tokens(context, mask, scores, operands)], sinks)
    if isinstance(mask, CompressedKeys):
        return merge(mask.attend(context, scores, operands), sinks)
    q, k, v = operands[:3]
    assert v is not None
    if operands.band is not None:
        band_size = operands.band.shape[-1]
        parts = [attend_to_near_keys(context, mask, scores, operands, band_size)]
        if max_lookback(context, mask) > band_size:
            far_mask = context.once(("far keys", mask, band_size), lambda: FarKeysMask(mask, band_size))
            parts.append(attend_across_ranks_with_lse(_schedule_of(far_mask, context), scores, q, k, v))
        return merge(parts, sinks)
    if context.config.strategy == "transformer_engine":
        return attend_with_transformer_engine(context, mask, scores, q, k, v, sinks)
    return attend_across_ranks(_schedule_of(mask, context), scores, q, k, v, sinks)


AttentionInterface.register(ATTENTION_NAME, torch.compiler.disable(attention))
AttentionMaskInterface.register(ATTENTION_NAME, torch.compiler.disable(make_mask))
