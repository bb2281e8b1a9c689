"""Reading rows from a file, a folder or the hub, without holding them in memory."""

import uuid
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from hf_cp_trainer.data.conversation import Cut, Row
from hf_cp_trainer.data.fields import Columns
from hf_cp_trainer.data.folders import ARROW_FILES, DATA_FILES, choose_files
from hf_cp_trainer.data.text_files import TextFile, format_of

MAX_FILES_NAMED = 10
Folders = str | Path | Sequence[str | Path] | None


class Source(Protocol):
    """A file or a data set.

    Attributes:
        notes: What was passed over in it, for the summary.
    """

    notes: list[str]

    @property
    def stamp(self) -> object:
        """What changes whenever the rows do, and is known without reading them again."""

    def __len__(self) -> int: ...

    def where(self, index: int) -> str:
        """A row's name in messages."""

    def fields(self, index: int) -> Any:
        """A row as it was stored. Raises `RowError` if it cannot be parsed."""


class ExampleId(NamedTuple):
    """One of the examples of a row."""

    row: int
    cut: Cut


@dataclass(frozen=True)
class Rows(Sequence):
    """Some of the rows of a list of sources. Indexed with an `ExampleId`, it gives a row that stands for that example.

    Attributes:
        sources: Each with what the paths of its media start from.
        firsts: The index of each source's first row, among those of all.
        entries: Which of those rows these are, or which of their examples.
        columns: The keys that the user has renamed or ignored.
        notes: What was passed over, for the summary.
    """

    sources: list[tuple[Source, tuple[Path, ...]]]
    firsts: list[int]
    entries: Sequence[int | ExampleId]
    columns: Columns
    notes: list[str]

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return replace(self, entries=self.entries[index])
        entry = self._entry(index)
        source, folders, place = self._find(entry)
        cut = entry.cut if isinstance(entry, ExampleId) else None
        return Row(source.fields(place), source.where(place), folders, self.columns, cut)

    def where(self, index: int) -> str:
        """A row's name in messages, even if it cannot be parsed."""
        source, _, place = self._find(self.entries[index])
        return source.where(place)

    def select(self, indices: Iterable[int | ExampleId]) -> "Rows":
        return replace(self, entries=[self._entry(index) for index in indices])

    @property
    def stamp(self) -> list[object]:
        """What changes whenever the sources' rows or their media's folders do."""
        return [len(self), *((source.stamp, [x.resolve() for x in folders]) for source, folders in self.sources)]

    def _entry(self, index: int | ExampleId) -> int | ExampleId:
        if isinstance(index, ExampleId):
            return ExampleId(_row(self.entries[index.row]), index.cut)
        return self.entries[index]

    def _find(self, entry: int | ExampleId) -> tuple[Source, tuple[Path, ...], int]:
        number = bisect_right(self.firsts, _row(entry)) - 1
        return *self.sources[number], _row(entry) - self.firsts[number]


def _row(entry: int | ExampleId) -> int:
    return entry.row if isinstance(entry, ExampleId) else entry


def read_chats(
    data: Any,
    *,
    config: str | None = None,
    split: str = "train",
    streamed_rows: int | None = None,
    media_dir: Folders = None,
    columns: Mapping[str, str] | None = None,
    ignore_columns: Iterable[str] | None = None,
) -> Rows:
    """Return a data set of rows for `ChatCollator`.

    Args:
        data: A JSON, JSON Lines, Parquet or CSV file, a folder, a hub name, a `datasets.Dataset`, or a list of rows.
        config: The data set's configuration, for a hub name or a folder.
        split: Its split.
        streamed_rows: Take only its first rows, and download no others.
        media_dir: The folder or folders that the paths of media start from, if not from the file's.
        columns: Keys of rows or messages to read under other names, as `{"question": "instruction"}`.
        ignore_columns: Keys of rows, messages or parts to leave out.

    Raises:
        ValueError: The data cannot be read, or a row of a text file cannot be parsed.
    """
    rows = open_rows(data, config, split, streamed_rows, media_dir, Columns.of(columns, ignore_columns))
    for (source, _), first in zip(rows.sources, rows.firsts, strict=True):
        if isinstance(source, TextFile) and source.broken and first + min(source.broken) < len(rows):
            source.fields(min(source.broken))
    return rows


def open_rows(
    data: Any, config: str | None, split: str, streamed_rows: int | None, media_dir: Folders, columns: Columns
) -> Rows:
    """As `read_chats`, but a row that cannot be parsed raises only when it is taken."""
    notes = []
    if isinstance(data, str | Path):
        name = str(data)
        sources, left_out = _open(name, config, split, streamed_rows, columns)
        if left_out:
            more = f" and {len(left_out) - MAX_FILES_NAMED:,} more" if len(left_out) > MAX_FILES_NAMED else ""
            notes.append(f"the files {', '.join(map(str, left_out[:MAX_FILES_NAMED]))}{more}")
    else:
        name = "the data"
        sources = [(_in_memory(data, name), Path())]
    *firsts, count = accumulate((len(source) for source, _ in sources), initial=0)
    if not count:
        raise ValueError(f"There are no rows in {name}.")
    given = [media_dir] if isinstance(media_dir, str | Path) else media_dir or ()
    folders = tuple(Path(folder).expanduser() for folder in given)
    notes += [note for source, _ in sources for note in source.notes]
    return Rows([(x, folders or (own,)) for x, own in sources], firsts, range(count)[:streamed_rows], columns, notes)


def _open(
    name: str, config: str | None, split: str, streamed_rows: int | None, columns: Columns
) -> tuple[list[tuple[Source, Path]], list[Path]]:
    """Return the sources, each with the folder of its media, and the files of a folder that are not read."""
    path = Path(name).expanduser()
    if not path.exists() and (format_of(path) in DATA_FILES or name.startswith(("/", ".", "~"))):
        raise ValueError(f"There is no file {path}. Give a data file, a folder or a hub name.")
    files = [path] if path.is_file() else []
    left_out: list[Path] = []
    if path.is_dir() and config is None:
        files, left_out = choose_files(path, split)
    if not files:
        from hf_cp_trainer.data.arrow import ArrowRows  # which needs `datasets`

        is_local = path.is_dir()
        loaded = ArrowRows.load(str(path) if is_local else name, config, split, streamed_rows)
        return [(loaded, path if is_local else Path())], []
    sources: list[tuple[Source, Path]] = []
    for file in files:
        if format_of(file) in ARROW_FILES:
            from hf_cp_trainer.data.arrow import ArrowRows

            sources.append((ArrowRows.of_file(file), path if path.is_dir() else file.parent))
        else:
            sources.append((TextFile(file, [*columns.renamed, *columns.ignored]), file.parent))
        if streamed_rows and sum(len(source) for source, _ in sources) >= streamed_rows:
            break
    return sources, left_out


def _in_memory(rows: Any, name: str) -> Source:
    if not hasattr(rows, "features"):
        return _Listed(rows, name, [])
    from hf_cp_trainer.data.arrow import ArrowRows

    return ArrowRows(rows, name)


@dataclass
class _Listed:
    rows: Sequence[Any]
    name: str
    notes: list[str]

    @property
    def stamp(self) -> object:
        return uuid.uuid4().hex

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, index: int) -> str:
        return f"Row {index + 1} of {self.name}"

    def fields(self, index: int) -> Any:
        return self.rows[index]
