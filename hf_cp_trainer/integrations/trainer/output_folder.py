"""An output folder that an earlier run has used. That run's files are moved aside, never mixed in or deleted."""

import re
from collections.abc import Iterable
from itertools import count
from pathlib import Path

EARLIER_RUNS = "earlier-runs"
REPLACED = "replaced-"  # before the name of a checkpoint while another is written in its place
CHECKPOINT = re.compile(rf"({REPLACED})?checkpoint-(\d+)")

_FULL_WEIGHTS = re.compile(r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
_FULL_CONFIGS = ("config.json", "generation_config.json")
_ADAPTER = re.compile(r"adapter_model\.(safetensors|bin)|adapter_config\.json")


def checkpoints_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*checkpoint-*") if CHECKPOINT.fullmatch(path.name)]


def full_model_in(folder: Path) -> list[Path]:
    """Return the files of the whole model that lies in `folder`, if one does."""
    weights = [path for path in folder.glob("*") if _FULL_WEIGHTS.fullmatch(path.name)]
    configs = [folder / name for name in _FULL_CONFIGS if (folder / name).exists()]
    return weights + configs if weights else []


def adapter_in(folder: Path) -> list[Path]:
    """Return the files of the PEFT adapter that lies in `folder`, if one does."""
    return [path for path in folder.glob("adapter_*") if _ADAPTER.fullmatch(path.name)]


def set_aside(folder: Path, paths: Iterable[Path]) -> Path | None:
    """Move `paths` out of `folder` into a new `earlier-runs/N` there. Return that, or `None` if there are no paths."""
    if not (paths := sorted(set(paths))):
        return None
    numbered = (folder / EARLIER_RUNS / str(number) for number in count(1))
    home = next(path for path in numbered if not path.exists())
    home.mkdir(parents=True)
    for path in paths:
        plain = home / path.name.removeprefix(REPLACED)
        path.rename(home / path.name if plain.exists() else plain)
    return home
