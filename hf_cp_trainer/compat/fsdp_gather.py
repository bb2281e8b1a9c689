"""Making FSDP2 gather large weights straight into their own memory.

FSDP2 copies a unit's shards into one buffer, gathers that, and copies each weight out of it. For a layer of experts,
those copies take about as long as the layer's products, and the layer is in memory twice. Here each large weight gets
an all-gather of its own, at the same time and on the same stream as the unit's buffer, which keeps the small weights.
A unit inside a layer, as that of the experts under expert parallelism, is gathered in FSDP2's own way.

A weight's memory belongs to the compute stream, so its gather must wait for all work that was queued before it was
allocated. To overlap with the layer before, it is allocated before that layer runs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, TrainingState

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import all_gather_flat

if TYPE_CHECKING:
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup


@contextmanager
def gathered_in_place(layers: Sequence[nn.Module], min_values: int) -> Iterator[None]:
    """Gather the layers' weights of `min_values` or more in place. The layers are in the order of their calls."""
    groups = [layer._get_fsdp_state()._fsdp_param_group for layer in layers if isinstance(layer, FSDPModule)]
    following = None
    allocated_early: set[_Gather] = set()
    with ExitStack() as stack:
        for group in reversed(groups):
            if group is not None and _gathers_full_shards(group):
                following = gather = _Gather(group, min_values, following, allocated_early)
                stack.enter_context(patched(group, "unshard", partial(gather.start, group.unshard)))
                stack.enter_context(patched(group, "wait_for_unshard", partial(gather.finish, group.wait_for_unshard)))
                stack.enter_context(patched(group, "finalize_backward", partial(gather.end, group.finalize_backward)))
        yield


def _gathers_full_shards(group: "FSDPParamGroup") -> bool:
    """Whether every gather of the unit is over the same several ranks. `reshard_after_forward` may name fewer."""
    is_sharded = isinstance(group.mesh_info, FSDPMeshInfo) and group.mesh_info.shard_mesh_size > 1
    return is_sharded and not group._use_post_forward_mesh


def _is_concatenation(parameter: "FSDPParam") -> bool:
    """Whether the gathered weight is its shards, one after the other. A tensor subclass may gather in its own way."""
    return parameter.fsdp_placement.dim == 0 and not hasattr(parameter._sharded_local_tensor, "fsdp_pre_all_gather")


def _gathered_dtype(parameter: "FSDPParam") -> torch.dtype:
    return parameter.param_dtype or parameter.sharded_param.dtype


class _Gather:
    """Wraps those methods of one unit that gather its weights.

    Args:
        group: The unit's.
        min_values: The size from which a weight is large.
        following: The unit that runs next in a forward pass.
        allocated_early: Shared by all units: those that were allocated for a call that may never come.
    """

    def __init__(
        self, group: "FSDPParamGroup", min_values: int, following: "_Gather | None", allocated_early: "set[_Gather]"
    ) -> None:
        self.group = group
        self.following = following
        self.allocated_early = allocated_early
        self.num_ranks = group._all_gather_process_group.size()
        by_size = sorted(group.fsdp_params, key=lambda parameter: parameter.sharded_param.numel())
        self.large = [
            parameter
            for parameter in by_size[1:]  # FSDP2's buffer must not be empty
            if _is_concatenation(parameter) and parameter.sharded_param.numel() >= min_values
        ]
        self.small = [parameter for parameter in group.fsdp_params if all(parameter is not x for x in self.large)]
        self._allocated: torch.Event | None = None  # on the compute stream, for the next gather

    def start(self, stock_unshard: Callable[[bool], None], async_op: bool = False) -> None:
        """Queue the gather, unless the unit is gathered or being gathered."""
        group = self.group
        was_pending = group._all_gather_result is not None
        with patched(group, "fsdp_params", self.small):
            stock_unshard(async_op)
        result = group._all_gather_result
        if was_pending or result is None or not self.large:
            return
        _, stream = group.comm_ctx.get_all_gather_streams(async_op, group._training_state)
        stream.wait_event(self.allocate())
        self._allocated = None
        with torch.no_grad(), group.device_handle.stream(stream):
            for parameter in self.large:
                (full,), (shard,) = parameter.all_gather_outputs, parameter.all_gather_inputs
                # `data` has no version, which autograd would find changed in the weights that it has saved.
                all_gather_flat(full.data, shard, group._all_gather_process_group)
        group._all_gather_result = result._replace(all_gather_event=stream.record_event())

    def finish(self, stock_wait_for_unshard: Callable[[], None]) -> None:
        """Wait for the gather, and give the modules their gathered weights."""
        group = self.group
        if group._all_gather_result is not None:
            with patched(group, "fsdp_params", self.small):
                stock_wait_for_unshard()
            for parameter in self.large:
                parameter.init_unsharded_param()
                parameter.to_unsharded()
        while self.allocated_early:  # a batch may skip a layer, as one without images skips cross-attention
            self.allocated_early.pop().free_if_unused()
        following = self.following
        if following and group._training_state == TrainingState.FORWARD and not following.group.is_unsharded:
            following.allocate()
            self.allocated_early.add(following)

    def end(self, stock_finalize_backward: Callable[[], None]) -> None:
        """After backward, free what was allocated or prefetched for a call that never came."""
        stock_finalize_backward()  # it waits for such a gather
        self.free_if_unused()

    def free_if_unused(self) -> None:
        """Free the large weights, unless they are gathered or being gathered."""
        if not self.group.is_unsharded and self.group._all_gather_result is None:
            for parameter in self.large:
                parameter.free_unsharded_param()

    def allocate(self) -> torch.Event:
        """Allocate the large weights, unless that has been done. Return the event from which they may be written."""
        group = self.group
        for parameter in self.large:
            shard_size = parameter._sharded_param_data.numel()
            parameter.init_all_gather_outputs([shard_size], [_gathered_dtype(parameter)], self.num_ranks, group.device)
            if not parameter.all_gather_outputs[0].untyped_storage().nbytes():
                parameter.alloc_all_gather_outputs()
                self._allocated = None
        if self._allocated is None:
            self._allocated = group.device_handle.current_stream().record_event()
        return self._allocated
