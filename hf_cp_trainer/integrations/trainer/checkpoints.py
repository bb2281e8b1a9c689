"""`Trainer`'s checkpoints: whole or passed over, and resumed at any `cp_size` from either kind of state dict."""

import json
import shutil
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import StateDictType
from transformers import Trainer

from hf_cp_trainer.compat.accelerate import adapters_saved_with
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.trainer import rotation_put_off
from hf_cp_trainer.distributed.agreement import barrier, together
from hf_cp_trainer.distributed.attendance import expect_all_for_weights
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.mesh import is_sharded
from hf_cp_trainer.errors import announce
from hf_cp_trainer.integrations.accelerate.replicas import ReplicaAccelerator
from hf_cp_trainer.integrations.trainer.output_folder import (
    REPLACED,
    adapter_in,
    checkpoints_in,
    full_model_in,
    set_aside,
)
from hf_cp_trainer.weights.checkpoint_files import (
    FSDP_WEIGHTS,
    MODEL_WEIGHTS,
    OPTIMIZER_STATE,
    load_optimizer,
    load_weights,
    newest,
    other_trained_weights,
)
from hf_cp_trainer.weights.optimizers import FACTORED

STATE, UNFINISHED = "trainer_state.json", "checkpoint-is-incomplete.txt"  # both are `Trainer`'s
OWN_FILES = (
    *FSDP_WEIGHTS, *MODEL_WEIGHTS, *OPTIMIZER_STATE, "adapter_model.*", "*model.*.index.json", "rng_state*.pth",
    "scheduler.pt", "scaler.pt", STATE, UNFINISHED,
)  # fmt: skip


def is_whole(folder: Path) -> bool:
    """`Trainer` writes its state last."""
    try:
        json.loads((folder / STATE).read_bytes())
    except (OSError, ValueError):
        return False
    return not (folder / UNFINISHED).exists()


def step_of(checkpoint: Path) -> int:
    return json.loads((checkpoint / STATE).read_bytes())["global_step"]


def last_whole_checkpoint(output_dir: Path) -> Path | None:
    whole = filter(is_whole, checkpoints_in(output_dir))
    return max(whole, key=lambda path: (step_of(path), not path.name.startswith(REPLACED)), default=None)


