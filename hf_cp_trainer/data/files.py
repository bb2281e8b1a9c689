"""Reading rows from a file, a folder or the hub, without holding them in memory."""

import copy
import uuid
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from hf_cp_trainer.data.conversation import Row
from hf_cp_trainer.data.text_files import TEXT_FILES, TextFile
from hf_cp_trainer.errors import summarize


@dataclass(frozen=True)
class Rows(Sequence):
    """Some of the rows of a list of sources."""

    sources: list[Any]
    firsts: list[int]  # the index of each source's first row
    indices: Sequence[int]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return replace(self, indices=self.indices[index])
        source = bisect_right(self.firsts, index := self.indices[index]) - 1
        return self.sources[source][index - self.firsts[source]]

    @property
    def stamp(self) -> list[object]:
        """What changes whenever the sources' rows do, and is known without reading them again."""
        return [len(self), *(source.stamp for source in self.sources)]

    def select(self, indices: Sequence[int]) -> "Rows":
        return replace(self, indices=[self.indices[index] for index in indices])


def read_chats(
    data: Any,
    *,
    config: str | None = None,
    split: str = "train",
    streamed_rows: int | None = None,
    media_dir: Any = None,
) -> Rows:
    """Return a data set of rows for `ChatCollator`.

    Args:
        data: A JSON, JSON Lines, Parquet or CSV file, a folder, a hub name, a `datasets.Dataset`, or a list of rows.
        config: The data set's configuration, for a hub name or a folder.
        split: Its split.
        streamed_rows: Take only its first rows, and download no others.
        media_dir: What the paths of media start from, if not from the file's folder.
    """
    media = Path(media_dir).expanduser() if media_dir else None
    if isinstance(data, str | Path):
        name, sources = str(data), _sources(str(data), config, split, streamed_rows, media)
    else:
        name, sources = "the data", [_Loaded(data, "the data", media or Path())]
    *firsts, count = accumulate(map(len, sources), initial=0)
    if not count:
        raise ValueError(f"There are no rows in {name}.")
    return Rows(sources, firsts, range(count)[:streamed_rows])


def _sources(name: str, config: str | None, split: str, streamed_rows: int | None, media: Path | None) -> list[Any]:
    path = Path(name).expanduser()
    if not path.exists() and (path.suffix.lower() in (*TEXT_FILES, ".parquet") or name.startswith(("/", ".", "~"))):
        raise ValueError(f"There is no file {path}. Give a data file, a folder or a hub name.")
    if path.is_file() and path.suffix.lower() != ".parquet":
        files = [path]
    else:
        files = _text_files(path, split) if path.is_dir() and config is None else []
    if files:
        return [TextFile(file, media or file.parent) for file in files]
    folder = path.parent if path.is_file() else path if path.is_dir() else Path()
    return [_Loaded(_load_dataset(name, path, config, split, streamed_rows), name, media or folder)]


def _text_files(folder: Path, split: str) -> list[Path]:
    """A split's files, if they are all text. Arrow would give a column one type, and so turn 1 into 1.0."""
    from datasets.data_files import DataFilesList, get_data_patterns

    if _is_saved(folder) or ((card := folder / "README.md").exists() and b"configs:" in card.read_bytes()):
        return []
    base = str(folder.resolve())
    if (patterns := get_data_patterns(base).get(split)) is None:
        return []
    files = [folder / Path(file).relative_to(base) for file in DataFilesList.from_patterns(patterns, base)]
    if any(file.suffix in (".parquet", ".arrow", ".gz", ".zst") or file.stem == "metadata" for file in files):
        return []
    return [file for file in files if file.suffix.lower() in TEXT_FILES]


def _is_saved(folder: Path) -> bool:
    return (folder / "state.json").exists() or (folder / "dataset_dict.json").exists()


class _Loaded:
    """A list, or a `datasets.Dataset`. That gives each object the keys of all the others, as nulls."""

    def __init__(self, rows: Any, name: str, folder: Path) -> None:
        self.rows, self.name, self.folder, self.is_arrow = rows, name, folder, hasattr(rows, "features")
        if self.is_arrow:
            _turn_decoding_off(features := copy.deepcopy(rows.features))
            self.rows = rows if features == rows.features else rows.cast(features)

    @property
    def stamp(self) -> list[object]:
        files = [Path(file["filename"]) for file in getattr(self.rows, "cache_files", ())]
        states = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        return [states or uuid.uuid4().hex, str(self.folder.resolve())]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Row:
        fields = _without_nulls(self.rows[index]) if self.is_arrow else self.rows[index]
        return Row(fields, f"Row {index + 1} of {self.name}", self.folder)


def _load_dataset(name: str, path: Path, config: str | None, split: str, streamed_rows: int | None) -> Any:
    import datasets

    try:
        if path.is_file():
            return datasets.Dataset.from_parquet(str(path))
        if _is_saved(path):
            saved = datasets.load_from_disk(str(path))
            return saved[split] if isinstance(saved, dict) else saved
        name = str(path) if path.exists() else name
        loaded = datasets.load_dataset(name, config, split=split, streaming=bool(streamed_rows))
        if not streamed_rows:
            return loaded
        first = (loaded.decode(False) if loaded.features else loaded).take(streamed_rows)
        return datasets.Dataset.from_generator(first.__iter__, features=first.features)
    except Exception as error:  # each format and the hub have their own classes
        cause = summarize(error.__cause__ or error)
        raise ValueError(f"Cannot read {name}. {cause} Check the name, the split and the file.") from error


def _turn_decoding_off(feature: Any) -> None:
    if type(feature).__name__ in ("Image", "Video", "Audio"):
        feature.decode = False
    inner = feature.values() if isinstance(feature, dict) else [feature.feature] if hasattr(feature, "feature") else ()
    for part in inner:
        _turn_decoding_off(part)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
