"""Finding how a tower's inputs divide into items, and proving on the model that the items do not affect each other."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import forward_hooks, hooks_filtered, rng_forked
from hf_cp_trainer.distributed.on_host import uploaded
from hf_cp_trainer.errors import is_shareable
from hf_cp_trainer.media.outputs import as_tensor, joined, map_rows, tensors_of
from hf_cp_trainer.model.families import Items
from hf_cp_trainer.model.families.splitters import (
    Arguments,
    Splitter,
    images_by_row,
    packed,
    packed_frames,
    stacked,
    stacked_frames,
)
from hf_cp_trainer.model.introspection import is_library_code

TRIED_ITEMS = 3
OPTIONAL_FIELDS = ("last_hidden_state", "hidden_states", "attentions")  # beside a `pooler_output`, no model reads them


def media_argument(own: Arguments) -> str | None:
    """The name of the pixels or the sound."""
    return next(
        (name for name, x in own.items() if isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1), None
    )


def candidates(own: Arguments) -> Iterator[Splitter]:
    """Yield the layouts that a tower's own arguments could have, from the finest division to the coarsest."""
    if (media := media_argument(own)) is None:
        return
    x, others = own[media], {name: y for name, y in own.items() if name != media}
    tensors = {name for name, y in others.items() if isinstance(y, Tensor) and y.ndim}

    def with_length(count: int) -> list[str]:
        return [name for name, y in others.items() if (name in tensors or isinstance(y, list)) and len(y) == count]

    for name in sorted(tensors):
        grid = others[name]
        if not grid.is_floating_point() and grid.ndim == 2 and grid.shape[1] in (2, 3) and grid.prod(1).sum() == len(x):
            if grid.shape[1] == 3 and tensors == {name} and (grid[:, 0] > 1).any():
                yield packed_frames(media, name)
            yield packed(media, name, *(other for other in with_length(len(grid)) if other != name))
    if x.ndim == 5 and not tensors:
        yield stacked_frames(media)
    if x.ndim == 5 and media == "pixel_values" and tensors == {"pixel_attention_mask"}:
        yield images_by_row
    yield stacked(media, *with_length(len(x)))


def trials(items: Items, own: Arguments) -> dict[str, range]:
    """The items to try: the first few, and two that differ, since equal ones hide padding to the longest."""
    count, media = len(items.costs), media_argument(own)
    differs = torch.tensor(list(items.costs)).diff() != 0
    for name, x in own.items():
        if name != media and isinstance(x, Tensor) and x.ndim and len(x) == count:
            differs |= (x[1:] != x[:-1]).reshape(count - 1, -1).any(1).cpu()
    found = {"first": range(min(TRIED_ITEMS, count))}
    if differs.any():
        start = int(differs.nonzero()[0])
        found["unequal"] = range(start, start + 2)
    return found


def proven(
    split: Splitter,
    encode: Callable[..., Any],
    arguments: Arguments,
    media: str,
    modules: Iterable[nn.Module],
    tried: range = range(TRIED_ITEMS),
) -> Splitter | None:
    """Return the splitter, with the output's fields, if the `tried` items give apart what they give together.

    A NaN in the first item must not reach the others either, even through weights that are still zero.
    """
    items, start, stop = split(arguments), tried.start, tried.stop
    every, first, rest = (
        uploaded(items.take(*span)) for span in ((start, stop), (start, start + 1), (start + 1, stop))
    )
    poisoned = every[media].clone(memory_format=torch.contiguous_format)
    poisoned.view(-1)[: first[media].numel()] = torch.nan
    with ExitStack() as stack, torch.no_grad(), rng_forked(poisoned.device):
        for module in modules:
            stack.enter_context(hooks_filtered(module, forward_hooks(module), is_library_code))
            stack.enter_context(patched(module, "training", False))
        try:
            outputs = [encode(**{**arguments, **part}) for part in (every, {**every, media: poisoned}, first, rest)]
        except Exception as error:
            if not is_shareable(error):
                raise
            return None
    if not isinstance(outputs[0], Mapping):
        return _with_outputs(split, ()) if isinstance(outputs[0], Tensor) and _agree(outputs, ()) else None
    fields = tuple(name for name in outputs[0] if _agree(outputs, (name,)))
    optional = OPTIONAL_FIELDS if "pooler_output" in fields else ()
    return _with_outputs(split, fields) if fields and outputs[0].keys() <= {*fields, *optional} else None


def _with_outputs(split: Splitter, fields: tuple[str, ...]) -> Splitter:
    return lambda arguments: replace(split(arguments), outputs=fields, proportional=False)


def _agree(outputs: list[Any], fields: tuple[str, ...]) -> bool:
    every, poisoned, first, rest = outputs
    try:
        apart = map_rows(joined, [first, rest], fields)
        trees = [list(map(as_tensor, tensors_of(x, fields))) for x in (every, apart, poisoned, first)]
        return all(
            _close(want, got) and not spread[len(own) :].isnan().any()
            for want, got, spread, own in zip(*trees, strict=True)
        )
    except (RuntimeError, TypeError, ValueError, KeyError, AttributeError):  # they are not rows
        return False


def _close(want: Tensor, got: Tensor) -> bool:
    is_coarse = want.element_size() < 4 or torch.is_autocast_enabled(want.device.type)
    tolerance = 0 if not want.is_floating_point() else 3e-2 if is_coarse else 1e-3
    return want.shape == got.shape and bool((want.float() - got.float()).norm() <= tolerance * want.float().norm())
