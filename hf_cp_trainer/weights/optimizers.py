"""Optimizers on sharded weights. Those that treat each element alone need nothing."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers.optimization import Adafactor

from hf_cp_trainer.compat.fsdp import whole_tensor
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import plain_name
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.weights.usable import sharded_like

FACTORED = (Adafactor, torch.optim.Adafactor)


def adapt_optimizer(optimizer: Optimizer) -> None:
    """Make it give one process's update under FSDP2, or refuse it."""
    if type(optimizer).__module__.startswith("bitsandbytes."):
        raise UnsupportedError(
            f"bitsandbytes' {type(optimizer).__name__} (8-bit or paged) cannot update FSDP2's sharded weights. Use "
            "`adamw_torch`: its state is divided among the ranks."
        )
    if isinstance(optimizer, FACTORED):
        optimizer.__class__ = _on_whole_weights(type(optimizer))


def _on_whole_weights(kind: Any) -> Any:
    """Factored statistics are means over a weight's rows and columns. They are small, so every rank keeps them all."""
    if hasattr(kind, "steps_whole_weights"):
        return kind

    class OnWholeWeights(kind):
        steps_whole_weights = True

        @torch.no_grad()
        def step(self, closure: Callable[[], Any] | None = None) -> Any:
            loss = closure and torch.enable_grad()(closure)()
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        _step_one(self, super().step, group, parameter)
            return loss

    OnWholeWeights.__name__ = kind.__name__
    return OnWholeWeights


def _step_one(optimizer: Optimizer, step: Callable[[], Any], group: dict[str, Any], parameter: Tensor) -> None:
    weight = whole_tensor(parameter.detach()).clone()
    weight.grad = whole_tensor(parameter.grad)
    state = optimizer.state[parameter]
    state.update({name: whole_tensor(value) for name, value in state.items()})
    with (
        patched(optimizer, "param_groups", [group | {"params": [weight]}]),
        patched(optimizer, "state", {weight: state}),
    ):
        step()
    parameter.copy_(sharded_like(parameter, weight))


@contextmanager
def optimizers_following(optimizers: Iterable[Any], model: nn.Module) -> Iterator[None]:
    """Sharding and unsharding replace the parameters. Give the new ones to optimizers that were built before."""
    names = {parameter: plain_name(name) for name, parameter in model.named_parameters()}
    plain = [getattr(optimizer, "optimizer", optimizer) for optimizer in optimizers]
    before = [[list(group["params"]) for group in optimizer.param_groups] for optimizer in plain]
    yield
    by_name = {plain_name(name): parameter for name, parameter in model.named_parameters()}
    new = {old: by_name[name] for old, name in names.items() if name in by_name}
    tied_since = names.keys() - new.keys()
    for optimizer, groups in zip(plain, before, strict=True):
        for group, parameters in zip(optimizer.param_groups, groups, strict=True):
            group["params"] = [new.get(parameter, parameter) for parameter in parameters if parameter not in tied_since]
        for old in [parameter for parameter in optimizer.state if new.get(parameter, parameter) is not parameter]:
            optimizer.state[new[old]] = {key: sharded_like(new[old], x) for key, x in optimizer.state.pop(old).items()}
