"""The head's calls during a step."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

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


def head_recorded(model: "ShardedModel") -> AbstractContextManager:
    """A context in which the head, given sharded hidden states, returns sharded logits."""
    module, step = model.parts.head, model.step
    assert module is not None and step is not None

    def project(*args: Any, **kwargs: Any) -> Tensor:
        hidden = args[0].lazy if len(args) == 1 and isinstance(args[0], ShardedLogits) and not kwargs else None
        if hidden and isinstance(hidden.node, Shard) and hidden.axis == hidden.ndim - 1 and not hidden.folded:
            head = _head_now(model, module, step)
            with step.randomness.own(head.has_dropout):
                return ShardedLogits.of(head.project(hidden, vocabulary(module)))
        args, kwargs = made_whole((args, kwargs), type(module).__name__)
        return call_with_hooks(module, *args, **kwargs)

    return calls_replaced(module, project)


def _head_now(model: "ShardedModel", module: nn.Module, step: Step) -> Head:
    root = model.parts.model

    def enter(run: Callable[[], Any]) -> Any:
        with kept_gathered(root):
            return inside_root(root, module, run)

    head = Head(module, enter, step.job.dtype)
    weights = parameter_places(module)
    learning = {place: x for place, x in weights.items() if x.requires_grad}
    if not torch.is_grad_enabled() and isinstance(root, FSDPModule) and not is_sharded_by_us(root):
        head.keep_weights(weights)  # or reading the logits might gather the whole model again
    elif not torch.is_grad_enabled() and step.training:
        head.keep_weights(learning)  # a teacher may be this model with other weights swapped in
    reference = weakref.ref(head)

    def before_the_update() -> None:
        if unread := reference():
            shards = weight_shards(root)
            unread.keep_weights({at: shards.get(at, x) for at, x in learning.items()}, step.job.mesh.lockstep(root))

    step.exits.callback(before_the_update)
    return head