def make_room(folder: Path) -> None:
    """Leave none of an earlier checkpoint's files in `folder`. If it is whole, keep it aside for `drop_replaced`."""
    if is_whole(folder):
        drop_replaced(folder)
        aside = folder.rename(folder.with_name(REPLACED + folder.name))
        own = shutil.ignore_patterns(*OWN_FILES)  # a script's own files and folders stay
        shutil.copytree(aside, folder, ignore=lambda at, names: own(at, names) if Path(at) == aside else ())
    for path in [path for pattern in OWN_FILES for path in folder.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    folder.mkdir(parents=True, exist_ok=True)


def drop_replaced(folder: Path) -> None:
    aside = folder.with_name(REPLACED + folder.name)
    (aside / STATE).unlink(missing_ok=True)
    shutil.rmtree(aside, ignore_errors=True)


def on_each_disk(world: Group, saves: bool, action: Callable[[], None]) -> None:
    """Run an action on each rank that `saves`. The first goes before the others, since the nodes may share a disk."""
    for is_turn in (world.rank == 0, world.rank > 0):
        with together(world):
            if is_turn and saves:
                action()


def _set_other_checkpoints_aside(first: Path) -> None:
    """`first` is a new run's first checkpoint. The others would be resumed in its place, or rotated away."""
    others = [path for path in checkpoints_in(first.parent) if path != first]
    if home := set_aside(first.parent, others):
        announce(f"An earlier run's checkpoints in {first.parent} are now in {home}.")


class PortableCheckpoints(Trainer):
    """Writes what `Trainer` writes, and reads checkpoints written with or without FSDP2."""

    accelerator: ReplicaAccelerator

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._cp_checkpoint_folders: set[Path] = set()  # whose checkpoints are the current run's
        self._cp_model_folders: set[Path] = set()  # whose saved model this trainer may write over
        super().__init__(*args, **kwargs)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        world = self.accelerator.mesh.world
        if resume_from_checkpoint is True:
            last = world.broadcast_object(last_whole_checkpoint(Path(self.args.output_dir)))
            if last is None:
                raise ValueError(
                    f"No valid checkpoint found in output directory ({self.args.output_dir}). Train without "
                    "`resume_from_checkpoint`."
                )
            resume_from_checkpoint = str(last)
        self._cp_checkpoint_folders.clear()
        if resume_from_checkpoint:
            resumed = Path(resume_from_checkpoint).resolve()
            self._cp_checkpoint_folders.update({resumed, resumed.parent})
            with together(world):
                if not is_whole(Path(resume_from_checkpoint)):
                    raise ValueError(
                        f"{resume_from_checkpoint} is not a whole checkpoint: it has no finished `{STATE}`. Give an "
                        "earlier one, or `resume_from_checkpoint=True` for the last that is whole."
                    )
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if _internal_call:
            super().save_model(output_dir, _internal_call)
            return
        if not is_sharded(self.model):
            self._cp_set_earlier_model_aside(Path(output_dir or self.args.output_dir))
            super().save_model(output_dir, _internal_call)
            return
        world = self.accelerator.mesh.world
        expect_all_for_weights(world, "`save_model()`")
        self._cp_on_each_disk(lambda: self._cp_set_earlier_model_aside(Path(output_dir or self.args.output_dir)))
        plugin = self.accelerator.state.fsdp_plugin if self.is_fsdp_enabled else None
        # With sharded state dicts, `Trainer` would write nothing.
        with patched(plugin, "state_dict_type", StateDictType.FULL_STATE_DICT) if plugin else nullcontext():
            super().save_model(output_dir, _internal_call)
        barrier(world)  # so that every rank can read the files

    def _cp_set_earlier_model_aside(self, folder: Path) -> None:
        """`from_pretrained` would load an earlier run's weights in place of ours, or its adapter on top of them."""
        folder = folder.resolve()
        if folder in self._cp_model_folders or not self.args.should_save:
            return
        self._cp_model_folders.add(folder)
        adapters = getattr(self.model, "peft_config", {}).values()
        holds_base = any(Path(x.base_model_name_or_path or "/").resolve() == folder for x in adapters)
        if home := set_aside(folder, adapter_in(folder) + ([] if holds_base else full_model_in(folder))):
            announce(f"The model that lay in {folder} is now in {home}.")

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        args, run_folder = self.args, Path(self._get_output_dir(trial))
        folder = run_folder / f"checkpoint-{self.state.global_step}"
        self._cp_on_each_disk(lambda: make_room(folder))
        # Older checkpoints are rotated away only once those of an earlier run are out of reach.
        with adapters_saved_with(other_trained_weights), rotation_put_off() as rotate:
            super()._save_checkpoint(model, trial)
        if run_folder.resolve() not in self._cp_checkpoint_folders:
            self._cp_checkpoint_folders.add(run_folder.resolve())
            self._cp_on_each_disk(lambda: _set_other_checkpoints_aside(folder))
        if args.should_save:
            drop_replaced(folder)
            rotate()
        self.state.best_model_checkpoint = self.accelerator.mesh.world.broadcast_object(
            self.state.best_model_checkpoint
        )

    def _cp_on_each_disk(self, action: Callable[[], None]) -> None:
        on_each_disk(self.accelerator.mesh.world, self.args.should_save, action)

    def _save_rng_state(self, output_dir: str) -> None:
        """The last file that each rank writes. Wait for all, before the first rank writes the state."""
        with together(self.accelerator.mesh.world):
            super()._save_rng_state(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if self.is_distributed_loading_by_transformers:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            load_weights(Path(resume_from_checkpoint), self.model)

    def _load_best_model(self) -> None:
        if self.is_distributed_loading_by_transformers:
            super()._load_best_model()
            return
        load_weights(Path(self.state.best_model_checkpoint), self.model)
        barrier(self.accelerator.mesh.world)  # before the first rank deletes checkpoints

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        source = newest(Path(checkpoint), OPTIMIZER_STATE) if checkpoint else None
        if source is None or self._cp_stock_loads_optimizer(source):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        load_optimizer(source.parent, self.model, self.optimizer)
        self.lr_scheduler.load_state_dict(torch.load(source.parent / "scheduler.pt", weights_only=True))

    def _cp_stock_loads_optimizer(self, source: Path) -> bool:
        """`Trainer` reads only what it would write, and under FSDP2 fails on a parameter that has no state yet."""
        if not self.is_fsdp_enabled:
            return source.name == "optimizer.pt"
        if isinstance(self.optimizer.optimizer, (torch.optim.Adam, torch.optim.SGD, *FACTORED)):
            return False
        is_full = self.accelerator.state.fsdp_plugin.state_dict_type == StateDictType.FULL_STATE_DICT
        return source.name == ("optimizer.bin" if is_full else "optimizer_0")
