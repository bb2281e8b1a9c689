"""Freezing a model's towers, or giving them a learning rate of their own."""

from collections.abc import Collection

from torch import nn
from torch.optim import Optimizer

from hf_cp_trainer.model.introspection import trainable
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.options.run import RunOptions


def check_tower_options(parts: ModelParts, options: RunOptions) -> None:
    """Refuse a learning rate for towers that the model does not have."""
    if options.tower_learning_rate and not parts.towers():
        raise ValueError("This model has no vision or audio encoder. Leave `--tower_learning_rate` out.")


def apply_tower_options(model: nn.Module, options: RunOptions) -> None:
    """Freeze the towers if that is asked for. Raise if nothing is then trained, or nothing at the towers' own rate."""
    towers = ModelParts.of(model).towers().values()
    if options.freeze_towers:
        _freeze(model, towers)
        if not trainable(model):
            raise ValueError(
                "Only the towers have adapters, so `--freeze_towers` leaves nothing to train. Leave it out."
            )
    if options.tower_learning_rate and not any(map(trainable, towers)):
        raise ValueError(
            "No weight of the towers is trained, so `--tower_learning_rate` would have no effect. Name their layers "
            "in `--lora_target_modules` or `--lora_modules_to_save`, or give `--lora_target_modules all-linear`."
        )


def _freeze(model: nn.Module, towers: Collection[nn.Module]) -> None:
    """Freeze the towers, and do so again whenever PEFT's `set_adapter` has made all of an adapter trainable."""

    def freeze() -> None:
        for tower in towers:
            tower.requires_grad_(False)

    def set_adapter(*args: object, **kwargs: object) -> None:
        type(model).set_adapter(model, *args, **kwargs)  # type: ignore[attr-defined]
        freeze()

    freeze()
    if hasattr(model, "peft_config"):
        model.set_adapter = set_adapter  # type: ignore[assignment]


def split_off_towers(optimizer: Optimizer, parts: ModelParts, learning_rate: float) -> None:
    """Move the towers' parameters of a new optimizer into groups that have this learning rate."""
    in_towers = {parameter for tower in parts.towers().values() for parameter in tower.parameters()}
    for group in list(optimizer.param_groups):
        moved = [parameter for parameter in group["params"] if parameter in in_towers]
        group["params"] = [parameter for parameter in group["params"] if parameter not in in_towers]
        if moved:
            optimizer.add_param_group(group | {"params": moved, "lr": learning_rate})
