"""Position encodings that look at the whole sequence."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from . import upstream
from .anatomy import named, parameters
from .documents import Documents
from .errors import UnsupportedError
from .layout import upload
from .plan import Active, Plan
from .replicas import fingerprint

TEXT_KEYS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "mm_token_type_ids"}


def mrope_owner(modules: Sequence[nn.Module], batch: Mapping[str, Any], documents: Documents) -> nn.Module | None:
    """Return the module that must compute mRoPE for a flattened batch with media, whose positions only count tokens."""
    positions = batch.get("position_ids")
    flattened = documents.packed or (len(documents.real) == 1 and bool(documents.real.all()))
    if positions is None or positions.ndim != 2 or batch.get("input_ids") is None or not flattened:
        return None

    def given_media(method: str) -> nn.Module | None:
        owner = next((module for module in modules[::-1] if hasattr(type(module), method)), None)
        keys = parameters(getattr(type(owner), method)).keys() - TEXT_KEYS if owner else ()
        return owner if any(isinstance(batch.get(key), Tensor) for key in keys) else None

    if owner := given_media("compute_3d_position_ids"):
        return owner if documents.packed or bool((positions.cpu() == documents.offsets).all()) else None
    if documents.packed and (owner := given_media("get_rope_index")):
        raise UnsupportedError(
            f"{type(owner).__name__} has no `compute_3d_position_ids`, so its mRoPE positions cannot be computed for "
            "each packed document. Give 3-row `position_ids`, or do not pack."
        )
    return None


@contextmanager
def mrope_by_document(model: nn.Module, documents: Documents, text_positions: Tensor) -> Iterator[None]:
    """Make the model compute mRoPE positions as if each document were a row of its own."""
    original: Any = model.compute_3d_position_ids
    tokens = documents.real.flatten().nonzero()[:, 0]
    sizes = documents.ids.flatten()[tokens].unique_consecutive(return_counts=True)[1]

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
        with upstream.patched(model, "rope_deltas", None):
            positions = original(**arguments)
        if positions is None:
            return text_positions
        flat = positions.new_zeros(len(positions), documents.real.numel())
        return flat.index_copy_(1, index, positions[:, mask]).unflatten(1, documents.real.shape)

    with upstream.patched(model, "compute_3d_position_ids", compute):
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
        return upstream.tree_map_only(Tensor, Tensor.cpu, known)

    def compute(arguments: dict[str, Any]) -> Any:
        if (mark := fingerprint([arguments])) not in done:
            done[mark] = method(**arguments)
        return done[mark]

    def get_rope_index(*args: Any, **kwargs: Any) -> Any:
        arguments = named(method, args, kwargs) or {}
        device = next(x.device for x in arguments.values() if isinstance(x, Tensor))
        return upstream.tree_map_only(Tensor, lambda x: x.to(device, copy=True), compute(to_host(arguments)))

    def guess(*_: Any) -> None:
        with suppress(Exception):  # the model's own call reports a bad batch
            compute(expected)

    with upstream.patched(owner, "get_rope_index", get_rope_index), ExitStack() as stack:
        expected = to_host(batch)
        for tower in towers if batch.get("position_ids") is None else ():
            stack.enter_context(tower.register_forward_hook(guess))
        yield


@contextmanager
def whole_sequence_rope(decoder: nn.Module) -> Iterator[None]:
    """Long and dynamic RoPE choose their frequencies from the largest position they see. Show them the true one."""
    with ExitStack() as stack:
        for module in decoder.modules():
            kinds = str(vars(module).get("rope_type"))
            if "dynamic" in kinds or "longrope" in kinds:
                stack.enter_context(upstream.patched(module, "forward", partial(_rotate, module, module.forward)))
        yield


def _rotate(
    module: nn.Module, forward: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kw: Any
) -> Any:
    plan, result = Active.plan, None
    if plan is None or plan.probing:
        return forward(x, position_ids, *args, **kw)
    tops, choice = plan.once(("rope", id(module)), partial(_largest_positions, plan, module.config))
    for number, top in enumerate(tops):
        shown = torch.nn.functional.pad(position_ids.clamp(max=top), (0, 1), value=top)
        out = forward(x, shown, *args, **kw)
        parts = [part[..., :-1, :] for part in upstream.tree_leaves(out)]
        here = (choice == number)[..., None]
        result = parts if result is None else [new.where(here, old) for new, old in zip(parts, result, strict=True)]
    assert result is not None
    return result[0] if isinstance(out, Tensor) else tuple(result)


def _largest_positions(plan: Plan, config: Any) -> tuple[list[int], Tensor]:
    """Return the documents' distinct largest positions, and which of them each local token's document has."""
    assert plan.positions is not None
    positions = plan.positions.cpu().long().view(-1, *plan.documents.real.shape).amax(0)
    ids = plan.documents.ids * plan.documents.packed
    tops = positions.new_zeros(int(ids.max()) + 1).scatter_reduce_(0, ids.flatten(), positions.flatten(), "amax")
    groups = [config.rope_parameters, *(v for v in config.rope_parameters.values() if isinstance(v, dict))]
    limits = [group.get("original_max_position_embeddings") or config.max_position_embeddings for group in groups]
    short = tops + 1 < min(*limits, config.max_position_embeddings)  # these all get the same frequencies
    distinct, choice = tops.where(~short, (tops * short).max()).unique(return_inverse=True)
    return distinct.tolist(), upload(plan.layout.cut(choice[ids]), plan.cp.device)
