"""What a data set consists of: its rows' content, and the media files that they name."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from io import BytesIO
from typing import BinaryIO, NamedTuple, TypeVar

from hf_cp_trainer.data import cache
from hf_cp_trainer.data.conversation import Conversation, Piece, PlainText, Row
from hf_cp_trainer.data.decoding import media_files
from hf_cp_trainer.data.files import Rows
from hf_cp_trainer.data.json_text import dumps
from hf_cp_trainer.data.layouts import read_row
from hf_cp_trainer.data.media import MediaRules
from hf_cp_trainer.data.workers import in_spans, map_in_processes

ROWS_AT_ONCE = 2048  # for a worker process. The digest of the rows depends on it, so it must not change.
NUM_SAMPLES = 64  # of a large media file, evenly spread
SAMPLE_BYTES = 2**14
_THREADS = 16  # that wait for the file system

Result = TypeVar("Result")
Reader = Callable[[Row], Conversation | PlainText]


@dataclass(frozen=True)
class Inventory:
    """The rows and the media files of a data set.

    Attributes:
        rows_digest: A hash of the rows' fields, and of which file each uses.
        files: The paths of the media files, in the order of their first use.
        has_media: Whether any row has media, in files or not.
    """

    rows_digest: str
    files: list[str]
    has_media: bool

    @classmethod
    def take(cls, rows: Rows, read: Reader, settings: str) -> "Inventory":
        """Read all rows, unless they were before.

        Args:
            rows: Of `read_chats`.
            read: Finds a row's layout and its media files.
            settings: A hash of all else that `read` depends on.
        """
        key = cache.digest("inventory", rows.stamp, settings)
        if (stored := cache.load(key)) and all(_map_on_threads(os.path.isfile, stored["files"])):
            return cls(**stored)
        parts = list(map_in_processes(partial(_list, rows, read), in_spans(range(len(rows)), ROWS_AT_ONCE)))
        uses = [file for part in parts for file in part.files]
        numbers = {file: number for number, file in enumerate(dict.fromkeys(uses))}
        self = cls(
            rows_digest=cache.digest([part.digest for part in parts], [numbers[file] for file in uses]),
            files=list(numbers),
            has_media=any(part.has_media for part in parts),
        )
        if not any(part.has_bad_rows for part in parts):  # such a row may name a file that is there the next time
            cache.store(key, {"rows_digest": self.rows_digest, "files": self.files, "has_media": self.has_media})
        return self

    @cached_property
    def stamp(self) -> str:
        """A hash that changes whenever a row or a file does, and also when a file is moved or touched."""
        states = [(x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in _map_on_threads(os.stat, self.files)]
        return cache.digest(self.rows_digest, self.files, states)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the content alone. Of a media file over 1 MiB, it covers the size and 1 MiB of samples."""
        key = cache.digest("fingerprint", self.stamp)
        if not (fingerprint := cache.load(key)):
            fingerprint = cache.digest(self.rows_digest, *_map_on_threads(file_digest, self.files))
            cache.store(key, fingerprint)
        return fingerprint


def fingerprint_rows(rows: Rows) -> str:
    """Return a hash of the rows' content and of their media files' sizes. It is the same in any folder."""
    read = partial(read_row, media_rules=MediaRules({"image", "video", "audio"}, media_first=True))
    inventory = Inventory.take(rows, read, cache.digest(rows.entries, rows.columns))
    return cache.digest(inventory.rows_digest, list(_map_on_threads(os.path.getsize, inventory.files)))


class _Listing(NamedTuple):
    digest: str
    files: list[str]  # once for each use
    has_media: bool
    has_bad_rows: bool


def _list(rows: Rows, read: Reader, indices: range) -> _Listing:
    content = hashlib.sha256()
    files: list[str] = []
    has_media = has_bad_rows = False
    for index in indices:
        text = ""
        try:
            row = rows[index]
            if isinstance(row.cut, Piece):  # it has a hash of its text, which is not to be read once for each piece
                content.update(dumps(list(row.cut)).encode() + b"\n")
                continue
            text = dumps(row.fields, default=_stand_in)
            for part in read(row).media:
                has_media = True
                for file in media_files(part):
                    files.append(os.path.abspath(file))
                    if os.path.isabs(file):  # as `datasets` writes paths, which then change when the data are moved
                        text = text.replace(dumps(file), "")
        except (ValueError, RecursionError):  # which the survey reports
            has_bad_rows = True
        content.update(text.encode() + b"\n")
    return _Listing(content.hexdigest(), files, has_media, has_bad_rows)


def _stand_in(value: object) -> str:
    """Return text for what a row holds and JSON does not: the bytes of media, dates, images and the like."""
    if isinstance(value, bytes):
        return _sampled_digest(BytesIO(value))
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))  # an object's address differs in each process


def file_digest(path: str) -> str:
    """Return a hash of a file's size and of samples of its bytes."""
    with open(path, "rb") as file:
        return _sampled_digest(file)


def _sampled_digest(file: BinaryIO) -> str:
    size = file.seek(0, os.SEEK_END)
    content = hashlib.sha256(str(size).encode())
    if size <= NUM_SAMPLES * SAMPLE_BYTES:
        file.seek(0)
        content.update(file.read())
    else:
        for sample in range(NUM_SAMPLES):
            file.seek((size - SAMPLE_BYTES) * sample // (NUM_SAMPLES - 1))
            content.update(file.read(SAMPLE_BYTES))
    return content.hexdigest()


def _map_on_threads(function: Callable[[str], Result], files: list[str]) -> Iterator[Result]:
    with ThreadPoolExecutor(_THREADS) as pool:
        batches = in_spans(range(len(files)), 64)
        for results in pool.map(lambda batch: [function(files[i]) for i in batch], batches):
            yield from results
