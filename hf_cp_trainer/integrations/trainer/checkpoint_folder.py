"""Checkpoint folders on disk: finding the complete ones, and writing over one without risking it."""

import json
import re
import shlex
import shutil
from pathlib import Path
from typing import Any

from hf_cp_trainer.weights.checkpoint_files import (
    ADAPTER_WEIGHTS,
    FSDP_WEIGHTS,
    MODEL_WEIGHTS,
    OPTIMIZER_STATE,
    SHARDED_WEIGHTS,
    newest_file,
)

TRAINER_STATE = "trainer_state.json"
BACKUP_PREFIX = "replaced-"  # of a checkpoint's name, while another is written in its place

_INCOMPLETE_MARKER = "checkpoint-is-incomplete.txt"  # `Trainer` writes it during a save on SIGTERM
_CHECKPOINT_NAME = re.compile(rf"(?:{BACKUP_PREFIX})?checkpoint-(\d+)")
_TRAINER_FILES = (
    *FSDP_WEIGHTS,
    *MODEL_WEIGHTS,
    *OPTIMIZER_STATE,
    "adapter_model.*",
    "*model.*.index.json",
    "rng_state*.pth",
    "scheduler.pt",
    "scaler.pt",
    TRAINER_STATE,
    _INCOMPLETE_MARKER,
)


def read_state(checkpoint: Path) -> dict[str, Any]:
    """Return the fields of a checkpoint's `TrainerState`."""
    return json.loads((checkpoint / TRAINER_STATE).read_bytes())


def is_complete(checkpoint: Path) -> bool:
    """Whether a checkpoint's save has finished. `Trainer` writes its state last."""
    try:
        read_state(checkpoint)
    except (OSError, ValueError):
        return False
    return not (checkpoint / _INCOMPLETE_MARKER).exists()


def has_only_sharded_weights(checkpoint: Path) -> bool:
    """Whether a checkpoint's weights are a sharded state dict, with no copy that `from_pretrained` could load."""
    is_sharded = (checkpoint / SHARDED_WEIGHTS).is_dir()
    return is_sharded and newest_file(checkpoint, (*MODEL_WEIGHTS, *ADAPTER_WEIGHTS)) is None


def merge_command(checkpoint: Path) -> str | None:
    """Return the command that makes a sharded checkpoint a model. `None` if it has no config, as an adapter's."""
    if not (checkpoint / "config.json").exists():
        return None
    return shlex.join(["accelerate", "merge-weights", str(checkpoint / SHARDED_WEIGHTS), str(checkpoint)])


def step_of(checkpoint: Path) -> int:
    """Return the optimizer step at which a complete checkpoint was saved."""
    return read_state(checkpoint)["global_step"]


def step_in_name(path: Path) -> int | None:
    """Return the N of a folder `checkpoint-N`, or `None` for any other name."""
    match = _CHECKPOINT_NAME.fullmatch(path.name)
    return int(match[1]) if match else None


def checkpoints_in(folder: Path) -> dict[Path, int]:
    """Return the checkpoints in a folder, complete or not, each with its step."""
    steps = {path: step_in_name(path) for path in folder.glob("*checkpoint-*")}
    return {path: step for path, step in steps.items() if step is not None}


def last_complete_checkpoint(folder: Path) -> Path | None:
    """Return the complete checkpoint of the highest step. A backup counts only if its replacement is incomplete."""

    def recency(checkpoint: Path) -> tuple[int, bool]:
        return step_of(checkpoint), not checkpoint.name.startswith(BACKUP_PREFIX)

    return max(filter(is_complete, checkpoints_in(folder)), key=recency, default=None)


def clear_for_saving(checkpoint: Path) -> None:
    """Remove `Trainer`'s files from a folder that is about to be saved to. A script's own files stay.

    A complete checkpoint is kept as a backup until `remove_backup`, in case the job is killed during the save.
    """
    backup = _backup_path(checkpoint)

    def trainer_files(parent: str, names: list[str]) -> set[str]:
        if Path(parent) != backup:
            return set()
        return shutil.ignore_patterns(*_TRAINER_FILES)(parent, names)

    if is_complete(checkpoint):
        remove_backup(checkpoint)
        checkpoint.rename(backup)
        shutil.copytree(backup, checkpoint, ignore=trainer_files)
    for pattern in _TRAINER_FILES:
        for path in list(checkpoint.glob(pattern)):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
    checkpoint.mkdir(parents=True, exist_ok=True)


def remove_backup(checkpoint: Path) -> None:
    """Delete the backup that `clear_for_saving` made. Its state goes first, so that a remainder is never resumed."""
    backup = _backup_path(checkpoint)
    (backup / TRAINER_STATE).unlink(missing_ok=True)
    shutil.rmtree(backup, ignore_errors=True)


def _backup_path(checkpoint: Path) -> Path:
    return checkpoint.with_name(BACKUP_PREFIX + checkpoint.name)
