"""Finding a splitter for a tower that has none registered, by trying candidates on the model itself.

The shapes of a call's arguments suggest some splitters. One is right only if its items do not affect each other. To
try that on the items a, b and c, the tower runs four times:

    together  = tower(a, b, c)
    poisoned  = tower(NaN, b, c)        The features of b and c must have no NaN.
    first     = tower(a)
    rest      = tower(b, c)             `first` followed by `rest` must equal `together`.

The NaN shows mixing even through weights that are still zero.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import forward_hooks, hooks_filtered, rng_forked
from hf_cp_trainer.distributed.agreement import can_tell_other_ranks
from hf_cp_trainer.distributed.on_host import uploaded
from hf_cp_trainer.media.outputs import TowerOutput, as_tensor, concatenate_features, list_features, map_features
from hf_cp_trainer.model import tolerances
from hf_cp_trainer.model.families.registry import Arguments, Items, Splitter
from hf_cp_trainer.model.families.splitters import packed, packed_frames, padded_images, stacked, stacked_frames
from hf_cp_trainer.model.introspection import is_library_code

NUM_TRIED_ITEMS = 3
OPTIONAL_FIELDS = ("last_hidden_state", "hidden_states", "attentions")  # beside a `pooler_output`, no model reads them


class _TrialOutputs(NamedTuple):
    """The outputs of a trial's four runs."""

    together: TowerOutput
    poisoned: TowerOutput
    first: TowerOutput
    rest: TowerOutput


def find_media_name(arguments: Arguments) -> str | None:
    """Return the name of the pixels or the audio: the first floating-point tensor with several axes."""
    for name, x in arguments.items():
        if isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1:
            return name
    return None


def candidate_splitters(arguments: Arguments) -> Iterator[Splitter]:
    """Yield the splitters that fit the shapes of a tower's arguments, those with the smallest items first."""
    media_name = find_media_name(arguments)
    if media_name is None:
        return
    media = arguments[media_name]
    others = {name: x for name, x in arguments.items() if name != media_name}
    tensor_names = {name for name, x in others.items() if isinstance(x, Tensor) and x.ndim > 0}

    def names_with_length(length: int) -> list[str]:
        return [
            name for name, x in others.items() if (name in tensor_names or isinstance(x, list)) and len(x) == length
        ]

    for grid_name in sorted(tensor_names):
        grid = others[grid_name]
        if not _is_grid_of(grid, num_patches=len(media)):
            continue
        if grid.shape[1] == 3 and tensor_names == {grid_name} and (grid[:, 0] > 1).any():
            yield packed_frames(media_name, grid_name)
        yield packed(media_name, grid_name, *(name for name in names_with_length(len(grid)) if name != grid_name))
    if media.ndim == 5 and not tensor_names:
        yield stacked_frames(media_name)
    if media.ndim == 5 and media_name == "pixel_values" and tensor_names == {"pixel_attention_mask"}:
        yield padded_images
    yield stacked(media_name, *names_with_length(len(media)))


def _is_grid_of(x: Tensor, num_patches: int) -> bool:
    """Whether `x` could give the (frames, height, width) or (height, width) of items with this many patches in all."""
    is_table_of_sizes = not x.is_floating_point() and x.ndim == 2 and x.shape[1] in (2, 3)
    return is_table_of_sizes and bool(x.prod(1).sum() == num_patches)


def choose_trials(items: Items, arguments: Arguments) -> dict[str, range]:
    """Return the items to try, by the name of the trial.

    They are the first few, and two neighbours that differ in cost or in an argument such as a mask, if there are any.
    Equal items would hide that a tower pads to the longest.
    """
    count = len(items.costs)
    media_name = find_media_name(arguments)
    differs_from_next = torch.tensor(list(items.costs)).diff() != 0
    for name, x in arguments.items():
        if name != media_name and isinstance(x, Tensor) and x.ndim > 0 and len(x) == count:
            differs_from_next |= (x[1:] != x[:-1]).reshape(count - 1, -1).any(1).cpu()
    trials = {"first": range(min(NUM_TRIED_ITEMS, count))}
    if differs_from_next.any():
        start = int(differs_from_next.nonzero()[0])
        trials["unequal"] = range(start, start + 2)
    return trials


