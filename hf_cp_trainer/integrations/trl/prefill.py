"""Prefilling each distinct prompt once, when transformers generates several completions for it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, PreTrainedModel
from transformers.utils import ModelOutput

from hf_cp_trainer.compat.transformers import prefill_wrapped, take_encoded_features
from hf_cp_trainer.plan.batch import Inputs

ENCODED_MEDIA = "mm_encoder_outputs"  # for each kind of media, the features that `generate` has computed already
PER_TOKEN_KEYS = ("attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids")


def prompts_prefilled_once(model: PreTrainedModel) -> AbstractContextManager[object]:
    """Return a context in which `generate` runs equal prompts once, and copies their cache and their logits."""
    return prefill_wrapped(model, partial(_prefill_distinct, model))


def _prefill_distinct(
    model: PreTrainedModel,
    prefill: Callable[..., ModelOutput],
    input_ids: Tensor,
    config: GenerationConfig,
    inputs: Inputs,
    **options: Any,
) -> ModelOutput:
    originals = _find_originals(model, input_ids, inputs) if _can_copy_results(config, inputs) else None
    if originals is None or len(set(originals)) == len(originals):
        return prefill(input_ids, config, inputs, **options)

    distinct, copies = torch.tensor(originals, device=input_ids.device).unique(return_inverse=True)
    fewer = inputs | {key: inputs[key][..., distinct, :] for key in PER_TOKEN_KEYS if inputs.get(key) is not None}
    if media := _encoded_media(inputs):
        fewer[ENCODED_MEDIA] = {}
        for kind, output in media.items():
            is_placeholder = _placeholders(model, kind, input_ids)
            indices = is_placeholder.flatten().cumsum(0).view_as(is_placeholder) - 1
            fewer[ENCODED_MEDIA][kind] = take_encoded_features(output, indices[distinct][is_placeholder[distinct]])
    result = prefill(input_ids[distinct], config, fewer, **options)
    result.cache.reorder_cache(copies)
    result["logits"] = result.logits[copies]
    return result


def _can_copy_results(config: GenerationConfig, inputs: Inputs) -> bool:
    """Whether the prompts are all that the prefill reads, and a growing cache and the logits all that it leaves."""
    cache = inputs.get("cache")
    if not isinstance(cache, DynamicCache) or cache.is_initialized or config.prefill_chunk_size:
        return False
    has_other_tensors = any(isinstance(x, Tensor) and key not in PER_TOKEN_KEYS for key, x in inputs.items())
    return not (has_other_tensors or config.output_hidden_states or config.output_attentions)


def _find_originals(model: PreTrainedModel, input_ids: Tensor, inputs: Inputs) -> list[int] | None:
    """Return for each sequence the first that equals it, or `None` if its media cannot be told from the others'."""
    per_token = [input_ids, *(inputs[key] for key in PER_TOKEN_KEYS if inputs.get(key) is not None)]
    by_sequence = [x.expand(*x.shape[:-2], *input_ids.shape).unbind(-2) for x in per_token]
    for kind, output in _encoded_media(inputs).items():
        counts = _placeholders(model, kind, input_ids).sum(1).tolist()
        features = torch.cat([entry.reshape(-1, entry.shape[-1]) for entry in output["pooler_output"]])
        if len(features) != sum(counts):
            return None
        by_sequence.append(features.split(counts))

    originals: list[int] = []
    for number in range(len(input_ids)):
        equal = (other for other in dict.fromkeys(originals) if all(x[other].equal(x[number]) for x in by_sequence))
        originals.append(next(equal, number))
    return originals


def _encoded_media(inputs: Inputs) -> dict[str, ModelOutput]:
    return {kind: output for kind, output in (inputs.get(ENCODED_MEDIA) or {}).items() if output is not None}


def _placeholders(model: PreTrainedModel, kind: str, input_ids: Tensor) -> Tensor:
    """Return where the tokens stand for this kind of media. That is nowhere if the config names no such token."""
    token_id = getattr(model.config, f"{kind}_token_id", None)
    return torch.zeros_like(input_ids, dtype=torch.bool) if token_id is None else input_ids == token_id
