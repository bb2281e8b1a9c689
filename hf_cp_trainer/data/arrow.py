"""The rows of a `datasets.Dataset`, read from its Arrow table so that no media are decoded or copied."""

import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_cp_trainer.data.conversation import Row
from hf_cp_trainer.data.folders import is_saved
from hf_cp_trainer.data.json_text import loads
from hf_cp_trainer.errors import summarize

_ARGUMENT_KEYS = ("arguments", "input", "args")  # of a tool call


class ArrowRows:
    """The rows of a data set, as they were written.

    Arrow gives each object the keys of all the others, as nulls, and each key one type. Both are undone here.

    Args:
        dataset: The rows.
        name: For messages.
        places: Which of them to read, if not all.
        split: Of a data set that has several.
    """

    def __init__(
        self, dataset: datasets.Dataset, name: str, places: Sequence[int] | None = None, split: str = ""
    ) -> None:
        self._places = range(len(dataset)) if places is None else places
        self.name = name
        self.files = [os.path.realpath(name)]
        self._origin = self.files[0] + split
        self.notes: list[str] = []
        self._is_transformed = dataset.format["type"] == "custom"
        self._dataset = dataset if self._is_transformed else dataset.with_format("arrow")
        self._has_fractions: dict[tuple[str, ...], bool] = {}

    @classmethod
    def of_file(cls, path: Path) -> "ArrowRows":
        """Read a Parquet or Arrow file, without its empty rows."""
        with _named_in_errors(str(path)):
            read = datasets.Dataset.from_file if path.suffix.lower() == ".arrow" else datasets.Dataset.from_parquet
            dataset = read(str(path))
            return cls(dataset, str(path), _filled_rows(dataset.data.table))

    @classmethod
    def load(cls, name: str, config: str | None, split: str, streamed_rows: int | None) -> "ArrowRows":
        """Read from the hub, or from a folder that `datasets` knows how to read."""
        with _named_in_errors(name):
            if is_saved(Path(name)):
                saved = datasets.load_from_disk(name)
                return cls(saved[split], name, split=split) if isinstance(saved, dict) else cls(saved, name)
            loaded = datasets.load_dataset(name, config, split=split, streaming=bool(streamed_rows))
            if streamed_rows:
                first = (loaded.decode(False) if loaded.features else loaded).take(streamed_rows)
                loaded = datasets.Dataset.from_generator(first.__iter__, features=first.features)
            return cls(loaded, name, split=f"{config} {split}")

    @staticmethod
    def files_of(folder: Path, config: str | None) -> dict[str, list[Path]]:
        """Return the files that `datasets` chooses in a folder, by their split. It chooses none in a saved data set."""
        if is_saved(folder):
            return {}
        with _named_in_errors(str(folder)):
            splits = datasets.load_dataset_builder(str(folder), config).config.data_files or {}
        return {str(split): list(map(Path, files)) for split, files in splits.items()}

    @staticmethod
    def splits(name: str, config: str | None) -> list[str]:
        """Return the splits of a hub data set, or of a folder that `datasets` knows how to read."""
        with _named_in_errors(name):
            if is_saved(Path(name)):
                saved = datasets.load_from_disk(name)
                return list(saved) if isinstance(saved, dict) else []
            builder = datasets.load_dataset_builder(name, config)
            return list(map(str, builder.config.data_files or builder.info.splits or ()))

    @property
    def stamp(self) -> object:
        """The sizes and times of the table's files, or a new value each time if it is only in memory."""
        files = [Path(file["filename"]) for file in self._dataset.cache_files]
        return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files] or uuid.uuid4().hex

    def __len__(self) -> int:
        return len(self._places)

    def where(self, index: int) -> str:
        return f"Row {self._places[index] + 1} of {self.name}"

    def origin(self, index: int) -> tuple[str, int]:
        return self._origin, self._places[index]

    def fields(self, index: int) -> object:
        row = self._dataset[self._places[index]]
        if self._is_transformed:
            return _without_nulls(row)
        with Row(row, self.where(index)).named_in_errors():
            return self._as_written(row.to_pylist()[0], pa.struct(row.schema), ())

    def _as_written(self, value: Any, kind: pa.DataType, path: tuple[str, ...]) -> Any:
        """Return a value of this type without what Arrow added. `path` has the keys from its column down to it."""
        is_argument = any(key in _ARGUMENT_KEYS for key in path[1:])
        if value is None:
            return None
        if getattr(kind, "extension_name", None) == "arrow.json":
            return loads(value)
        if pa.types.is_map(kind):
            return dict(value)
        if pa.types.is_struct(kind):
            # A key that is null in all rows was written so, unless other keys show that this object was padded.
            nulls = [field for field in kind if value[field.name] is None]
            keeps_nulls = is_argument and all(pa.types.is_null(field.type) for field in nulls)
            fields = [field for field in kind if keeps_nulls or value[field.name] is not None]
            return {
                field.name: self._as_written(value[field.name], field.type, (*path, field.name)) for field in fields
            }
        if isinstance(value, list) and hasattr(kind, "value_field"):
            return [self._as_written(item, kind.value_type, path) for item in value]
        if is_argument and isinstance(value, float) and value.is_integer() and self._was_widened(path):
            return int(value)
        return value

    def _was_widened(self, path: tuple[str, ...]) -> bool:
        """Whether a key has fractions in some row, which turn the whole numbers of the others into floats."""
        if path not in self._has_fractions:
            values = _flat(self._dataset.data.column(path[0]))
            for key in path[1:]:
                values = _flat(pc.struct_field(values, [key]))
            self._has_fractions[path] = bool(pc.any(pc.not_equal(values, pc.floor(values))).as_py())
        return self._has_fractions[path]


def _filled_rows(table: pa.Table) -> list[int] | None:
    """Return the rows that have any value, or `None` if all do."""
    is_filled = np.zeros(len(table), bool)
    for column in table.columns:
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            has_value = pc.greater(pc.binary_length(column), 0)
        elif hasattr(column.type, "value_field"):
            has_value = pc.greater(pc.list_value_length(column), 0)
        else:
            has_value = pc.invert(pc.is_null(column, nan_is_null=True))
        is_filled |= has_value.fill_null(False).to_numpy()
        if is_filled.all():
            return None
    return np.flatnonzero(is_filled).tolist()


def _flat(values: pa.ChunkedArray) -> pa.ChunkedArray:
    while hasattr(values.type, "value_field"):
        values = pc.list_flatten(values)
    return values


def _without_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


@contextmanager
def _named_in_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each format and the hub have their own classes
        cause = summarize(error.__cause__ or error)
        raise ValueError(f"Cannot read {name}. {cause} Check the name, the split and the file.") from error
