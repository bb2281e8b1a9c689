"""What a data set consists of: its rows' content, and the media files that they name."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from io import BytesIO
from typing import BinaryIO, TypeVar

from hf_cp_trainer.data import cache
from hf_cp_trainer.data.conversation import Conversation, PlainText, Row
from hf_cp_trainer.data.decoding import is_url
from hf_cp_trainer.data.files import Rows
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
        rows_digest: A hash of the rows' fields.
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
        self = cls(
            rows_digest=cache.digest(*(part.rows_digest for part, _ in parts)),
            files=list(dict.fromkeys(file for part, _ in parts for file in part.files)),
            has_media=any(part.has_media for part, _ in parts),
        )
        if all(is_whole for _, is_whole in parts):  # a bad row may name a file that is there the next time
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
            fingerprint = cache.digest(self.rows_digest, *_map_on_threads(_file_digest, self.files))
            cache.store(key, fingerprint)
        return fingerprint


def _list(rows: Rows, read: Reader, indices: range) -> tuple[Inventory, bool]:
    """Return the inventory of some rows, and whether all could be read."""
    content = hashlib.sha256()
    items: list[object] = []
    is_whole = True
    for index in indices:
        try:
            row = rows[index]
            content.update(json.dumps(row.fields, default=_stand_in).encode())
            if isinstance(conversation := read(row), Conversation):
                items += (part[part["type"]] for part in conversation.media)
        except (ValueError, RecursionError):  # which the survey reports
            is_whole = False
    leaves = (leaf for item in items for leaf in (item if isinstance(item, list) else [item]))
    files = [os.path.abspath(leaf) for leaf in leaves if isinstance(leaf, str) and not is_url(leaf)]
    return Inventory(content.hexdigest(), list(dict.fromkeys(files)), bool(items)), is_whole


def _stand_in(value: object) -> str:
    """For what Arrow holds and JSON does not: the bytes of media, dates and the like."""
    return _sampled_digest(BytesIO(value)) if isinstance(value, bytes) else str(value)


def _file_digest(path: str) -> str:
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
