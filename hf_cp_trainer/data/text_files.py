"""The rows of a JSON, JSON Lines or CSV file, read in place. Memory holds only where each lies."""

import csv
import hashlib
import json
import re
import zlib
from array import array
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

from hf_cp_trainer.data.conversation import Row, RowError

TABLES = (".csv", ".tsv")
TEXT_FILES = (".json", ".jsonl", ".ndjson", *TABLES)
_BLOCK = 2**20  # characters
_BLANK = "\ufeff \t\r\n"  # files that were joined have a byte-order mark each

Pieces = Iterator[tuple[int | None, str]]  # all of a file's text: each row with its number, and what lies between


class TextFile:
    """A row's number is its line in JSON Lines, and its place among the rows in an array or a table."""

    def __init__(self, path: Path, folder: Path) -> None:
        self.name, self._path, self._folder = str(path), path.resolve(), folder
        self._encoding, self._table = _encoding(path), _Table() if path.suffix.lower() in TABLES else None
        self._places, start = array("q"), 0  # four for each row: its number, start, size and checksum
        content = hashlib.sha256()
        with path.open(encoding=self._encoding, errors="surrogateescape", newline="") as text:
            try:
                for number, piece in self._table.pieces(text) if self._table else _json_pieces(text):
                    data = _encoded(number, piece, self._encoding)
                    if number is not None:
                        self._places.extend((number, start, len(data), zlib.crc32(data)))
                    start += len(data)
                    content.update(data)
            except _BrokenError as error:
                raise RowError(f"Row {error.args[0]} of {path} {error.args[1]}") from None
            except UnicodeError:
                raise ValueError(f"{path} is not UTF-8. Save it as UTF-8.") from None
        self.stamp = [path.suffix, content.hexdigest(), str(folder.resolve())]

    def __len__(self) -> int:
        return len(self._places) // 4

    def __getitem__(self, index: int) -> Row:
        number, start, size, checksum = self._places[4 * index : 4 * index + 4]
        with self._path.open("rb") as file:
            file.seek(start)
            data, where = file.read(size), f"Row {number} of {self.name}"
        if zlib.crc32(data) != checksum:
            raise RowError(f"{where} has changed since the file was read. Start again, on a copy.")
        text = data.decode(self._encoding)
        return Row(self._table.fields(text) if self._table else json.loads(text.strip(_BLANK)), where, self._folder)


class _BrokenError(Exception):
    """Its arguments are a row's number, and the rest of the message."""


def _encoding(path: Path) -> str:
    """A codec that reads a byte-order mark as a character, so that any piece of the file can be decoded alone."""
    with path.open("rb") as file:
        start = file.read(4)
    marked = (name for name in ("utf-8", "utf-16-le", "utf-16-be") if start.startswith("\ufeff".encode(name)))
    return next(marked, "utf-8")


def _encoded(number: int | None, piece: str, encoding: str) -> bytes:
    try:
        return piece.encode(encoding)
    except UnicodeError:
        if number is None:
            raise
        raise _BrokenError(number, "is not UTF-8. Save the file as UTF-8.") from None


def _json_pieces(text: IO[str]) -> Pieces:
    is_array = text.read(_BLOCK).lstrip(_BLANK).startswith("[")
    text.seek(0)
    return _array(text) if is_array else _lines(text)


def _lines(text: IO[str]) -> Pieces:
    for number, line in enumerate(text, 1):
        try:
            if row := line.strip(_BLANK):
                json.loads(row)
        except json.JSONDecodeError as error:
            remedy = "Write one JSON object on each line, or one array of them."
            raise _BrokenError(number, f"is not JSON: {error.msg} at column {error.colno}. {remedy}") from None
        yield number if row else None, line


def _array(text: IO[str]) -> Pieces:
    opening, bracket, buffer = text.read(_BLOCK).partition("[")
    yield None, opening + bracket
    decode, gap, start, number = json.JSONDecoder().raw_decode, re.compile(r"[\s,]*"), 0, 1
    while True:
        between = gap.match(buffer, start)[0]  # type: ignore[index]
        yield None, between
        if buffer.startswith("]", start := start + len(between)):
            if (buffer[start + 1 :] + text.read(_BLOCK)).strip():
                raise _BrokenError(number, "comes after the array's end. Write one array of objects.")
            return
        try:
            end = decode(buffer, start)[1]
        except json.JSONDecodeError as error:
            is_cut = len(buffer) - error.pos < 16 or error.msg.startswith("Unterminated")
            if not (more := text.read(max(_BLOCK, len(buffer) - start)) if is_cut else ""):
                raise _BrokenError(number, f"is not JSON: {error.msg}. Mend it.") from None
            buffer, start = buffer[start:] + more, 0
        else:
            yield number, buffer[start:end]
            start, number = end, number + 1


class _Table:
    """Every cell stays text, so that "NA" and "007" do not change."""

    def pieces(self, text: IO[str]) -> Pieces:
        csv.field_size_limit(2**31 - 1)
        header, self.columns = next((line for line in text if line.strip(_BLANK)), ""), [""]
        self.delimiter = max(",;\t", key=header.count)
        is_spaced = 0 < header.count(self.delimiter) == header.count(f"{self.delimiter} ")  # else a space is text
        self.reader = partial(csv.reader, delimiter=self.delimiter, skipinitialspace=is_spaced, strict=True)
        text.seek(0)
        lines, number = list[str](), 1

        def recorded() -> Iterator[str]:
            for line in text:
                lines.append(line)
                yield line if any(self.columns) else line.lstrip("\ufeff")

        try:
            for cells in self.reader(recorded()):
                if is_row := any(self.columns) and any(map(str.strip, cells)):
                    self._check(number, cells)
                elif not any(self.columns):
                    self.columns = [name.strip().lower() for name in cells]
                yield number if is_row else None, "".join(lines)
                lines.clear()
                number += is_row
        except csv.Error as error:
            raise _BrokenError(number, f"is not CSV: {error}. Quote the cell, and double its own quotes.") from None

    def fields(self, text: str) -> dict[str, str]:
        cells = next(self.reader([re.sub("\r\n?", "\n", text)]))
        return {name: cell for name, cell in zip(self.columns, cells, strict=False) if name}

    def _check(self, number: int, cells: list[str]) -> None:
        names = list(filter(None, self.columns))
        if len(set(names)) < len(names):
            raise _BrokenError(number, "has two columns of one name. Rename one in the first line.")
        if len(cells) < len(self.columns) or any(map(str.strip, cells[len(self.columns) :])):
            remedy = f"Name the columns in the first line, and quote each cell that holds {self.delimiter!r}."
            raise _BrokenError(number, f"has {len(cells)} cells for {len(self.columns)} column(s). {remedy}")
