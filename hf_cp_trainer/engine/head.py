"""The head's calls during a step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hf_cp_trainer.compat.fsdp import weight_shards
from hf_cp_trainer.compat.torch import call_with_hooks, calls_replaced
from hf_cp_trainer.engine.fsdp.units import inside_root
from hf_cp_trainer.engine.fsdp.usable import is_sharded_by_us, kept_gathered
from hf_cp_trainer.engine.step import Step
from hf_cp_trainer.loss.logits.graph import Shard
from hf_cp_trainer.loss.logits.head import Head, parameter_places
from hf_cp_trainer.loss.logits.tensor import ShardedLogits, made_whole
from hf_cp_trainer.model.parts import vocabulary

if TYPE_CHECKING:
    from hf_cp_trainer.engine.sharded_model import ShardedModel


# For each head whose logits are still in use: how to copy its weights before an update changes them.
Unread = WeakKeyDictionary[Head, Callable[[Head], None]]


@contextmanager
def head_recorded(model: "ShardedModel") -> Iterator[None]:
    """A context in which the head, given sharded hidden states, returns sharded logits."""
    module, step, unread = model.parts.head, model.step, Unread()
    assert module is not None and step is not None

    def project(*args: Any, **kwargs: Any) -> Tensor:
        hidden = args[0].lazy if len(args) == 1 and isinstance(args[0], ShardedLogits) and not kwargs else None
        if hidden and isinstance(hidden.node, Shard) and hidden.axis == hidden.ndim - 1 and not hidden.folded:
            head = _head_now(model.parts.model, module, step)
            unread[head] = partial(_keep_weights, model.parts.model, step, torch.is_grad_enabled())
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


def _head_now(root: nn.Module, module: nn.Module, step: Step) -> Head:
    def enter(run: Callable[[], Any]) -> Any:
        with kept_gathered(root):
            return inside_root(root, module, run)

    head, weights = Head(module, enter, step.job.dtype), parameter_places(module)
    if not torch.is_grad_enabled() and isinstance(root, FSDPModule) and not is_sharded_by_us(root):
        head.keep_weights(weights)  # or reading the logits might gather the whole model again
    elif not torch.is_grad_enabled() and step.training:  # a teacher may be this model with other weights swapped in
        head.keep_weights({place: x for place, x in weights.items() if x.requires_grad})
    return head


def _keep_weights(root: nn.Module, step: Step, has_gradient: bool, head: Head) -> None:
    shards, weights = weight_shards(root), parameter_places(head.module)
    if has_gradient:
        learning = {place: shards.get(place, x) for place, x in weights.items() if x.requires_grad}
        head.keep_weights(learning, step.job.mesh.lockstep(root))
    else:  # with no gradient to hand to FSDP2, each replica can read its logits as often as it likes
        head.keep_weights({place: x for place, x in weights.items() if place in shards or x.requires_grad})
