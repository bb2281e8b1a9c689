"""Dividing a JSON or JSON Lines file into its rows, without holding it whole."""

import json
from collections.abc import Callable, Iterator
from typing import IO

from hf_cp_trainer.data.conversation import RowError
from hf_cp_trainer.data.json_text import TOO_DEEP

MAX_ROW_BYTES = 2**27
TOO_LONG = f"it is longer than the limit of {MAX_ROW_BYTES // 2**20} MiB. Split it, or keep its media in files."
NOT_UTF8 = "it is not UTF-8. Save the file as UTF-8."
BLANK = "\ufeff \t\r\n"  # files that were joined have a byte-order mark each
BLOCK = 2**16  # characters


def read_objects(text: IO[str]) -> Iterator[tuple[int, int, str | None]]:
    """Yield each row's first line, its offset in UTF-8 and its text, which is `None` if it is too long.

    Each line is a row, until the first row or a lone opening brace shows that objects span lines. From then on, a row
    starts at each opening brace that cannot belong to the row before.
    """
    lines: list[str] = []
    first_line = 0
    start = 0
    offset = 0
    spans_lines = False
    last = ""  # the last character that is no blank
    for number, (line, size) in enumerate(_lines(text), 1):
        if content := line.strip(BLANK):
            if content == "{" or (not first_line and size <= MAX_ROW_BYTES and _is_unfinished(content)):
                spans_lines = True
            if not spans_lines or (content.startswith("{") and last not in ("[", ",", ":")):
                if lines:
                    yield first_line, start, "".join(lines) if offset - start <= MAX_ROW_BYTES else None
                lines = []
                first_line = number
                start = offset
            last = content[-1]
        if first_line and offset - start <= MAX_ROW_BYTES:
            lines.append(line)
        offset += size
    if lines:
        yield first_line, start, "".join(lines) if offset - start <= MAX_ROW_BYTES else None


def _is_unfinished(line: str) -> bool:
    """Whether the line opens an object that it does not close."""
    return line.startswith("{") and (not line.endswith("}") or line.count("{") > line.count("}"))


def _lines(text: IO[str]) -> Iterator[tuple[str, int]]:
    """Yield each line with its size in UTF-8. Of one that is too long for a row, only the start is kept."""
    while line := text.readline(MAX_ROW_BYTES + 1):
        size = len(line.encode(errors="replace"))  # a byte that is no UTF-8 stays one byte
        if size > MAX_ROW_BYTES:
            rest = line[-1]
            line = line[:BLOCK]
            while not rest.endswith(("\n", "\r")) and (rest := text.readline(BLOCK)):
                size += len(rest.encode(errors="replace"))
        yield line, size


def read_array(text: IO[str], add: Callable[[int, str], None], name: str) -> None:
    """Call `add` with the number and the JSON of each object of an array, which is never held whole.

    RapidJSON streams the array, and tells when an object has ended. The object's JSON is then taken from the file's
    own text, since RapidJSON would write 1e-05 as 0.00001.
    """
    import rapidjson

    unread = _UnreadText(text)

    class Array(rapidjson.Decoder):
        count = 0  # of its rows so far
        depth = 0

        def start_object(self) -> dict[str, object]:
            self.depth += 1
            return {}

        def end_object(self, fields: dict[str, object]) -> None:
            self.depth -= 1
            if self.depth == 0:
                row = unread.take_object()
                self.count += 1
                add(self.count, row)

    rows = Array(number_mode=rapidjson.NM_DECIMAL | rapidjson.NM_NAN)
    try:
        items = rows(unread, chunk_size=BLOCK)  # type: ignore[arg-type]
    except (ValueError, RecursionError) as error:
        causes = {UnicodeEncodeError: NOT_UTF8, RecursionError: TOO_DEEP, ValueError: str(error)}
        cause = causes.get(type(error), f"it is not JSON. {error} Write one array of objects.")
        raise RowError(f"Row {rows.count + 1} of {name}: {cause}") from None
    for number, item in enumerate(items, 1):
        if item is not None:  # as `end_object` has made each object
            raise RowError(f"Row {number} of {name}: it is no JSON object. Write each row as one, with `messages`.")


class _UnreadText:
    """A file for a parser to read, which keeps the text that has not been taken as a row yet."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._text = ""
        self._place = 0  # in `_text`, after the last row
        self._blocks: list[str] = []  # that were read since that row ended
        self._size = 0  # of those blocks
        self._decoder = json.JSONDecoder()

    def read(self, size: int) -> str:
        block = self._file.read(size)
        if not self._text and not self._blocks:
            block = block.lstrip("\ufeff")
        self._blocks.append(block)
        self._size += len(block)
        if self._size > MAX_ROW_BYTES:
            raise ValueError(TOO_LONG)
        return block

    def take_object(self) -> str:
        """Return the text of the next object, which the parser has read to its end."""
        if self._blocks:
            self._text = "".join([self._text[self._place :], *self._blocks])
            self._place = 0
            self._blocks = []
            self._size = 0
        start = self._text.index("{", self._place)
        _, self._place = self._decoder.raw_decode(self._text, start)
        return self._text[start : self._place]