def try_splitter(
    splitter: Splitter,
    encode: Callable[..., TowerOutput],
    arguments: Arguments,
    media_name: str,
    modules: Iterable[nn.Module],
    tried: range = range(NUM_TRIED_ITEMS),
) -> Splitter | None:
    """Run one trial on this rank, in evaluation mode and without the user's hooks.

    Args:
        splitter: The candidate.
        encode: The tower.
        arguments: All those of the tower's call.
        media_name: The argument in which to put the NaN.
        modules: The tower's modules.
        tried: The items to run it on.

    Returns:
        `None` if the trial fails. Otherwise the splitter, with the output's fields that passed as its `outputs`.
    """
    items = splitter(arguments)
    together = uploaded(items.take(tried.start, tried.stop))
    first = uploaded(items.take(tried.start, tried.start + 1))
    rest = uploaded(items.take(tried.start + 1, tried.stop))
    poisoned_media = together[media_name].clone(memory_format=torch.contiguous_format)
    poisoned_media.view(-1)[: first[media_name].numel()] = torch.nan
    poisoned = {**together, media_name: poisoned_media}

    with ExitStack() as stack, torch.no_grad(), rng_forked(poisoned_media.device):
        for module in modules:
            stack.enter_context(hooks_filtered(module, forward_hooks(module), is_library_code))
            stack.enter_context(patched(module, "training", False))
        try:
            outputs = _TrialOutputs(*[encode(**{**arguments, **run}) for run in (together, poisoned, first, rest)])
        except Exception as error:
            if not can_tell_other_ranks(error):
                raise
            return None

    fields = _find_separable_fields(outputs)
    if fields is None:
        return None

    def split(arguments: Arguments) -> Items:
        return replace(splitter(arguments), outputs=fields, proportional=False)

    return split


def _find_separable_fields(outputs: _TrialOutputs) -> tuple[str, ...] | None:
    """Return the output's fields that pass, or `None` if one fails that the model may read. A tensor has no fields."""
    if not isinstance(outputs.together, Mapping):
        passes = isinstance(outputs.together, Tensor) and _items_are_independent(outputs, ())
        return () if passes else None
    fields = tuple(name for name in outputs.together if _items_are_independent(outputs, (name,)))
    optional_fields = OPTIONAL_FIELDS if "pooler_output" in fields else ()
    passes = bool(fields) and outputs.together.keys() <= {*fields, *optional_fields}
    return fields if passes else None


def _items_are_independent(outputs: _TrialOutputs, fields: tuple[str, ...]) -> bool:
    """Whether these fields of the outputs pass both tests."""

    def tensors(output: TowerOutput) -> list[Tensor]:
        return list(map(as_tensor, list_features(output, fields)))

    try:
        separately = map_features(concatenate_features, [outputs.first, outputs.rest], fields)
        runs = map(tensors, (outputs.together, separately, outputs.poisoned, outputs.first))
        for together, separate, poisoned, first in zip(*runs, strict=True):
            if not _is_close(together, separate) or poisoned[len(first) :].isnan().any():
                return False
    except (RuntimeError, TypeError, ValueError, KeyError, AttributeError):  # the fields hold no features
        return False
    return True


def _is_close(expected: Tensor, actual: Tensor) -> bool:
    """Whether two tensors differ only by rounding. Integers and masks must be equal."""
    if expected.shape != actual.shape:
        return False
    limit = tolerances.SEPARATED_ITEMS.limit(expected.device, [expected]) if expected.is_floating_point() else 0
    return bool((expected.float() - actual.float()).norm() <= limit * expected.float().norm())
