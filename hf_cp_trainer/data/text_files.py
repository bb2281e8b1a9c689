"""The rows of a JSON, JSON Lines or CSV file. Memory holds only where each lies.

JSON Lines in UTF-8 are read in place. Any other file is first copied to a temporary one in that form.
"""

import hashlib
import io
import json
import os
import tempfile
import weakref
import zlib
from array import array
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO, SupportsIndex

from hf_cp_trainer.data.conversation import RowError
from hf_cp_trainer.data.fields import is_empty_row
from hf_cp_trainer.data.json_files import BLANK, BLOCK, MAX_ROW_BYTES, NOT_UTF8, TOO_LONG, read_array, read_objects
from hf_cp_trainer.data.json_text import loads
from hf_cp_trainer.data.tables import read_table

TABLES = {".csv": ",", ".tsv": "\t"}  # with their usual separators
TEXT_FILES = (".json", ".jsonl", ".ndjson", *TABLES)
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}
CHANGED = "it has changed since the file was read. Start again, on a copy."


def format_of(path: Path) -> str:
    """Return a file's suffix, under that of its compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


class TextFile:
    """The index of a text file's rows.

    A row's number is its line in JSON Lines, and its place among the rows in an array or a table.

    Args:
        path: The file.
        names: Column names by which a table's header is known, besides the usual ones.

    Attributes:
        files: Its real path.
        broken: Why a row cannot be parsed, by its index.
        notes: What was passed over, for the summary.
        stamp: A hash of the rows' bytes.
    """

    def __init__(self, path: Path, names: Collection[str] = ()) -> None:
        self.name = str(path)
        self.broken: dict[int, str] = {}
        self.notes: list[str] = []
        self._path = path.resolve()
        self.files = [str(self._path)]
        self._names = names
        self._places = array("q")  # four for each row: its number, start, size and checksum
        self._content = hashlib.sha256()
        self._copy: IO[bytes] | None = None
        with named_in_errors(path):
            self._read(path)
        self.stamp = self._content.hexdigest()
        del self._content  # which cannot be pickled

    def __len__(self) -> int:
        return len(self._places) // 4

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickle the index, unless it is of a temporary copy. A process that does not inherit that makes its own."""
        if self._copy:
            return TextFile, (self._path, self._names)
        return super().__reduce_ex__(protocol)

    def where(self, index: int) -> str:
        return f"Row {self._places[4 * index]} of {self.name}"

    def origin(self, index: int) -> tuple[str, int]:
        return self.files[0], index

    def fields(self, index: int) -> object:
        if index in self.broken:
            raise RowError(f"{self.where(index)}: {self.broken[index]}")
        _, start, size, checksum = self._places[4 * index : 4 * index + 4]
        if self._copy:
            data = os.pread(self._copy.fileno(), size, start)
        else:
            with self._path.open("rb") as file:
                data = os.pread(file.fileno(), size, start)
        if zlib.crc32(data) != checksum:
            raise RowError(f"{self.where(index)}: {CHANGED}")
        return loads(data.decode().strip(BLANK))

    def _read(self, path: Path) -> None:
        with open_text(path) as text:
            encoding = text.encoding
            is_array = text.read(BLOCK).lstrip(BLANK).startswith("[")
        is_table = format_of(path) in TABLES
        if is_table or is_array or encoding != "utf-8" or path.suffix.lower() in COMPRESSIONS:
            self._copy = tempfile.TemporaryFile()
            weakref.finalize(self, self._copy.close)
        with open_text(path) as text:
            if is_table:
                self._read_table(text)
            elif is_array:
                read_array(text, self._add, self.name)
            else:
                self._read_lines(text)
        if self._copy:
            self._copy.flush()

    def _add(self, number: int, text: str, start: int = 0, fault: str = "") -> None:
        """Index a row that is at `start` in the file, or copy it. One with no value at all is passed over."""
        try:
            data = text.encode()
            if not fault and is_empty_row(loads(text.strip(BLANK) or "null")):
                return
        except UnicodeError:
            fault = NOT_UTF8
        except json.JSONDecodeError as error:
            place = f"line {number + error.lineno - 1}, column {error.colno}"
            fault = f"it is not JSON: {error.msg} at {place}. Write one JSON object on each line, or one array of them."
        except ValueError as error:
            fault = str(error)
        if fault:
            self.broken[len(self)] = fault
            data = b""
        if self._copy:
            start = self._copy.tell()
            self._copy.write(data)
        self._places.extend((number, start, len(data), zlib.crc32(data)))
        self._content.update(data + fault.encode() + b"\0")

    def _read_lines(self, text: IO[str]) -> None:
        for number, start, row in read_objects(text):
            if row is None:
                self._add(number, "", start, TOO_LONG)
            else:
                self._add(number, row, start)

    def _read_table(self, text: IO[str]) -> None:
        lines = iter(lambda: text.readline(MAX_ROW_BYTES + 1), "")
        title, rows = read_table(lines, self._names, self.name, TABLES[format_of(Path(self.name))])
        if title:
            self.notes.append(f"{title} line(s) above the header of {self.name}")
        for number, row in enumerate(rows, 1):
            if isinstance(row, str):
                self._add(number, "", fault=row)
            else:
                self._add(number, json.dumps(row, ensure_ascii=False))


def _open(path: Path) -> BinaryIO:
    if (compression := COMPRESSIONS.get(path.suffix.lower())) is None:
        return path.open("rb")
    import pyarrow

    return pyarrow.input_stream(path, compression)


def open_text(path: Path, newline: str | None = "") -> io.TextIOWrapper:
    """Open a file of UTF-8 or UTF-16, which may be compressed. UTF-8's byte-order mark stays in the text."""
    with _open(path) as file:
        encoding = json.detect_encoding(file.read(4)).removesuffix("-sig")
    return io.TextIOWrapper(_open(path), encoding, errors="surrogateescape", newline=newline)


@contextmanager
def named_in_errors(path: Path) -> Iterator[None]:
    """Turn the errors of reading a file into a `ValueError` that names it."""
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise ValueError(f"Cannot read {path}: {error}. Mend it, or save it again as UTF-8.") from None
