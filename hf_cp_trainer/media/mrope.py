"""mRoPE: the positions in time, height and width that a model such as Qwen-VL computes for its media's tokens.

The model computes them only if it gets no `position_ids`, and it takes each sequence for one document. A packed batch
has `position_ids` that only count tokens, and several documents in a sequence. `prepare_mrope` hides those positions,
and shows the model's own function a padded batch with one document in each sequence.

`mrope_on_host` only saves time.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import tree_map_only
from hf_cp_trainer.distributed.batches import fingerprint
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.model.families.registry import Arguments
from hf_cp_trainer.model.introspection import named, parameters
from hf_cp_trainer.model.lazy_tensor import to_host
from hf_cp_trainer.plan.batch import Batch
from hf_cp_trainer.plan.segments import Segments

TEXT_KEYS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "mm_token_type_ids"}
RopeIndex = tuple[Tensor, Tensor]  # what `get_rope_index` returns: the positions, and each sequence's offset


def prepare_mrope(modules: Sequence[nn.Module], batch: Batch) -> tuple[Batch, AbstractContextManager]:
    """Return the batch to call the model with, and a context in which it computes each document's own positions.

    Args:
        modules: From the one that was called down to the decoder.
        batch: It stays as it is unless it is packed, has media, and has positions that only count tokens.
    """
    model = _find_mrope_model(modules, batch)
    if model is None:
        return batch, nullcontext()
    mask = batch.inputs.get("attention_mask", torch.ones_like(batch.inputs["input_ids"]))
    context = _compute_by_document(model, batch.segments, batch.inputs["position_ids"])
    return batch.with_inputs({"attention_mask": mask}, without={"position_ids"}), context


def _find_mrope_model(modules: Sequence[nn.Module], batch: Batch) -> PreTrainedModel | None:
    """Return the module that must compute mRoPE in place of the batch's `position_ids`, if any."""
    segments = batch.segments
    positions = batch.inputs.get("position_ids")
    # A packing collator may also give a pack of one document.
    could_be_pack = segments.is_packed or (len(segments.non_padding) == 1 and bool(segments.non_padding.all()))
    if positions is None or positions.ndim != 2 or batch.inputs.get("input_ids") is None or not could_be_pack:
        return None

    if model := _find_model_given_media(modules, "compute_3d_position_ids", batch.inputs):
        only_counts_tokens = segments.is_packed or bool((positions.cpu() == segments.offsets).all())
        return model if only_counts_tokens else None
    model = _find_model_given_media(modules, "get_rope_index", batch.inputs) if segments.is_packed else None
    if model:
        raise UnsupportedError(
            f"{type(model).__name__} has no `compute_3d_position_ids`, so its mRoPE positions cannot be computed for "
            "each packed document. Give 3-row `position_ids`, or do not pack."
        )
    return None


def _find_model_given_media(modules: Sequence[nn.Module], method: str, inputs: Arguments) -> PreTrainedModel | None:
    """Return the innermost module with this method, if the batch has media for it, such as `image_grid_thw`."""
    model = _find_innermost_with(modules, method)
    if model is None:
        return None
    media_keys = parameters(getattr(type(model), method)).keys() - TEXT_KEYS
    return model if any(isinstance(inputs.get(key), Tensor) for key in media_keys) else None


def _find_innermost_with(modules: Sequence[nn.Module], method: str) -> PreTrainedModel | None:
    return next((module for module in reversed(modules) if hasattr(type(module), method)), None)


@contextmanager
def _compute_by_document(model: PreTrainedModel, segments: Segments, text_positions: Tensor) -> Iterator[None]:
    """Make the model compute mRoPE positions as if each document were a sequence of its own.

    Args:
        model: The module with `compute_3d_position_ids`.
        segments: The batch's documents.
        text_positions: The batch's own positions, which hold if the model computes none.
    """
    original = model.compute_3d_position_ids
    host_tokens = segments.non_padding.flatten().nonzero()[:, 0]
    _, lengths = segments.ids.flatten()[host_tokens].unique_consecutive(return_counts=True)

    def compute_3d_position_ids(*args: object, **kwargs: object) -> Tensor:
        device = text_positions.device
        tokens = host_tokens.to(device)
        is_token = torch.arange(int(lengths.max()), device=device) < lengths.to(device)[:, None]  # [documents, longest]

        arguments = named(original, args, kwargs) or {}
        for name in ("input_ids", "mm_token_type_ids"):
            packed = arguments.get(name)
            if packed is not None:
                arguments[name] = packed.new_zeros(is_token.shape).masked_scatter_(is_token, packed.flatten()[tokens])
        arguments["attention_mask"] = is_token.long()
        embeds = arguments.get("inputs_embeds")
        if embeds is not None:  # only its shape is read
            arguments["inputs_embeds"] = embeds.new_zeros(()).expand(*is_token.shape, 1)

        with patched(model, "rope_deltas", None):
            positions = original(**arguments)  # [axes, documents, longest]
        if positions is None:
            return text_positions
        flat_positions = positions.new_zeros(len(positions), segments.non_padding.numel())
        return flat_positions.index_copy_(1, tokens, positions[:, is_token]).unflatten(1, segments.shape)

    with patched(model, "compute_3d_position_ids", compute_3d_position_ids):
        yield


@contextmanager
def mrope_on_host(modules: Sequence[nn.Module], batch: Arguments, towers: Iterable[nn.Module]) -> Iterator[None]:
    """Run the model's `get_rope_index`, which loops over the frames in Python, on the host and early.

    It runs on the batch's own tensors as soon as a tower's work has been queued, while the device is busy with that.
    If the model later calls it with equal arguments, it gets that result.

    Args:
        modules: From the one that was called down to the decoder.
        batch: The call's inputs.
        towers: The modules after whose `forward` it runs.
    """
    model = _find_innermost_with(modules, "get_rope_index")
    if model is None:
        yield
        return
    original = model.get_rope_index
    results: dict[int, RopeIndex] = {}  # by a hash of the arguments

    def host_arguments(arguments: Arguments) -> dict[str, Any]:
        return to_host({key: x for key, x in arguments.items() if key in parameters(original) and x is not None})

    def compute_once(arguments: Arguments) -> RopeIndex:
        key = fingerprint([arguments])
        if key not in results:
            results[key] = original(**arguments)
        return results[key]

    def get_rope_index(*args: object, **kwargs: object) -> RopeIndex:
        arguments = named(original, args, kwargs) or {}
        device = next(x.device for x in arguments.values() if isinstance(x, Tensor))
        return tree_map_only(Tensor, lambda x: x.to(device, copy=True), compute_once(host_arguments(arguments)))

    def compute_early(*_: object) -> None:
        with suppress(Exception):  # the model's own call reports a bad batch
            compute_once(expected_arguments)

    with patched(model, "get_rope_index", get_rope_index), ExitStack() as stack:
        expected_arguments = host_arguments(batch)
        if batch.get("position_ids") is None:
            for tower in towers:
                stack.enter_context(tower.register_forward_hook(compute_early))
        yield
