"""Choosing a folder's data files for a split, so that none is passed over unseen."""

import re
from pathlib import Path
from typing import NamedTuple

from hf_cp_trainer.data.decoding import MEDIA_FILE
from hf_cp_trainer.data.text_files import TEXT_FILES, format_of

ARROW_FILES = (".parquet", ".arrow")
DATA_FILES = (*TEXT_FILES, *ARROW_FILES)
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SHARD = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*")  # as the hub names the files of any split
_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "config.json")


class Chosen(NamedTuple):
    files: list[Path]
    left_out: list[Path]  # all the others, but for media and the README


def is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    return (folder / "state.json").exists() or (folder / "dataset_dict.json").exists()


def choose_files(folder: Path, split: str) -> Chosen:
    """Return a split's files, or none for a folder that only `datasets` can read.

    A file belongs to the split that its path names, and to `train` if that names none.
    """
    card = folder / "README.md"
    if is_saved(folder) or (card.exists() and b"configs:" in card.read_bytes()):
        return Chosen([], [])
    paths = sorted(x.relative_to(folder) for x in folder.rglob("*") if not MEDIA_FILE.search(x.name) and x.is_file())
    paths = [path for path in paths if not any(name.startswith((".", "__")) for name in path.parts)]
    splits = {path: _split(path) for path in paths if format_of(path) in DATA_FILES and path.name not in _DESCRIPTIONS}
    if any(path.stem == "metadata" and path.suffix != ".json" for path in splits):  # which lists a folder of media
        return Chosen([], [])
    named = set(splits.values())
    if split == "train" and {None, "train"} < named:
        unnamed = next(path for path in splits if splits[path] is None)
        raise ValueError(
            f"{folder / unnamed} is named for no split, and the files beside it are. It may hold rows of another: "
            "put `train` in its name, or move it out of the folder."
        )
    files = [path for path, name in splits.items() if (name or "train") == _SPLITS.get(split, split)]
    left_out = sorted({*paths} - {*files, Path(card.name)})
    return Chosen([folder / path for path in files], left_out if files else [])


def _split(path: Path) -> str | None:
    if (shard := _SHARD.fullmatch(path.as_posix())) and not _SPLITS.keys().isdisjoint(shard[1].split("_")):
        return _SPLITS.get(shard[1], shard[1])
    return next((_SPLITS[word] for word in re.findall("[a-z]+", str(path).lower()) if word in _SPLITS), None)
