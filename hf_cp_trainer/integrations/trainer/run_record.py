"""What a checkpoint says about its run: the settings that the result depends on, and the place in the data.

The record lies in `trainer_state.json`, under `stateful_callbacks`, so it is written whole or not at all.
"""

import base64
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import TrainerState

KEY = "hf_cp_trainer"
VERSION = 1

Settings = Mapping[str, Any]  # by the names that users know; the values are JSON's


@dataclass(frozen=True)
class Place:
    """Where a run stands in its data."""

    epoch: int
    steps: int  # the optimizer steps that are done in that epoch
    order_state: str  # torch's global generator as the epoch began, in base64; some samplers shuffle with it

    @classmethod
    def at_start_of(cls, epoch: int) -> Self:
        return cls(epoch, 0, base64.b64encode(torch.get_rng_state().numpy().tobytes()).decode())

    @property
    def generator_state(self) -> Tensor:
        return torch.frombuffer(bytearray(base64.b64decode(self.order_state)), dtype=torch.uint8)


@dataclass(frozen=True)
class RunRecord:
    """One checkpoint's record.

    Args:
        global_step: The checkpoint's. A plain `Trainer` that resumes it copies the record into later checkpoints.
        data: The settings that decide which examples each step gets.
        training: The other settings that a resumed run must share.
        place: Where the next step begins.
        world_size: The number of ranks that saved their generators.
        pack_group: How many packs of about equal cost are dealt together.
    """

    global_step: int
    data: Settings
    training: Settings
    place: Place
    world_size: int
    pack_group: int

    @classmethod
    def read(cls, checkpoint: Path) -> Self | None:
        """Return `None` for a checkpoint that has no record of its own."""
        state = json.loads((checkpoint / "trainer_state.json").read_bytes())
        stored = (state.get("stateful_callbacks") or {}).get(KEY)
        if stored is None:
            return None
        if (version := stored.pop("version")) > VERSION:
            raise ValueError(
                f"{checkpoint} has a record of format {version}, and this release reads up to {VERSION}. Upgrade "
                "hf-cp-trainer."
            )
        if stored["global_step"] != state["global_step"]:
            return None
        return cls(**stored | {"place": Place(**stored["place"])})

    def put_into(self, state: TrainerState) -> None:
        state.stateful_callbacks[KEY] = {"version": VERSION, **asdict(self)}


def differences(before: Settings, now: Settings) -> list[str]:
    """Describe each setting that has changed. One that only one side knows is passed over."""
    now = json.loads(json.dumps(now))
    changed = [name for name in now if name in before and before[name] != now[name]]
    return [f"`{name}` was {_shown(before[name])}, and is now {_shown(now[name])}" for name in changed]


def _shown(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)
