"""Reading rows from a file, a folder or the hub, without holding them in memory."""

import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast, overload

from hf_cp_trainer.data.conversation import Cut, Piece, Row
from hf_cp_trainer.data.documents import DOCUMENT_FILES, Documents, name_files
from hf_cp_trainer.data.fields import Columns
from hf_cp_trainer.data.sources import Located, Source, in_memory, open_sources
from hf_cp_trainer.data.text_files import TextFile, format_of

if TYPE_CHECKING:
    from datasets import Dataset

Folders = str | Path | Sequence[str | Path] | None


class ExampleId(NamedTuple):
    """One of the examples of a row."""

    row: int
    cut: Cut | Piece


@dataclass(frozen=True)
class Rows(Sequence[Row]):
    """Some of the rows of a list of sources. Indexed with an `ExampleId`, it gives a row that stands for that example.

    Attributes:
        sources: In the order of their rows.
        firsts: The index of each source's first row, among those of all.
        entries: Which of those rows these are, or which of their examples.
        columns: The keys that the user has renamed or ignored.
        left_out: For each folder, the files that are not read, relative to it.
    """

    sources: list[Located]
    firsts: list[int]
    entries: Sequence[int | ExampleId]
    columns: Columns
    left_out: dict[Path, list[Path]]

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        """Return the rows of several calls of `open_rows` with the same columns, one after another."""
        if len(parts) == 1:
            return parts[0]
        sources = [located for part in parts for located in part.sources]
        *firsts, count = accumulate((len(source) for source, _ in sources), initial=0)
        entries: Sequence[int] = range(count)
        if count != sum(map(len, parts)):  # only their first rows are taken
            offsets = accumulate((sum(len(source) for source, _ in part.sources) for part in parts), initial=0)
            entries = [
                offset + _row(entry) for part, offset in zip(parts, offsets, strict=False) for entry in part.entries
            ]
        read = {file for source, _ in sources for file in source.files}
        left_out = {}
        for folder, files in {folder: files for part in parts for folder, files in part.left_out.items()}.items():
            if unread := [file for file in files if os.path.realpath(folder / file) not in read]:
                left_out[folder] = unread
        return cls(sources, firsts, entries, parts[0].columns, left_out)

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
        fields = _UnreadFields(source, place) if isinstance(cut, Piece) else source.fields(place)
        return Row(fields, source.where(place), folders, self.columns, cut)

    def where(self, index: int) -> str:
        """Return a row's name in messages, even if it cannot be parsed."""
        source, _, place = self._find(self.entries[index])
        return source.where(place)

    def origin(self, index: int) -> tuple[str, int]:
        """Return a row's file and its place in that, which are the same under any name of the file."""
        source, _, place = self._find(self.entries[index])
        return source.origin(place)

    def select(self, indices: Iterable[int | ExampleId]) -> "Rows":
        """Return these rows or examples, in this order."""
        return replace(self, entries=[self._entry(index) for index in indices])

    @property
    def num_files(self) -> int:
        return len({file for source, _ in self.sources for file in source.files})

    @property
    def notes(self) -> list[str]:
        """What was passed over, for the summary."""
        notes = []
        for folder, files in self.left_out.items():
            place = f" in {folder}" if len(self.left_out) > 1 else ""
            has_documents = any(format_of(file) in DOCUMENT_FILES for file in files)
            remedy = "; to train on such a text file, name it as DATA" if has_documents else ""
            notes.append(f"the files {name_files(files)}{place}{remedy}")
        return list(dict.fromkeys(notes + [note for source, _ in self.sources for note in source.notes]))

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


class _UnreadFields(Mapping[str, object]):
    """The fields of a long text's row, which are read when they are first used. Most of its pieces never use them."""

    def __init__(self, source: Source, place: int) -> None:
        self._source = source
        self._place = place

    @cached_property
    def _fields(self) -> Mapping[str, object]:
        return cast(Mapping[str, object], self._source.fields(self._place))

    def __getitem__(self, key: str) -> object:
        return self._fields[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)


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
            A `.txt` or `.md` file is one row.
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
        if isinstance(source, TextFile | Documents) and source.broken and first + min(source.broken) < len(rows):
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
        sources, left_out = open_sources(name, config, split, streamed_rows, columns)
    else:
        name = "the data"
        sources = [Located(in_memory(data, name), (Path(),))]
    *firsts, count = accumulate((len(source) for source, _ in sources), initial=0)
    if not count:
        place = name if split == "train" else f"the split {split} of {name}"
        raise ValueError(f"There are no rows in {place}. Add some, or leave it out.")
    if media_dir:
        given = [media_dir] if isinstance(media_dir, str | Path) else media_dir
        folders = tuple(Path(folder).expanduser() for folder in given)
        sources = [Located(source, folders) for source, _ in sources]
    by_folder = {Path(name).expanduser(): left_out} if left_out else {}
    return Rows(sources, firsts, range(count)[:streamed_rows], columns, by_folder)
