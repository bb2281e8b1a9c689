"""`Trainer`'s checkpoints: whole or passed over, and resumed at any `cp_size` from either kind of state dict."""

import json
import re
import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import StateDictType
from transformers import Trainer

from hf_cp_trainer.compat.accelerate import sharded_adapters_saved_with
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.distributed.agreement import agree, together
from hf_cp_trainer.distributed.attendance import expect_all_for_weights
from hf_cp_trainer.distributed.mesh import is_sharded
from hf_cp_trainer.integrations.checkpoint_files import (
    FSDP_WEIGHTS,
    MODEL_WEIGHTS,
    OPTIMIZER_STATE,
    load_optimizer,
    load_weights,
    newest,
    other_trained_weights,
)
from hf_cp_trainer.integrations.optimizers import FACTORED
from hf_cp_trainer.integrations.replicas import ReplicaAccelerator

STATE, UNFINISHED = "trainer_state.json", "checkpoint-is-incomplete.txt"  # both are `Trainer`'s
REPLACED = "replaced-"  # before the name of a checkpoint while another is written in its place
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


def last_whole_checkpoint(output_dir: Path) -> Path | None:
    found = {}
    for folder in output_dir.glob("*checkpoint-*"):
        if (match := re.fullmatch(rf"({REPLACED})?checkpoint-(\d+)", folder.name)) and is_whole(folder):
            found[int(match[2]), not match[1]] = folder
    return found[max(found)] if found else None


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


class PortableCheckpoints(Trainer):
    """Writes what `Trainer` writes, and reads checkpoints written with or without FSDP2."""

    accelerator: ReplicaAccelerator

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
        if resume_from_checkpoint:
            with together(world):
                if not is_whole(Path(resume_from_checkpoint)):
                    raise ValueError(
                        f"{resume_from_checkpoint} is not a whole checkpoint: it has no finished `{STATE}`. Give an "
                        "earlier one, or `resume_from_checkpoint=True` for the last that is whole."
                    )
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if _internal_call or not is_sharded(self.model):
            super().save_model(output_dir, _internal_call)
            return
        world = self.accelerator.mesh.world
        expect_all_for_weights(world, "`save_model()`")
        plugin = self.accelerator.state.fsdp_plugin if self.is_fsdp_enabled else None
        # With sharded state dicts, `Trainer` would write nothing.
        with patched(plugin, "state_dict_type", StateDictType.FULL_STATE_DICT) if plugin else nullcontext():
            super().save_model(output_dir, _internal_call)
        agree(world)  # so that every rank can read the files

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        world = self.accelerator.mesh.world
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        for is_turn in (world.rank == 0, world.rank > 0):  # the nodes may share a disk
            with together(world):
                if is_turn and self.args.should_save:
                    make_room(folder)
        with sharded_adapters_saved_with(other_trained_weights):
            super()._save_checkpoint(model, trial)
        if self.args.should_save:
            drop_replaced(folder)
        self.state.best_model_checkpoint = world.broadcast_object(self.state.best_model_checkpoint)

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
        agree(self.accelerator.mesh.world)  # before the first rank deletes checkpoints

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
