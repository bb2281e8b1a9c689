"""What a checkpoint says about its run: the settings that the result depends on, and the position in the data.

The record is stored in `trainer_state.json`, under `stateful_callbacks`, so it is written with the rest of the state
or not at all.
"""

import base64
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor
from transformers import TrainerState

from hf_cp_trainer.integrations.trainer.checkpoint_folder import read_state, step_of

RECORD_KEY = "hf_cp_trainer"
VERSION = 1

Settings = Mapping[str, object]  # JSON values, under the names that users know


@dataclass(frozen=True)
class DataPosition:
    """Where a run is in its data.

    Args:
        epoch: The current epoch, from 0.
        steps: The optimizer steps that are done in that epoch.
        rng_state: torch's global generator as the epoch began, in base64. Some samplers shuffle with it.
    """

    epoch: int
    steps: int
    rng_state: str

    @classmethod
    def at_start_of(cls, epoch: int) -> Self:
        """Return the position of an epoch that begins now."""
        rng_state = base64.b64encode(torch.get_rng_state().numpy().tobytes()).decode()
        return cls(epoch, 0, rng_state)

    def decoded_rng_state(self) -> Tensor:
        """Return the generator's state for `torch.set_rng_state`."""
        return torch.frombuffer(bytearray(base64.b64decode(self.rng_state)), dtype=torch.uint8)


@dataclass(frozen=True)
class RunRecord:
    """The record of one checkpoint, or of a final model.

    Args:
        global_step: The checkpoint's step. A plain `Trainer` that resumes it copies the record into later checkpoints.
        weights_step: The step of the saved weights. It is an earlier one if the best model was loaded at the end.
        data: The settings that decide which examples each step gets.
        training: The other settings that a resumed run must share.
        position: Where the next step begins.
        world_size: The number of ranks that saved their generators.
        pack_group: How many packs of about equal cost are trained together.
    """

    global_step: int
    weights_step: int
    data: Settings
    training: Settings
    position: DataPosition
    world_size: int
    pack_group: int

    @classmethod
    def read(cls, checkpoint: Path) -> Self | None:
        """Return a complete checkpoint's record, or `None` if it has none of its own."""
        state = read_state(checkpoint)
        stored = (state.get("stateful_callbacks") or {}).get(RECORD_KEY)
        if stored is None:
            return None
        version = stored.pop("version")
        if version > VERSION:
            raise ValueError(
                f"{checkpoint} has a record of format {version}, and this release reads up to {VERSION}. Upgrade "
                "hf-cp-trainer."
            )
        if stored["global_step"] != state["global_step"]:
            return None
        position = DataPosition(**stored.pop("position"))
        return cls(position=position, **stored)

    def store_in(self, state: TrainerState) -> None:
        """Add the record to a state that is about to be saved."""
        state.stateful_callbacks[RECORD_KEY] = {"version": VERSION, **asdict(self)}


def weights_step_of(checkpoint: Path) -> int:
    """Return the step whose weights a complete checkpoint or a final model holds."""
    record = RunRecord.read(checkpoint)
    return record.weights_step if record else step_of(checkpoint)


def describe_changes(before: Settings, now: Settings) -> list[str]:
    """Describe each setting that has changed. One that only one side has is ignored."""
    now = json.loads(json.dumps(now))
    changed = [name for name in now if name in before and before[name] != now[name]]
    return [f"`{name}` was {_format(before[name])}, and is now {_format(now[name])}" for name in changed]


def _format(value: object) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)
