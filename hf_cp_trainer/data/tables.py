"""The rows of a CSV file. Every cell stays text, so that "NA" and "007" do not change."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import chain, dropwhile, islice

from hf_cp_trainer.data.conversation import RowError
from hf_cp_trainer.data.fields import normal
from hf_cp_trainer.data.json_files import MAX_ROW_BYTES, TOO_LONG
from hf_cp_trainer.data.layouts import COLUMNS

HEADER_LINES = 30  # among which the header is looked for
_HEADER_CHARACTERS = 10_000  # of a line, among which names are looked for
_SEPARATORS = ",;\t|"
_USUAL_NAMES = (*COLUMNS, "question", "answer", "context", "id")


def read_table(
    lines: Iterator[str], names: Collection[str], file: str, usual_separator: str
) -> tuple[int, Iterator[dict[str, str] | str]]:
    """Return how many lines with text lie above the header, and the rows. A broken row is given as its fault.

    Args:
        lines: With their line endings.
        names: Column names by which the header is known, besides the usual ones.
        file: For messages.
        usual_separator: For a header that shows none, since it has one column.
    """
    first_lines = [line.lstrip("\ufeff") for line in islice(dropwhile(_is_blank, lines), HEADER_LINES)]
    known = {*_USUAL_NAMES, *names}
    filled = [number for number, line in enumerate(first_lines) if not _is_blank(line)]
    if not filled:
        return 0, iter(())
    header = max(filled, key=lambda number: _count_names(first_lines[number], known, _SEPARATORS))
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    unified = (re.sub(r"\r\n?\Z", "\n", line) for line in chain(first_lines[header:], lines))
    separator, is_spaced = _separator(first_lines[header], known) or (usual_separator, False)
    cells = csv.reader(unified, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    return filled.index(header), _rows(cells, separator, file)


def _is_blank(line: str) -> bool:
    return not line.strip(f'{_SEPARATORS}"\ufeff \r\n')


def _count_names(line: str, known: Collection[str], separators: str) -> int:
    """Count the known column names that the line has between these separators."""
    cells = re.split(f"[{separators}]", line[:_HEADER_CHARACTERS])
    return len({normal(cell.strip("\"' \r\n")) for cell in cells}.intersection(known))


def _separator(header: str, known: Collection[str]) -> tuple[str, bool] | None:
    """Return the header's separator, and whether a space follows each. Otherwise a space that opens a cell is text."""
    counts = {separator: _count_names(header, known, separator) for separator in _SEPARATORS}
    likeliest = "".join(separator for separator, count in counts.items() if count == max(counts.values()))
    try:
        dialect = csv.Sniffer().sniff(header[:_HEADER_CHARACTERS].replace('"', ""), likeliest)
    except csv.Error:  # it has one column
        return None
    return dialect.delimiter, dialect.skipinitialspace


def _rows(lines: Iterator[list[str]], separator: str, file: str) -> Iterator[dict[str, str] | str]:
    number = 1
    try:
        names = next(lines)
        header = [normal(name) for name in names]
        if len({*header} - {""}) < len(header) - header.count(""):
            raise RowError(f"{file} has two columns of one name. Rename one in its header.")
        for cells in lines:
            repeats_header = len(names) > 1 and [cell.lstrip("\ufeff") for cell in cells] == names  # as in joined files
            if repeats_header or not any(map(str.strip, cells)):
                continue
            if any(header[len(cells) :]) or any(map(str.strip, cells[len(header) :])):
                yield (
                    f"it has {len(cells)} cells for {len(header)} column(s). Name the columns in a header, and quote "
                    f"each cell that holds {separator!r}."
                )
            else:
                named = enumerate(zip(header, cells, strict=False), 1)
                yield {name or f"column_{place}": cell for place, (name, cell) in named if name or cell.strip()}
            number += 1
    except csv.Error as error:
        cause = f"it is not CSV: {error}. Quote the cell, and double its own quotes."
        raise RowError(f"Row {number} of {file}: {TOO_LONG if 'field limit' in str(error) else cause}") from None
