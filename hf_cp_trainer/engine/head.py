"""The head's calls during a step."""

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
from hf_cp_trainer.loss.logits.tensor import ShardedLogits, made_whole
from hf_cp_trainer.model.parts import vocabulary
from hf_cp_trainer.weights.units import inside_root
from hf_cp_trainer.weights.usable import is_sharded_by_us, kept_gathered

# For each head whose logits are still in use: how to copy its weights before an update changes them.
Unread = WeakKeyDictionary[Head, Callable[[Head], None]]


@contextmanager
def record_head_calls(module: nn.Module, model: ShardedModel) -> Iterator[None]:
    """A context in which the head, given sharded hidden states, returns sharded logits."""
    step = model.step
    assert step is not None
    unread = Unread()

    def project(*args: Any, **kwargs: Any) -> Tensor:
        hidden = args[0].lazy if len(args) == 1 and isinstance(args[0], ShardedLogits) and not kwargs else None
        if hidden and isinstance(hidden.node, Shard) and hidden.axis == hidden.ndim - 1 and not hidden.folded:
            head = _head_now(model, module, step.training)
            unread[head] = partial(_keep_weights, model, torch.is_grad_enabled())
            with step.randomness.own(head.has_dropout):
                return ShardedLogits.of(head.project(hidden, vocabulary(module)))
        args, kwargs = made_whole((args, kwargs), type(module).__name__)
        return call_with_hooks(module, *args, **kwargs)

    def before_an_update(*_: Any) -> None:
        for head, keep in list(unread.items()):
            keep(head)

    step.exits.enter_context(register_optimizer_step_pre_hook(before_an_update))
    step.exits.callback(before_an_update)
    with calls_replaced(module, project):
        yield


def _head_now(model: ShardedModel, module: nn.Module, is_training: bool) -> Head:
    root = model.parts.model

    def enter(run: Callable[[], Any]) -> Any:
        with kept_gathered(root):
            return inside_root(root, module, run)

    head, weights = Head(module, enter, model.job.dtype), parameter_places(module)
    if not torch.is_grad_enabled() and isinstance(root, FSDPModule) and not is_sharded_by_us(root):
        head.keep_weights(weights)  # or reading the logits might gather the whole model again
    elif not torch.is_grad_enabled() and is_training:  # a teacher may be this model with other weights swapped in
        head.keep_weights({place: x for place, x in weights.items() if x.requires_grad})
    return head


def _keep_weights(model: ShardedModel, has_gradient: bool, head: Head) -> None:
    root = model.parts.model
    shards, weights = weight_shards(root), parameter_places(head.module)
    if has_gradient:
        learning = {place: shards.get(place, x) for place, x in weights.items() if x.requires_grad}
        head.keep_weights(learning, model.job.mesh.lockstep(root))
    else:  # with no gradient to hand to FSDP2, each replica can read its logits as often as it likes
        head.keep_weights({place: x for place, x in weights.items() if place in shards or x.requires_grad})
