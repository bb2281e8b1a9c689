"""Choosing a folder's data files for a split, so that none is passed over unseen."""

import re
from pathlib import Path
from typing import NamedTuple

from hf_cp_trainer.data.decoding import MEDIA_FILE
from hf_cp_trainer.data.documents import DOCUMENT_FILES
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
_NOTICES = ("readme", "license", "licence", "copying")  # at the top of a folder of documents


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


def usual_split(name: str) -> str:
    """Return `train`, `validation` or `test` for any of their names."""
    return _SPLITS.get(name, name)


def splits_of(folder: Path) -> list[str]:
    """Return the splits that a folder's files belong to. There are none if `datasets` must choose the files."""
    paths = [] if is_saved(folder) else _listed(folder)
    return sorted({split or "train" for split in _data_files(folder, paths).values()})


def choose_files(folder: Path, split: str) -> Chosen:
    """Return a split's files. A file belongs to the split that its path names, and to `train` if that names none."""
    paths = [] if is_saved(folder) else _listed(folder)
    splits = _data_files(folder, paths)
    if split == "train" and {None, "train"} < set(splits.values()):
        unnamed = next(path for path in splits if splits[path] is None)
        remedy = "put `train` in its name" if _holds_rows(unnamed) else "put it in a folder `train`"
        raise ValueError(
            f"{folder / unnamed} is named for no split, and the files beside it are. It may hold rows of another: "
            f"{remedy}, or move it out of the folder."
        )
    files = [path for path, name in splits.items() if (name or "train") == usual_split(split)]
    return Chosen([folder / path for path in files], sorted(set(paths) - set(files)))


def _listed(folder: Path) -> list[Path]:
    """Return the files that are no media, no card and not hidden. A link to a folder is listed, and not entered."""
    entries = (entry for entry in folder.rglob("*") if not MEDIA_FILE.search(entry.name))
    paths = (entry.relative_to(folder) for entry in entries if entry.is_symlink() or entry.is_file())
    visible = (path for path in paths if not any(name.startswith((".", "__")) for name in path.parts))
    return sorted(path for path in visible if path != Path(_CARD))


def _data_files(folder: Path, paths: list[Path]) -> dict[Path, str | None]:
    """Return the data files, each with the split that it names. There are none if `datasets` must choose them.

    Beside files with rows to train on, text and Markdown files are notes or captions, and no data.
    """
    card = folder / _CARD
    has_configs = card.exists() and b"configs:" in card.read_bytes()
    if has_configs or any(path.stem == "metadata" and _lists_media(folder / path) for path in paths):
        return {}
    splits = {path: _split(path) for path in paths if _holds_rows(path)}
    if {None, "train"} & set(splits.values()):
        return splits
    documents = [path for path in paths if format_of(path) in DOCUMENT_FILES and not _is_notice(path)]
    return _splits_of_documents(documents) | splits


def _splits_of_documents(paths: list[Path]) -> dict[Path, str | None]:
    """Return the split that each document names. A word of a title, as in `The Test.txt`, names none.

    Any word counts only if all have one and some are for `train`, as in `wiki.train.txt` and `wiki.valid.txt`.
    Otherwise a top folder's whole name counts, and so does a file's beside `train.txt` or a folder `train`.
    """
    by_word = {path: _split(path) for path in paths}
    if None not in by_word.values() and "train" in by_word.values():
        return by_word
    by_name = {path: _SPLITS.get(_top_name(path)) for path in paths}
    has_train = "train" in by_name.values()
    return {path: split if has_train or len(path.parts) > 1 else None for path, split in by_name.items()}


def _top_name(path: Path) -> str:
    """Return the name of a path's top folder, or of a file at the top without its suffixes, in lower case."""
    name = path.parts[0].lower()
    return name if len(path.parts) > 1 else name[: name.rindex(format_of(path))]


def _is_notice(path: Path) -> bool:
    return len(path.parts) == 1 and _top_name(path) in _NOTICES


def _holds_rows(path: Path) -> bool:
    return format_of(path) in DATA_FILES and path.name not in _DESCRIPTIONS


def _lists_media(file: Path) -> bool:
    """Whether a `metadata` file is that of a folder of media, by which `datasets` reads that."""
    if file.suffix not in (".csv", ".jsonl", ".parquet"):
        return False
    with file.open("rb") as content:
        return file.suffix == ".parquet" or b"file_name" in content.readline()


def _split(path: Path) -> str | None:
    """Return the split that a path names, if any."""
    if (shard := _SHARD.fullmatch(path.as_posix())) and not _SPLITS.keys().isdisjoint(shard[1].split("_")):
        return _SPLITS.get(shard[1], shard[1])
    return next((_SPLITS[word] for word in re.findall("[a-z]+", str(path).lower()) if word in _SPLITS), None)
