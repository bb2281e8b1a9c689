"""Text and Markdown files, each of which is one row. Memory holds only their names and checksums."""

import hashlib
import os
import re
import zlib
from array import array
from collections.abc import Iterable
from pathlib import Path

from hf_cp_trainer.data.conversation import RowError
from hf_cp_trainer.data.json_files import BLOCK, MAX_ROW_BYTES, NOT_UTF8, TOO_LONG
from hf_cp_trainer.data.text_files import CHANGED, format_of, named_in_errors, open_text

DOCUMENT_FILES = (".txt", ".md")
MAX_FILES_NAMED = 10
_JSON_ROWS = re.compile(r'\s*(\[\s*)?\{\s*"')
_NO_TEXT = re.compile("[\0\ud800-\udfff]")  # as in a binary file, and what stands for a byte of another encoding


def is_document(path: Path) -> bool:
    """Whether a file is one document. A `.txt` file that begins as JSON rows do is read as those."""
    return format_of(path) in DOCUMENT_FILES and not _holds_json(path, _read(path, BLOCK))


def name_files(files: list[Path]) -> str:
    """Return the first files' names, and the count of the others."""
    names = ", ".join(map(str, files[:MAX_FILES_NAMED]))
    return f"{names} and {len(files) - MAX_FILES_NAMED:,} more" if len(files) > MAX_FILES_NAMED else names


class Documents:
    """Files that each give a row with their `text`. One that has none is passed over.

    Args:
        paths: The files.
        limit: The most rows to read.

    Attributes:
        files: The real path of each row's file.
        broken: Why a row cannot be read, by its index.
        notes: What was passed over, for the summary.
        stamp: A hash of the texts.
    """

    def __init__(self, paths: Iterable[Path], limit: int | None = None) -> None:
        self.files: list[str] = []
        self.broken: dict[int, str] = {}
        self._folder = Path.cwd()
        self._paths: list[Path] = []  # as they were given, since a link's target may lack the suffix
        self._checksums = array("L")
        content = hashlib.sha256()
        empty = []
        for path in paths:
            if len(self) == limit:
                break
            text = _read(path)
            if not text.strip():
                empty.append(path)
                continue
            if fault := _fault(path, text):
                self.broken[len(self)] = fault
            data = (fault or text).encode()
            content.update(data + b"\0")
            self._checksums.append(zlib.crc32(data))
            self._paths.append(path)
            self.files.append(os.path.realpath(path))
        self.stamp = content.hexdigest()
        self.notes = [f"the empty files {name_files(empty)}"] if empty else []

    def __len__(self) -> int:
        return len(self.files)

    def where(self, index: int) -> str:
        return f"The text of {self._paths[index]}"

    def origin(self, index: int) -> tuple[str, int]:
        return self.files[index], 0

    def fields(self, index: int) -> object:
        if index in self.broken:
            raise RowError(f"{self.where(index)}: {self.broken[index]}")
        text = _read(self._folder / self._paths[index])
        if zlib.crc32(text.encode(errors="replace")) != self._checksums[index]:
            raise RowError(f"{self.where(index)}: {CHANGED}")
        return {"text": text}


def _read(path: Path, limit: int | None = None) -> str:
    """Return a file's text, with Unix line endings and no byte-order mark. It ends just past a row's limit."""
    with named_in_errors(path), open_text(path, newline=None) as file:
        return file.read(limit or MAX_ROW_BYTES + 1).lstrip("\ufeff")


def _holds_json(path: Path, text: str) -> bool:
    return bool(_JSON_ROWS.match(text)) and format_of(path) == ".txt"


def _fault(path: Path, text: str) -> str | None:
    """Return why a file's text is no document, if it is none."""
    if len(text) >= MAX_ROW_BYTES:
        return TOO_LONG
    if _NO_TEXT.search(text):
        return NOT_UTF8
    if _holds_json(path, text):
        return "it begins as JSON rows do. Name the file `.jsonl` to read its rows, or `.md` to read it as text."
    return None
