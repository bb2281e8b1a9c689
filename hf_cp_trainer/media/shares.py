"""Cutting a tower's items into runs of equal cost, and encoding one run a chunk at a time."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import wraps
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from hf_cp_trainer.compat.torch import in_backward
from hf_cp_trainer.compat.transformers import full_masks_kept, input_gradients_unforced
from hf_cp_trainer.distributed.on_host import uploaded
from hf_cp_trainer.layers.patch import Undoable
from hf_cp_trainer.media.encoders import Encoder
from hf_cp_trainer.media.outputs import TowerOutput, concatenate_features, map_features
from hf_cp_trainer.model.families.registry import Arguments, Items
from hf_cp_trainer.model.introspection import parameters, trainable
from hf_cp_trainer.model.settings import Settings
from hf_cp_trainer.tensors import ceil_div


@dataclass(frozen=True)
class TowerCall:
    """One call of an encoder by the model.

    Args:
        encoder: Which one.
        function: What computes its features.
        arguments: For all the items.
    """

    encoder: Encoder
    function: Callable[..., TowerOutput]
    arguments: Arguments

    def own_arguments(self) -> Arguments:
        """Return the arguments that are meant for the tower. A model may also pass on all its own `**kwargs`."""
        declared = parameters(self.function)
        prefix = f"{self.encoder.kind}_"
        return {name: x for name, x in self.arguments.items() if name in declared or name.startswith(prefix)}


def split_evenly(costs: Sequence[int], num_runs: int) -> list[range]:
    """Cut items into consecutive runs of nearly equal cost. A run is empty only if there are fewer items than runs.

    For example, the costs `[4, 1, 1, 2]` in two runs give `[range(0, 1), range(1, 4)]`.
    """
    count = len(costs)
    cost_before = list(accumulate(costs, initial=0))
    boundaries = [0]
    for runs_left in range(num_runs, 1, -1):
        start = boundaries[-1]
        goal = cost_before[start] + (cost_before[-1] - cost_before[start]) / runs_left
        earliest_stop = min(start + 1, count)
        latest_stop = max(count - (runs_left - 1), earliest_stop)  # leaves an item for each later run
        boundaries.append(min(range(earliest_stop, latest_stop + 1), key=lambda stop: abs(cost_before[stop] - goal)))
    return [range(start, stop) for start, stop in pairwise([*boundaries, count])]


def cost_of(items: Items, run: range) -> int:
    """Return the total cost of a run of the items."""
    return sum(items.costs[run.start : run.stop])


def count_media_values(arguments: Arguments) -> int:
    """Return the number of values of pixels or audio: the elements of all floating-point arguments."""
    return sum(x.numel() for x in arguments.values() if isinstance(x, Tensor) and x.is_floating_point())


def count_chunks(call: TowerCall, items: Items, runs: Sequence[range], chunk_values: int) -> int:
    """Return the number of chunks in which to encode some runs, so that each has about `chunk_values` input values."""
    cost = sum(cost_of(items, run) for run in runs)
    num_values = count_media_values(call.arguments) * cost // max(1, sum(items.costs))
    return max(1, min(sum(map(len, runs)), ceil_div(num_values, chunk_values)))


def encode_run(call: TowerCall, items: Items, run: range, num_chunks: int, saves_memory: bool) -> TowerOutput:
    """Return the tower's output for a run of the items, and upload only those.

    With `saves_memory`, a trainable tower keeps no activations, and backward recomputes each chunk.
    """
    towers = call.encoder.towers

    def encode_chunk(start: int, stop: int) -> TowerOutput:
        with ExitStack() as stack:
            for tower in towers:  # a recomputation runs after the call's own patches are undone
                stack.enter_context(keep_nothing_if_frozen(tower))
            output = call.function(**uploaded({**call.arguments, **items.take(start, stop)}))
        return map_features(concatenate_features, [output], items.outputs)  # drops the fields that are not read

    def encode_or_recompute(settings: Settings, start: int, stop: int, device_marker: Tensor) -> TowerOutput:
        with settings.restored() if in_backward() else nullcontext():
            return encode_chunk(start, stop)

    if num_chunks == 1 and not saves_memory:
        return encode_chunk(run.start, run.stop)
    chunks = split_evenly(items.costs[run.start : run.stop], num_chunks)
    bounds = [(run.start + chunk.start, run.start + chunk.stop) for chunk in chunks]
    is_trainable = any(trainable(tower) for tower in towers if isinstance(tower, PreTrainedModel))
    if is_trainable and torch.is_grad_enabled():
        device_marker = next(towers[0].parameters()).new_empty(0)  # tells `checkpoint` whose generator to restore
        settings = Settings(call.encoder.modules())
        outputs = [
            checkpoint(encode_or_recompute, settings, start, stop, device_marker, use_reentrant=False)
            for start, stop in bounds
        ]
    else:
        outputs = [encode_chunk(start, stop) for start, stop in bounds]
    return map_features(concatenate_features, outputs, items.outputs)


def keep_nothing_if_frozen(tower: nn.Module, _: object = None) -> Undoable:
    """Stop a frozen tower from keeping activations, as it would once gradient checkpointing is turned on.

    Autograd stays on, since a hook may bring in something trainable.
    """
    is_frozen = isinstance(tower, PreTrainedModel) and not trainable(tower)
    return input_gradients_unforced(tower) if is_frozen else nullcontext()


def keep_attention_masks(
    encode: Callable[..., TowerOutput], arguments: Arguments, modules: list[nn.Module]
) -> Callable[..., TowerOutput]:
    """Return `encode`, wrapped if necessary so that each run of items gets a mask if all the items together would.

    transformers drops a mask that hides nothing, and some towers attend causally without one. A run without padding
    would then get other features than it has beside a padded item.
    """
    if not any(vars(module).get("is_causal") for module in modules):
        return encode
    masks = [x for name, x in arguments.items() if "mask" in name and isinstance(x, Tensor)]
    if all(mask.all() for mask in masks):
        return encode

    @wraps(encode)
    def encode_with_masks(*args: object, **kwargs: object) -> TowerOutput:
        with full_masks_kept():
            return encode(*args, **kwargs)

    return encode_with_masks
