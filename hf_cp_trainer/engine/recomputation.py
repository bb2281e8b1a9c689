"""Activation checkpointing in a sharded decoder: it follows the memory plan, and recomputes on the same shard."""

from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hf_cp_trainer.compat.torch import checkpoints_wrapped
from hf_cp_trainer.compat.transformers import without_offload
from hf_cp_trainer.engine.call import Call
from hf_cp_trainer.engine.sharded_model import ShardedModel
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.layers.patch import Function, Undoable
from hf_cp_trainer.memory.offload import Offload, checkpoint_on_host
from hf_cp_trainer.model.parts import decoder_modules


def plan_checkpoints(_: nn.Module, call: Call) -> Undoable:
    """Wrap the checkpoint function of each module of the decoder, for the decoder's current call."""
    context, plan = call.context, call.memory
    offload = Offload(context.device)

    def run_layer(module: nn.Module, given: Function, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """`given` is the checkpoint function that the module has, and `function` what it would be called on."""
        measurement = plan.measurement
        if module in plan.not_recomputed:
            return (measurement.not_recomputed(function) if measurement else function)(*args, **kwargs)
        on_device = _without_offload(given)
        user_offloads = on_device is not given
        input_bytes = sum(x.nbytes for x in args[:1] if isinstance(x, Tensor))
        plan_offloads = not user_offloads and plan.offloads(module, input_bytes)
        function = context.bind(function)
        if measurement:
            measurement.count_relief(input_bytes if plan_offloads else 0)
            function = measurement.recomputed(module, function, context.budget, input_bytes if user_offloads else 0)
        with offload.layer() if user_offloads or plan_offloads else nullcontext():
            return on_device(partial(_inside_step, call.model, function), *args, **kwargs)

    return checkpoints_wrapped(call.parts.find(decoder_modules), run_layer)


def _inside_step(model: ShardedModel, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if model.step is None:
        raise UnsupportedError(
            "A checkpointed layer is recomputed after its context-parallel step has ended. Run the backward "
            "inside the step, or through `accelerator.backward`."
        )
    return function(*args, **kwargs)


def _without_offload(given: Function) -> Function:
    """Return a checkpoint function that does not offload: the one given, unless that does."""
    if isinstance(given, partial) and given.func is checkpoint_on_host:
        return partial(checkpoint, **given.keywords)
    return without_offload(given)
