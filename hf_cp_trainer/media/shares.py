"""Encoding this rank's run of the media items, a chunk at a time."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import wraps
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from hf_cp_trainer.compat.torch import in_backward
from hf_cp_trainer.compat.transformers import full_masks_kept, input_gradients_unforced
from hf_cp_trainer.distributed.on_host import uploaded
from hf_cp_trainer.layers.patch import Undoable
from hf_cp_trainer.media.outputs import joined, map_rows
from hf_cp_trainer.model.families import Items
from hf_cp_trainer.model.introspection import trainable
from hf_cp_trainer.model.settings import Settings
from hf_cp_trainer.tensors import ceil_div


def balance(costs: Sequence[int], ranks: int) -> list[int]:
    """Cut items into `ranks` runs of nearly equal cost. Rank r gets `edges[r]:edges[r + 1]`.

    A run is empty only if there are fewer items than ranks.
    """
    ends, edges = list(accumulate(costs, initial=0)), [0]
    for left in range(ranks, 1, -1):
        start = edges[-1]
        goal = ends[start] + (ends[-1] - ends[start]) / left
        stops = range(min(start + 1, len(costs)), max(len(costs) - left + 1, min(start + 1, len(costs))) + 1)
        edges.append(min(stops, key=lambda stop: abs(ends[stop] - goal)))
    return [*edges, len(costs)]


def media_values(arguments: Mapping[str, Any]) -> int:
    return sum(x.numel() for x in arguments.values() if isinstance(x, Tensor) and x.is_floating_point())


def chunk_count(items: Items, arguments: Mapping[str, Any], run: range, chunk_values: int) -> int:
    share = media_values(arguments) * sum(items.costs[run.start : run.stop]) // max(1, sum(items.costs))
    return max(1, min(len(run), ceil_div(share, chunk_values)))


def encode_run(
    encode: Callable[..., Any],
    arguments: Mapping[str, Any],
    items: Items,
    run: range,
    chunks: int,
    towers: list[nn.Module],
) -> Any:
    """Return the output for a run of items. Of several chunks, a tower that learns keeps nothing for backward."""

    def encode_chunk(start: int, stop: int) -> Any:
        with ExitStack() as stack:
            for tower in towers:  # a recomputation runs after the call's own patches are undone
                stack.enter_context(keep_nothing_if_frozen(tower))
            output = encode(**uploaded({**arguments, **items.take(start, stop)}))
        return map_rows(joined, [output], items.outputs)

    def recomputable(settings: Settings, start: int, stop: int, _: Tensor) -> Any:
        with settings.restored() if in_backward() else nullcontext():
            return encode_chunk(start, stop)

    if chunks == 1:
        return encode_chunk(run.start, run.stop)
    spans = pairwise(run.start + edge for edge in balance(items.costs[run.start : run.stop], chunks))
    if any(trainable(tower) for tower in towers if isinstance(tower, PreTrainedModel)) and torch.is_grad_enabled():
        on_device = next(towers[0].parameters()).new_empty(0)  # tells `checkpoint` whose generator to restore
        settings = Settings(module for tower in towers for module in tower.modules())
        outputs = [checkpoint(recomputable, settings, *span, on_device, use_reentrant=False) for span in spans]
    else:
        outputs = [encode_chunk(*span) for span in spans]
    return map_rows(joined, outputs, items.outputs)


def keep_nothing_if_frozen(tower: nn.Module, _: object = None) -> Undoable:
    """Checkpointing would make a frozen tower keep activations. Autograd stays on, for what a hook may bring in."""
    is_frozen = isinstance(tower, PreTrainedModel) and not trainable(tower)
    return input_gradients_unforced(tower) if is_frozen else nullcontext()


def masked_as_a_whole(encode: Callable[..., Any], arguments: Mapping[str, Any], modules: list[nn.Module]) -> Callable:
    """Some towers attend causally if they get no mask. A share without padding must then still get one."""
    if not any(vars(module).get("is_causal") for module in modules):
        return encode
    masks = [x for name, x in arguments.items() if "mask" in name and isinstance(x, Tensor)]
    if all(mask.all() for mask in masks):
        return encode

    @wraps(encode)
    def masked(*args: Any, **kwargs: Any) -> Any:
        with full_masks_kept():
            return encode(*args, **kwargs)

    return masked
