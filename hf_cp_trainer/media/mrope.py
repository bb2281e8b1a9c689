"""mRoPE: the positions in time, height and width that a model computes for its media's tokens."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import tree_map_only
from hf_cp_trainer.distributed.batches import fingerprint
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.model.introspection import named, parameters
from hf_cp_trainer.plan.batch import Batch
from hf_cp_trainer.plan.segments import Segments

TEXT_KEYS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "mm_token_type_ids"}


def prepare_mrope(modules: Sequence[nn.Module], batch: Batch) -> tuple[Batch, AbstractContextManager]:
    """Return the batch to call the model with, and the context in which it computes each document's positions."""
    owner = _owner(modules, batch.inputs, batch.segments)
    if owner is None:
        return batch, nullcontext()
    mask = batch.inputs.get("attention_mask", torch.ones_like(batch.inputs["input_ids"]))
    by_document = _by_document(owner, batch.segments, batch.inputs["position_ids"])
    return batch.with_inputs({"attention_mask": mask}, without={"position_ids"}), by_document


def _owner(modules: Sequence[nn.Module], batch: Mapping[str, Any], segments: Segments) -> nn.Module | None:
    """Return the module that must compute mRoPE for a flattened batch with media, whose positions only count tokens."""
    positions = batch.get("position_ids")
    flattened = segments.is_packed or (len(segments.non_padding) == 1 and bool(segments.non_padding.all()))
    if positions is None or positions.ndim != 2 or batch.get("input_ids") is None or not flattened:
        return None

    def given_media(method: str) -> nn.Module | None:
        owner = next((module for module in modules[::-1] if hasattr(type(module), method)), None)
        keys = parameters(getattr(type(owner), method)).keys() - TEXT_KEYS if owner else ()
        return owner if any(isinstance(batch.get(key), Tensor) for key in keys) else None

    if owner := given_media("compute_3d_position_ids"):
        return owner if segments.is_packed or bool((positions.cpu() == segments.offsets).all()) else None
    if segments.is_packed and (owner := given_media("get_rope_index")):
        raise UnsupportedError(
            f"{type(owner).__name__} has no `compute_3d_position_ids`, so its mRoPE positions cannot be computed for "
            "each packed document. Give 3-row `position_ids`, or do not pack."
        )
    return None


@contextmanager
def _by_document(model: nn.Module, segments: Segments, text_positions: Tensor) -> Iterator[None]:
    """Make the model compute mRoPE positions as if each document were a row of its own."""
    original: Any = model.compute_3d_position_ids
    tokens = segments.non_padding.flatten().nonzero()[:, 0]
    sizes = segments.ids.flatten()[tokens].unique_consecutive(return_counts=True)[1]

    def compute(*args: Any, **kwargs: Any) -> Tensor:
        arguments = named(original, args, kwargs) or {}
        device = text_positions.device
        index, mask = tokens.to(device), torch.arange(int(sizes.max()), device=device) < sizes.to(device)[:, None]
        for name in ("input_ids", "mm_token_type_ids"):
            if (x := arguments.get(name)) is not None:
                arguments[name] = x.new_zeros(mask.shape).masked_scatter_(mask, x.flatten()[index])
        arguments["attention_mask"] = mask.long()
        if (embeds := arguments.get("inputs_embeds")) is not None:  # only its shape is read
            arguments["inputs_embeds"] = embeds.new_zeros(()).expand(*mask.shape, 1)
        with patched(model, "rope_deltas", None):
            positions = original(**arguments)
        if positions is None:
            return text_positions
        flat = positions.new_zeros(len(positions), segments.non_padding.numel())
        return flat.index_copy_(1, index, positions[:, mask]).unflatten(1, segments.shape)

    with patched(model, "compute_3d_position_ids", compute):
        yield


@contextmanager
def mrope_on_host(modules: Iterable[Any], batch: Mapping[str, Any], towers: Iterable[nn.Module]) -> Iterator[None]:
    """`get_rope_index` loops over the frames in Python. Run it on the host, while the device works on the tower."""
    owner = next((module for module in [*modules][::-1] if hasattr(type(module), "get_rope_index")), None)
    if owner is None:
        yield
        return
    method, done = owner.get_rope_index, dict[int, Any]()

    def to_host(arguments: Mapping[str, Any]) -> dict[str, Any]:
        known = {key: x for key, x in arguments.items() if key in parameters(method) and x is not None}
        return tree_map_only(Tensor, Tensor.cpu, known)

    def compute(arguments: dict[str, Any]) -> Any:
        if (mark := fingerprint([arguments])) not in done:
            done[mark] = method(**arguments)
        return done[mark]

    def get_rope_index(*args: Any, **kwargs: Any) -> Any:
        arguments = named(method, args, kwargs) or {}
        device = next(x.device for x in arguments.values() if isinstance(x, Tensor))
        return tree_map_only(Tensor, lambda x: x.to(device, copy=True), compute(to_host(arguments)))

    def guess(*_: Any) -> None:
        with suppress(Exception):  # the model's own call reports a bad batch
            compute(expected)

    with patched(owner, "get_rope_index", get_rope_index), ExitStack() as stack:
        expected = to_host(batch)
        for tower in towers if batch.get("position_ids") is None else ():
            stack.enter_context(tower.register_forward_hook(guess))
        yield
