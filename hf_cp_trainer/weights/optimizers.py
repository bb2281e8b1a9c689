"""Optimizers on sharded weights. Those that update each element on its own, such as AdamW, need no change."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers.optimization import Adafactor

from hf_cp_trainer.compat.fsdp import gather_dtensor
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import plain_name
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.weights.usable import sharded_like

FACTORED = (Adafactor, torch.optim.Adafactor)  # their statistics are means along each axis of a weight


def adapt_optimizer(optimizer: Optimizer) -> None:
    """Make an optimizer give one process's update under FSDP2, or refuse it."""
    if type(optimizer).__module__.startswith("bitsandbytes."):
        raise UnsupportedError(
            f"bitsandbytes' {type(optimizer).__name__} (8-bit or paged) cannot update FSDP2's sharded weights. Use "
            "`adamw_torch`: its state is divided among the ranks."
        )
    if isinstance(optimizer, FACTORED) and not hasattr(optimizer, "steps_gathered_weights"):
        optimizer.__class__ = _gathering_subclass(type(optimizer))


def _gathering_subclass(optimizer_class: Any) -> type[Optimizer]:
    """Return a subclass that updates one gathered weight at a time. Factored statistics are small, and stay full."""

    class Gathering(optimizer_class):
        steps_gathered_weights = True

        @torch.no_grad()
        def step(self, closure: Callable[[], float] | None = None) -> float | None:
            with torch.enable_grad():
                loss = closure() if closure else None
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        _step_gathered(self, super().step, group, parameter)
            return loss

    Gathering.__name__ = optimizer_class.__name__
    return Gathering


def _step_gathered(optimizer: Optimizer, stock_step: Callable[[], object], group: dict, parameter: Tensor) -> None:
    """Update one parameter, by showing the optimizer only a gathered copy of it."""
    assert parameter.grad is not None
    weight = gather_dtensor(parameter.detach()).clone()
    weight.grad = gather_dtensor(parameter.grad)
    state = optimizer.state[parameter]
    state.update({name: gather_dtensor(value) for name, value in state.items()})
    with (
        patched(optimizer, "param_groups", [group | {"params": [weight]}]),
        patched(optimizer, "state", {weight: state}),
    ):
        stock_step()
    parameter.copy_(sharded_like(parameter, weight))


@contextmanager
def optimizers_updated(optimizers: Iterable[Optimizer | None], model: nn.Module) -> Iterator[None]:
    """Wrap code that replaces the model's parameters, as sharding does. Existing optimizers then get the new ones.

    Parameters are matched by name. One whose name is gone, because it was tied to another, leaves the optimizer.
    """
    old_names: dict[Tensor, str] = {parameter: plain_name(name) for name, parameter in model.named_parameters()}
    unwrapped = [getattr(optimizer, "optimizer", optimizer) for optimizer in optimizers if optimizer is not None]
    old_groups = [[list(group["params"]) for group in optimizer.param_groups] for optimizer in unwrapped]
    yield
    by_name = {plain_name(name): parameter for name, parameter in model.named_parameters()}
    replacements = {old: by_name[name] for old, name in old_names.items() if name in by_name}
    removed = old_names.keys() - replacements.keys()
    for optimizer, groups in zip(unwrapped, old_groups, strict=True):
        for group, parameters in zip(optimizer.param_groups, groups, strict=True):
            group["params"] = [replacements.get(old, old) for old in parameters if old not in removed]
        for old in list(optimizer.state):
            new = replacements.get(old, old)
            if new is not old:
                optimizer.state[new] = {key: sharded_like(new, x) for key, x in optimizer.state.pop(old).items()}
