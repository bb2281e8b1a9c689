"""Reading rows from a file, a folder or the hub, without holding them in memory."""

import uuid
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, overload

from hf_cp_trainer.data.conversation import Cut, Row
from hf_cp_trainer.data.fields import Columns
from hf_cp_trainer.data.folders import ARROW_FILES, DATA_FILES, choose_files
from hf_cp_trainer.data.text_files import TextFile, format_of

if TYPE_CHECKING:
    from datasets import Dataset

    from hf_cp_trainer.data.arrow import ArrowRows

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
        """Return a row's name in messages."""

    def fields(self, index: int) -> object:
        """Return a row as it was stored. Raises `RowError` if it cannot be parsed."""


class Located(NamedTuple):
    """A source, and the folders that the paths of its media start from."""

    source: Source
    folders: tuple[Path, ...]


class ExampleId(NamedTuple):
    """One of the examples of a row."""

    row: int
    cut: Cut


@dataclass(frozen=True)
class Rows(Sequence[Row]):
    """Some of the rows of a list of sources. Indexed with an `ExampleId`, it gives a row that stands for that example.

    Attributes:
        sources: In the order of their rows.
        firsts: The index of each source's first row, among those of all.
        entries: Which of those rows these are, or which of their examples.
        columns: The keys that the user has renamed or ignored.
        notes: What was passed over, for the summary.
    """

    sources: list[Located]
    firsts: list[int]
    entries: Sequence[int | ExampleId]
    columns: Columns
    notes: list[str]

    def __len__(self) -> int:
        return len(self.entries)

    @overload
    def __getitem__(self, index: int | ExampleId) -> Row: ...

    @overload
    def __getitem__(self, index: slice) -> "Rows": ...

    def __getitem__(self, index: int | ExampleId | slice) -> "Row | Rows":
        if isinstance(index, slice):
            return replace(self, entries=self.entries[index])
        entry = self._entry(index)
        source, folders, place = self._find(entry)
        cut = entry.cut if isinstance(entry, ExampleId) else None
        return Row(source.fields(place), source.where(place), folders, self.columns, cut)

    def where(self, index: int) -> str:
        """Return a row's name in messages, even if it cannot be parsed."""
        source, _, place = self._find(self.entries[index])
        return source.where(place)

    def select(self, indices: Iterable[int | ExampleId]) -> "Rows":
        """Return these rows or examples, in this order."""
        return replace(self, entries=[self._entry(index) for index in indices])

    @property
    def stamp(self) -> list[object]:
        """What changes whenever the sources' rows or their media's folders do."""
        stamps = [(source.stamp, [folder.resolve() for folder in folders]) for source, folders in self.sources]
        return [len(self), *stamps]

    def _entry(self, index: int | ExampleId) -> int | ExampleId:
        if isinstance(index, ExampleId):
            return ExampleId(_row(self.entries[index.row]), index.cut)
        return self.entries[index]

    def _find(self, entry: int | ExampleId) -> tuple[Source, tuple[Path, ...], int]:
        """Return an entry's source, the folders of its media, and its index in that source."""
        number = bisect_right(self.firsts, _row(entry)) - 1
        return *self.sources[number], _row(entry) - self.firsts[number]


def _row(entry: int | ExampleId) -> int:
    return entry.row if isinstance(entry, ExampleId) else entry


def read_chats(
    data: "str | Path | Dataset | Sequence[object]",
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
            source.fields(min(source.broken))  # which raises
    return rows


def open_rows(
    data: "str | Path | Dataset | Sequence[object]",
    config: str | None,
    split: str,
    streamed_rows: int | None,
    media_dir: Folders,
    columns: Columns,
) -> Rows:
    """Return the rows as `read_chats` does, but let one that cannot be parsed raise only when it is taken."""
    left_out: list[Path] = []
    if isinstance(data, str | Path):
        name = str(data)
        sources, left_out = _open(name, config, split, streamed_rows, columns)
    else:
        name = "the data"
        sources = [Located(_in_memory(data, name), (Path(),))]
    *firsts, count = accumulate((len(source) for source, _ in sources), initial=0)
    if not count:
        raise ValueError(f"There are no rows in {name}.")
    if media_dir:
        given = [media_dir] if isinstance(media_dir, str | Path) else media_dir
        folders = tuple(Path(folder).expanduser() for folder in given)
        sources = [Located(source, folders) for source, _ in sources]
    notes = [_named(left_out)] if left_out else []
    notes += [note for source, _ in sources for note in source.notes]
    return Rows(sources, firsts, range(count)[:streamed_rows], columns, notes)


def _named(files: list[Path]) -> str:
    names = ", ".join(map(str, files[:MAX_FILES_NAMED]))
    more = f" and {len(files) - MAX_FILES_NAMED:,} more" if len(files) > MAX_FILES_NAMED else ""
    return f"the files {names}{more}"


def _open(
    name: str, config: str | None, split: str, streamed_rows: int | None, columns: Columns
) -> tuple[list[Located], list[Path]]:
    """Return the sources of a file, a folder or a hub name, and the files of a folder that are not read."""
    path = Path(name).expanduser()
    if path.is_file():
        return [_open_file(path, path.parent, columns)], []
    if not path.is_dir():
        if format_of(path) in DATA_FILES or name.startswith(("/", ".", "~")):
            raise ValueError(f"There is no file {path}. Give a data file, a folder or a hub name.")
        return [Located(_arrow_rows().load(name, config, split, streamed_rows), (Path(),))], []
    files, left_out = choose_files(path, split) if config is None else ([], [])
    if not files:
        loaded = _arrow_rows().load(str(path), config, split, streamed_rows)
        taken = loaded.files_of(path) if left_out else set()
        return [Located(loaded, (path,))], [file for file in left_out if (path / file).resolve() not in taken]
    sources = []
    num_rows = 0
    for file in files:
        sources.append(_open_file(file, path, columns))
        num_rows += len(sources[-1].source)
        if streamed_rows and num_rows >= streamed_rows:
            break
    return sources, left_out


def _open_file(file: Path, folder: Path, columns: Columns) -> Located:
    """Open a file of `folder`. A text file's media are beside it, and those of Arrow's shards are in that folder."""
    if format_of(file) in ARROW_FILES:
        return Located(_arrow_rows().of_file(file), (folder,))
    return Located(TextFile(file, [*columns.renamed, *columns.ignored]), (file.parent,))


def _in_memory(rows: "Dataset | Sequence[object]", name: str) -> Source:
    if hasattr(rows, "features"):
        return _arrow_rows()(rows, name)
    return _Listed(rows, name, [])


def _arrow_rows() -> "type[ArrowRows]":
    """Import `datasets` only for the sources that need it."""
    from hf_cp_trainer.data.arrow import ArrowRows

    return ArrowRows


@dataclass
class _Listed:
    rows: Sequence[object]
    name: str
    notes: list[str]

    @property
    def stamp(self) -> object:
        return uuid.uuid4().hex

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, index: int) -> str:
        return f"Row {index + 1} of {self.name}"

    def fields(self, index: int) -> object:
        return self.rows[index]
