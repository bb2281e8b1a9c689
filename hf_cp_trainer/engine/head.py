"""Makes the language-model head return sharded logits during a step.

Such logits are computed only when they are read.
So each call of the head records its weights, adapters and dropout masks.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hf_cp_trainer.compat.fsdp import weight_shards
from hf_cp_trainer.compat.torch import call_with_hooks, calls_replaced
from hf_cp_trainer.engine.sharded_model import ShardedModel
from hf_cp_trainer.loss.logits.graph import Shard
from hf_cp_trainer.loss.logits.head import Head, parameter_places
from hf_cp_trainer.loss.logits.tensor import ShardedLogits, gather_logits
from hf_cp_trainer.model.parts import vocabulary
from hf_cp_trainer.weights.units import inside_fsdp_root
from hf_cp_trainer.weights.usable import is_sharded_by_us, kept_gathered

# For each recorded call whose logits are still in use: how to copy its weights before an update changes them.
WeightSavers = WeakKeyDictionary[Head, Callable[[Head], None]]


@contextmanager
def record_head_calls(module: nn.Module, model: ShardedModel) -> Iterator[None]:
    """Inside the block the head returns sharded logits, if it is given the decoder's sharded hidden states."""
    step = model.step
    assert step is not None
    weight_savers = WeightSavers()

    def project(*args: Any, **kwargs: Any) -> Tensor:
        if len(args) == 1 and not kwargs and _is_sharded_hidden_state(args[0]):
            head = _record_head(model, module, step.training)
            weight_savers[head] = partial(_keep_weights, model, torch.is_grad_enabled())
            with step.randomness.own(head.has_dropout):
                return ShardedLogits.of(head.project(args[0].lazy, vocabulary(module)))
        args, kwargs = gather_logits((args, kwargs), type(module).__name__)
        return call_with_hooks(module, *args, **kwargs)

    def save_weights(*_: object) -> None:
        for head, save in list(weight_savers.items()):
            save(head)

    step.exits.enter_context(register_optimizer_step_pre_hook(save_weights))
    step.exits.callback(save_weights)
    with calls_replaced(module, project):
        yield


def _is_sharded_hidden_state(x: object) -> bool:
    """Whether `x` is a view of the decoder's output that still has the hidden width as its last axis."""
    if not isinstance(x, ShardedLogits):
        return False
    lazy = x.lazy
    return isinstance(lazy.node, Shard) and lazy.axis == lazy.ndim - 1 and not lazy.folded


def _record_head(model: ShardedModel, module: nn.Module, is_training: bool) -> Head:
    """Record the head as it is now, so that it can run later."""
    root = model.parts.model

    def enter(run: Callable[[], Any]) -> Any:
        with kept_gathered(root):
            return inside_fsdp_root(root, module, run)

    head = Head(module, enter, model.job.dtype)
    weights = parameter_places(module)
    if not torch.is_grad_enabled() and isinstance(root, FSDPModule) and not is_sharded_by_us(root):
        head.keep_weights(weights)  # or reading the logits might gather the full model again
    elif not torch.is_grad_enabled() and is_training:  # a teacher may be this model with other weights swapped in
        head.keep_weights({place: x for place, x in weights.items() if x.requires_grad})
    return head


def _keep_weights(model: ShardedModel, has_gradient: bool, head: Head) -> None:
    """Copy the weights that an update could change before the logits are read."""
    root = model.parts.model
    shards = weight_shards(root)
    weights = parameter_places(head.module)
    if has_gradient:
        trainable = {place: shards.get(place, x) for place, x in weights.items() if x.requires_grad}
        head.keep_weights(trainable, model.job.mesh.lockstep(root))
    else:  # with no gradient to hand to FSDP2, each replica can read its logits as often as it likes
        head.keep_weights({place: x for place, x in weights.items() if place in shards or x.requires_grad})
