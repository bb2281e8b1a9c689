"""Opening what a name stands for: a file, a folder's files or a data set of the hub."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from hf_cp_trainer.data.documents import DOCUMENT_FILES, Documents, is_document
from hf_cp_trainer.data.fields import Columns
from hf_cp_trainer.data.folders import ARROW_FILES, DATA_FILES, choose_files, splits_of, usual_split
from hf_cp_trainer.data.text_files import TextFile, format_of

if TYPE_CHECKING:
    from datasets import Dataset

    from hf_cp_trainer.data.arrow import ArrowRows


class Source(Protocol):
    """A file, a folder's documents or a data set.

    Attributes:
        files: The real paths of its files, or the name of a data set.
        notes: What was passed over in it, for the summary.
    """

    files: list[str]
    notes: list[str]

    @property
    def stamp(self) -> object:
        """What changes whenever the rows do, and is known without reading them again."""

    def __len__(self) -> int: ...

    def where(self, index: int) -> str:
        """Return a row's name in messages."""

    def origin(self, index: int) -> tuple[str, int]:
        """Return a row's file and its place in that, which are the same under any name of the file."""

    def fields(self, index: int) -> object:
        """Return a row as it was stored. Raises `RowError` if it cannot be parsed."""


class Located(NamedTuple):
    """A source, and the folders that the paths of its media start from."""

    source: Source
    folders: tuple[Path, ...]


def open_sources(
    name: str, config: str | None, split: str, streamed_rows: int | None, columns: Columns
) -> tuple[list[Located], list[Path]]:
    """Return the sources of a file, a folder or a hub name, and the files of a folder that are not read."""
    path = Path(name).expanduser()
    if path.is_file():
        source = (
            Located(Documents([path]), (path.parent,)) if is_document(path) else _open_file(path, path.parent, columns)
        )
        return [source], []
    if not path.is_dir():
        _check_is_hub_name(name)
        return [Located(_arrow_rows().load(name, config, split, streamed_rows), (Path(),))], []
    files, left_out = choose_files(path, split) if config is None else ([], [])
    if not files:
        return _open_with_datasets(path, config, split, streamed_rows, left_out)
    documents = [file for file in files if format_of(file) in DOCUMENT_FILES]
    sources = [Located(Documents(documents, streamed_rows), (path,))] if documents else []
    num_rows = sum(len(source) for source, _ in sources)
    for file in files:
        if streamed_rows and num_rows >= streamed_rows:
            break
        if format_of(file) in DATA_FILES:
            sources.append(_open_file(file, path, columns))
            num_rows += len(sources[-1].source)
    return sources, left_out


def find_split(name: str, config: str | None, wanted: Sequence[str]) -> str | None:
    """Return the first of the `wanted` splits that a folder or a hub name has, under its own name, such as `dev`."""
    path = Path(name).expanduser()
    if path.is_file():
        return None
    if not path.is_dir():
        _check_is_hub_name(name)
        splits = _arrow_rows().splits(name, config)
    else:
        splits = (splits_of(path) if config is None else []) or _arrow_rows().splits(str(path), config)
    return next((split for usual in wanted for split in splits if usual_split(split) == usual), None)


def in_memory(rows: "Dataset | Sequence[object]", name: str) -> Source:
    """Return the source of a `datasets.Dataset` or a list."""
    if hasattr(rows, "features"):
        return _arrow_rows()(rows, name)
    return _Listed(rows, name)


def _check_is_hub_name(name: str) -> None:
    path = Path(name).expanduser()
    if format_of(path) in (*DATA_FILES, *DOCUMENT_FILES) or name.startswith(("/", ".", "~")):
        raise ValueError(f"There is no file {path}. Give a data file, a folder or a hub name.")


def _open_file(file: Path, folder: Path, columns: Columns) -> Located:
    """Open a file of `folder`. A text file's media are beside it, and those of Arrow's shards are in that folder."""
    if format_of(file) in ARROW_FILES:
        return Located(_arrow_rows().of_file(file), (folder,))
    return Located(TextFile(file, [*columns.renamed, *columns.ignored]), (file.parent,))


def _open_with_datasets(
    folder: Path, config: str | None, split: str, streamed_rows: int | None, listed: list[Path]
) -> tuple[list[Located], list[Path]]:
    """Open the files that `datasets` chooses in a folder. Also return those of the `listed` that are in no split."""
    by_split = _arrow_rows().files_of(folder, config)
    chosen = [file for files in by_split.values() for file in files]
    source: Source
    if chosen and all(format_of(file) in DOCUMENT_FILES for file in chosen):  # `datasets` would make a row of each line
        if split not in by_split:
            raise ValueError(f"{folder} has no split {split}. Give one of these: {', '.join(by_split)}.")
        source = Documents(by_split[split], streamed_rows)
    else:
        source = _arrow_rows().load(str(folder), config, split, streamed_rows)
    taken = {file.resolve() for file in chosen}
    return [Located(source, (folder,))], [file for file in listed if (folder / file).resolve() not in taken]


def _arrow_rows() -> "type[ArrowRows]":
    """Import `datasets` only for the sources that need it."""
    from hf_cp_trainer.data.arrow import ArrowRows

    return ArrowRows


@dataclass
class _Listed:
    rows: Sequence[object]
    name: str
    files: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def stamp(self) -> object:
        return uuid.uuid4().hex

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, index: int) -> str:
        return f"Row {index + 1} of {self.name}"

    def origin(self, index: int) -> tuple[str, int]:
        return self.name, index

    def fields(self, index: int) -> object:
        return self.rows[index]
