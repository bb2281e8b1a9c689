"""Reading rows from a file, a folder or the hub, without holding them in memory."""

import copy
import csv
import json
import re
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from hf_cp_trainer.data.conversation import Row, RowError

_TABLES = {".csv": ",", ".tsv": "\t"}
_BLOCK = 2**20  # characters


@dataclass(frozen=True)
class Rows(Sequence):
    """Some rows of a source, each with its number there."""

    source: Any
    name: str
    folder: Path
    indices: Sequence[int]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return replace(self, indices=self.indices[index])
        index = self.indices[index]
        number = self.source.numbers[index] if isinstance(self.source, _JsonRows) else index + 1
        return Row(self.source[index], f"Row {number} of {self.name}", self.folder)

    def select(self, indices: Sequence[int]) -> "Rows":
        return replace(self, indices=[self.indices[index] for index in indices])


def read_chats(
    data: Any,
    *,
    config: str | None = None,
    split: str = "train",
    streamed_rows: int | None = None,
    media_dir: Any = None,
) -> Rows:
    """Return a data set of rows for `ChatCollator`.

    Args:
        data: A JSON, JSON Lines, Parquet or CSV file, a folder, a hub name, or a list of rows.
        config: The data set's configuration, for a hub name or a folder.
        split: Its split.
        streamed_rows: Stream this many of its rows, and download no others.
        media_dir: What the paths of media start from, if not from the file's folder.
    """
    if not isinstance(data, str | Path):
        return Rows(data, "the data", Path(media_dir or ""), range(len(data)))
    path = Path(data).expanduser()
    if path.is_file() and path.suffix.lower() not in (".parquet", *_TABLES):
        source: Any = _JsonRows(path)
    elif path.exists() or (
        path.suffix.lower() not in (".json", ".jsonl", ".parquet", *_TABLES) and not path.is_absolute()
    ):
        source = _ArrowRows(_load_dataset(str(data), path, config, split, streamed_rows))
    else:
        raise ValueError(f"There is no file {path}. Give a data file, a folder or a hub name.")
    if not len(source):
        raise ValueError(f"{data} has no rows.")
    folder = media_dir or (path.parent if path.is_file() else path if path.is_dir() else "")
    return Rows(source, str(data), Path(folder), range(len(source)))


class _JsonRows:
    """The rows of JSON Lines, or of one JSON array, in a temporary file of their own. A row's number is its line."""

    def __init__(self, path: Path) -> None:
        self.numbers, self._ends = array("q"), array("q", [0])
        self._folder: Any = tempfile.TemporaryDirectory(prefix="hf_cp_rows_")
        self._file = Path(self._folder.name, "rows")
        with path.open("rb") as start:
            encoding = json.detect_encoding(start.read(4))
        with path.open(encoding=encoding, errors="surrogateescape") as text, self._file.open("wb") as rows:
            is_array = text.read(_BLOCK).lstrip().startswith("[")
            text.seek(0)
            for number, row in _array(text, path) if is_array else _lines(text, path):
                try:
                    self._ends.append(self._ends[-1] + rows.write(json.dumps(row, ensure_ascii=False).encode()))
                except UnicodeError:
                    raise RowError(f"Row {number} of {path} is not valid Unicode. Save the file as UTF-8.") from None
                self.numbers.append(number)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_folder": None}  # a worker process must not delete it

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> Any:
        with self._file.open("rb") as rows:
            rows.seek(self._ends[index])
            return json.loads(rows.read(self._ends[index + 1] - self._ends[index]))


def _lines(text: IO[str], path: Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(text, 1):
        try:
            if line := line.lstrip("\ufeff").strip():  # files that were joined have a byte-order mark each
                yield number, json.loads(line)
        except json.JSONDecodeError as error:
            raise RowError(
                f"Row {number} of {path} is not JSON: {error.msg} at column {error.colno}. Write one JSON object on "
                "each line, or one array of them."
            ) from None


def _array(text: IO[str], path: Path) -> Iterator[tuple[int, Any]]:
    buffer, start, number = text.read(_BLOCK).lstrip()[1:], 0, 1
    decode, gap = json.JSONDecoder().raw_decode, re.compile(r"[\s,]*")
    while True:
        start = gap.match(buffer, start).end()  # type: ignore[union-attr]
        if buffer.startswith("]", start):
            if (buffer[start + 1 :] + text.read(_BLOCK)).strip():
                raise RowError(f"Row {number} of {path} comes after the array's end. Write one array of objects.")
            return
        try:
            row, start = decode(buffer, start)
        except json.JSONDecodeError as error:
            is_cut = len(buffer) - error.pos < 16 or error.msg.startswith("Unterminated")
            if not (more := text.read(max(_BLOCK, len(buffer) - start)) if is_cut else ""):
                raise RowError(f"Row {number} of {path} is not JSON: {error.msg}. Mend it.") from None
            buffer, start = buffer[start:] + more, 0
        else:
            yield number, row
            number += 1


class _ArrowRows:
    """Arrow gives each object the keys of all the others, as nulls. Media stay undecoded."""

    def __init__(self, dataset: Any) -> None:
        features = copy.deepcopy(dataset.features)
        _turn_decoding_off(features)
        self.dataset = dataset if features == dataset.features else dataset.cast(features)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return _without_nulls(self.dataset[index])


def _load_dataset(name: str, path: Path, config: str | None, split: str, streamed_rows: int | None) -> Any:
    import datasets

    try:
        if delimiter := _TABLES.get(path.suffix.lower()) if path.is_file() else None:
            with path.open(encoding="utf-8-sig", newline="") as table:
                columns = next(filter(any, csv.reader(table, delimiter=delimiter)), [])
            texts = datasets.Features(
                dict.fromkeys(columns, datasets.Value("string"))
            )  # or "NA" and "007" would change
            options = {"sep": delimiter, "encoding": "utf-8-sig", "na_filter": False, "index_col": False}
            return datasets.Dataset.from_csv(str(path), features=texts, **options)
        if path.is_file():
            return datasets.Dataset.from_parquet(str(path))
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            saved = datasets.load_from_disk(str(path))
            return saved[split] if isinstance(saved, dict) else saved
        loaded = datasets.load_dataset(name, config, split=split, streaming=bool(streamed_rows))
        if not streamed_rows:
            return loaded
        first = (loaded.decode(False) if loaded.features else loaded).take(streamed_rows)
        return datasets.Dataset.from_generator(first.__iter__, features=first.features)
    except Exception as error:  # each format and the hub have their own classes
        raise ValueError(
            f"Cannot read {name}: {error.__cause__ or error}. Check the name, the split and the file."
        ) from error


def _turn_decoding_off(feature: Any) -> None:
    if type(feature).__name__ in ("Image", "Video", "Audio"):
        feature.decode = False
    inner = feature.values() if isinstance(feature, dict) else [feature.feature] if hasattr(feature, "feature") else ()
    for part in inner:
        _turn_decoding_off(part)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
