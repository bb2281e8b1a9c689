"""Checks of a call's inputs and of its loss. Each refuses something that would not be exact."""

from collections.abc import Callable

from torch import Tensor

from hf_cp_trainer.compat.torch import tree_leaves
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.engine.cross_attention import check_not_packed
from hf_cp_trainer.engine.job import Job
from hf_cp_trainer.engine.shards import REPLICATED_KEYS, token_axis
from hf_cp_trainer.engine.step import Step
from hf_cp_trainer.errors import USE_TRAINER, UnsupportedError
from hf_cp_trainer.model.introspection import is_custom, parameters
from hf_cp_trainer.model.parts import ModelParts, vocabulary
from hf_cp_trainer.plan.batch import Inputs, check_range
from hf_cp_trainer.plan.segments import Segments

LOSS_ROUNDING = 1e-6  # the relative difference that is allowed between the ranks' copies of one loss
CACHE_KEYS = ("cache", "past_key_values", "cache_params")
_CACHE_REFUSAL = (
    "The model got a cache inside a context-parallel step, where none is filled. Give it the full sequence, use "
    "`generate()`, or run it outside the step."
)


class MissingCacheError(UnsupportedError):
    """An earlier call should have filled a cache, so running this one unsharded would not help."""


def check_no_cache(inputs: Inputs, step: Step, parts: ModelParts) -> None:
    """Refuse a call that continues from a KV cache. No call of a step fills one, so it would miss earlier tokens."""
    model = parts.model
    if any(inputs.get(key) is not None for key in CACHE_KEYS):
        raise UnsupportedError(_CACHE_REFUSAL)
    if any(key in inputs for key in CACHE_KEYS) and model in step.asked_for_cache:
        raise MissingCacheError(_CACHE_REFUSAL)
    if inputs.get("use_cache") and model is not step.trained:
        raise UnsupportedError("It was asked for a cache")
    caches_by_default = getattr(parts.config, "use_cache", False) and not model.training
    if inputs.get("use_cache", caches_by_default):
        step.asked_for_cache.add(model)


def without_empty_cache(inputs: Inputs, is_first_call: bool) -> Inputs:
    """Remove the empty cache that some models make for their decoder. Refuse one that a call would continue from."""
    for key in CACHE_KEYS:
        cache = inputs.get(key)
        if cache is not None and (cache.get_seq_length() or not is_first_call):
            raise UnsupportedError(_CACHE_REFUSAL)
    return {key: value for key, value in inputs.items() if key not in CACHE_KEYS}


def check_decoder_call(
    parts: ModelParts,
    job: Job,
    forward: Callable[..., object],
    inputs: Inputs,
    segments: Segments,
    scores_padding: bool,
) -> None:
    """Refuse inputs or settings with which the decoder cannot run on shards.

    Args:
        parts: The model's.
        job: The mesh and the options.
        forward: The decoder's own.
        inputs: The decoder's keyword arguments, for the full batch.
        segments: Their documents and padding.
        scores_padding: Whether a padding token has a target.
    """
    decoder = parts.decoder
    name = type(decoder).__name__
    if inputs.get("input_ids") is not None and not is_custom(decoder):
        check_range("input_ids", inputs["input_ids"], vocabulary(parts.embedding))
    if vars(decoder).get("layerdrop") and decoder.training and job.mesh.cp.size > 1:
        raise UnsupportedError(f"With `layerdrop`, the ranks would skip different layers of {name}. Set it to 0.")
    if inputs.get("output_attentions") or getattr(parts.config, "output_attentions", False):
        raise UnsupportedError("Context parallelism never forms the attention weights. Turn `output_attentions` off.")
    check_not_packed(inputs, segments)
    keys_to_shard = parameters(forward).keys() - {"deepstack_visual_embeds", *REPLICATED_KEYS}
    for key in filter(keys_to_shard.__contains__, inputs):
        tensors = [x for x in tree_leaves(inputs[key]) if isinstance(x, Tensor)]
        if any(token_axis(key, x, segments) is None for x in tensors):
            raise UnsupportedError(
                f"{name} takes `{key}`, which has no value per token and so cannot be sharded. {USE_TRAINER}"
            )
    if scores_padding and job.config.strategy == "transformer_engine":
        raise UnsupportedError(
            "A padding token has a label to predict, and Transformer Engine does not compute attention for "
            "padding. Set the labels of padding, and of the first token after it, to -100."
        )


def start_loss_check(loss: Tensor, lockstep: Group, group_size: int) -> Callable[[], None]:
    """Compare the loss between the ranks of each CP group. Only the function that is returned waits for the device.

    The user's code inside the decoder or a tower sees one rank's tokens or media items.
    If it collects them for the loss, the ranks' losses differ, and none is the batch's.
    """
    gathered = lockstep.all_gather(loss.detach().float().sum().to(lockstep.device))

    def finish() -> None:
        losses = gathered.cpu().view(-1, group_size)
        spread = losses.amax(1) - losses.amin(1)
        if (spread > LOSS_ROUNDING * losses.abs().amax(1)).any():
            raise UnsupportedError(
                "The ranks of a CP group have different losses. A forward hook or a module of yours, inside the "
                "decoder or a tower, sees only one rank's share of the batch, and the loss is built from what it "
                "collects. Take the features from `output_hidden_states=True`, or from the tower's output."
            )

    return finish
