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
_CARD = "README.md"
_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "config.json")


class Chosen(NamedTuple):
    """A folder's files, but for its media and its README.

    Attributes:
        files: Those of a split. There are none if `datasets` must choose them.
        left_out: All the others, relative to the folder.
    """

    files: list[Path]
    left_out: list[Path]


def is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    has_one_split = (folder / "state.json").exists() and (folder / "dataset_info.json").exists()
    return has_one_split or (folder / "dataset_dict.json").exists()


def choose_files(folder: Path, split: str) -> Chosen:
    """Return a split's files. A file belongs to the split that its path names, and to `train` if that names none."""
    if is_saved(folder):
        return Chosen([], [])
    paths = _listed(folder)
    card = folder / _CARD
    has_configs = card.exists() and b"configs:" in card.read_bytes()
    if has_configs or any(_lists_media(folder / path) for path in paths):
        return Chosen([], paths)
    splits = {path: _split(path) for path in paths if _holds_rows(path)}
    if split == "train" and {None, "train"} < set(splits.values()):
        unnamed = next(path for path in splits if splits[path] is None)
        raise ValueError(
            f"{folder / unnamed} is named for no split, and the files beside it are. It may hold rows of another: "
            "put `train` in its name, or move it out of the folder."
        )
    files = [path for path, name in splits.items() if (name or "train") == _SPLITS.get(split, split)]
    return Chosen([folder / path for path in files], sorted(set(paths) - set(files)))


def _listed(folder: Path) -> list[Path]:
    """Return the files that are no media, no card and not hidden. A link to a folder is listed, and not entered."""
    entries = (entry for entry in folder.rglob("*") if not MEDIA_FILE.search(entry.name))
    paths = (entry.relative_to(folder) for entry in entries if entry.is_symlink() or entry.is_file())
    visible = (path for path in paths if not any(name.startswith((".", "__")) for name in path.parts))
    return sorted(path for path in visible if path != Path(_CARD))


def _holds_rows(path: Path) -> bool:
    return format_of(path) in DATA_FILES and path.name not in _DESCRIPTIONS


def _lists_media(file: Path) -> bool:
    """Whether it is the `metadata` file of a folder of media, by which `datasets` reads that."""
    if file.stem != "metadata" or file.suffix not in (".csv", ".jsonl", ".parquet"):
        return False
    with file.open("rb") as content:
        return file.suffix == ".parquet" or b"file_name" in content.readline()


def _split(path: Path) -> str | None:
    """Return the split that a path names, if any."""
    if (shard := _SHARD.fullmatch(path.as_posix())) and not _SPLITS.keys().isdisjoint(shard[1].split("_")):
        return _SPLITS.get(shard[1], shard[1])
    return next((_SPLITS[word] for word in re.findall("[a-z]+", str(path).lower()) if word in _SPLITS), None)
