"""Dividing a JSON or JSON Lines file into its rows, without holding it whole."""

from collections.abc import Callable, Iterator
from typing import IO, Any

from hf_cp_trainer.data.conversation import RowError
from hf_cp_trainer.data.json_text import TOO_DEEP

MAX_ROW_BYTES = 2**27
TOO_LONG = f"it is longer than the limit of {MAX_ROW_BYTES // 2**20} MiB. Split it, or keep its media in files."
NOT_UTF8 = "it is not UTF-8. Save the file as UTF-8."
BLANK = "\ufeff \t\r\n"  # files that were joined have a byte-order mark each
BLOCK = 2**16  # characters


def read_objects(text: IO[str]) -> Iterator[tuple[int, int, str | None]]:
    """Yield each row's first line, its offset in UTF-8 and its text, which is `None` if it is too long.

    If the first line is a whole object, each line is a row. Otherwise objects span lines, and one starts at each
    opening brace that cannot belong to the one before.
    """
    lines: list[str] = []
    first_line = start = offset = 0
    spans_lines = None
    last = ""  # the last character that is no blank
    for number, (line, size) in enumerate(_lines(text), 1):
        if content := line.strip(BLANK):
            if spans_lines is None:
                spans_lines = content.startswith("{") and not content.endswith("}") and size <= MAX_ROW_BYTES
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
    """Call `add` with the number and the JSON of each object of an array, which is never held whole."""
    import rapidjson

    numbers = rapidjson.NM_DECIMAL | rapidjson.NM_NAN

    class Array(rapidjson.Decoder):
        count = 0  # of its rows so far
        depth = 0
        unfinished = 0  # characters since the last row's end

        def read(self, size: int) -> str:
            block = text.read(size)
            if self.count == self.unfinished == 0:
                block = block.lstrip("\ufeff")
            self.unfinished += len(block)
            if self.unfinished > MAX_ROW_BYTES:
                raise ValueError(TOO_LONG)
            return block

        def start_object(self) -> dict[str, Any]:
            self.depth += 1
            return {}

        def end_object(self, fields: dict[str, Any]) -> dict[str, Any] | None:
            self.depth -= 1
            if self.depth:
                return fields
            self.count += 1
            self.unfinished = 0
            add(self.count, rapidjson.dumps(fields, number_mode=numbers, ensure_ascii=False))
            return None

    rows = Array(number_mode=numbers)
    try:
        rest = rows(rows, chunk_size=BLOCK)  # type: ignore[arg-type]
    except (ValueError, RecursionError) as error:
        causes = {UnicodeEncodeError: NOT_UTF8, RecursionError: TOO_DEEP, ValueError: str(error)}
        cause = causes.get(type(error), f"it is not JSON. {error} Write one array of objects.")
        raise RowError(f"Row {rows.count + 1} of {name}: {cause}") from None
    for number, item in enumerate(rest, 1):
        if item is not None:
            raise RowError(f"Row {number} of {name}: it is no JSON object. Write each row as one, with `messages`.")
