"""Reading and checking conversations. A bad row gets an error that gives its number and the cause."""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

MEDIA = ("image", "video", "audio")
ROLES = ("system", "user", "assistant", "tool")


@dataclass
class Rows:
    """Gives each row as `where` it comes from and its `messages`, with all parts spelled out and the media in place."""

    rows: Any
    source: str
    folder: Path = Path()  # what relative paths start from
    numbers: Sequence[int] = ()  # of each row in the source; for a file, its line
    indices: range | None = None

    def __post_init__(self) -> None:
        self.indices = range(len(self.rows)) if self.indices is None else self.indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = self.indices[index]
        where = f"Row {self.numbers[index] if self.numbers else index + 1} of {self.source}"
        try:
            return {"where": where, "messages": _messages(self.rows[index], self.folder)}
        except (ValueError, OSError) as error:
            raise ValueError(f"{where}: {error}") from None

    def split(self, at: int) -> tuple["Rows", "Rows"]:
        return replace(self, indices=self.indices[:at]), replace(self, indices=self.indices[at:])


def load(name: str, config: str | None = None, split: str = "train") -> Rows:
    """A file is checked whole, before training. A data set's rows are checked as they are read."""
    path = Path(name)
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or (path.is_file() and path.suffix != ".parquet"):
        rows = _read_lines(path)
        for index in range(len(rows)):
            rows[index]
        return rows
    import datasets

    if path.is_file():
        return Rows(datasets.Dataset.from_parquet(name), name, path.parent)
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        saved = datasets.load_from_disk(name)
        return Rows(saved[split] if isinstance(saved, dict) else saved, name, path)
    return Rows(datasets.load_dataset(name, config, split=split), name, path if path.is_dir() else Path())


def _read_lines(path: Path) -> Rows:
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"Row {line} of {path} is not UTF-8. Save the file as UTF-8.") from None
    is_array = text.lstrip().startswith("[")
    lines = [text] if is_array else text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    rows = {}
    for number, line in enumerate(lines, 1):
        try:
            rows |= {number: json.loads(line)} if line.strip() else {}
        except json.JSONDecodeError as error:
            raise ValueError(
                f"Row {number + error.lineno - 1} of {path} is not JSON: {error.msg} at column {error.colno}. "
                "Write one JSON object on each line."
            ) from None
    if not (found := rows[1] if is_array else list(rows.values())):
        raise ValueError(f"{path} has no rows.")
    return Rows(found, str(path), path.parent, () if is_array else list(rows))


def _messages(row: Any, folder: Path) -> list[dict[str, Any]]:
    if not isinstance(row, dict) or not isinstance(row.get("messages"), list):
        raise ValueError('it needs a "messages" list.')
    spare = {}  # media in columns of their own, for the parts that name none
    for kind in MEDIA:
        column = next((row[key] for key in (f"{kind}s", kind) if row.get(key) is not None), [])
        spare[kind] = list(column) if isinstance(column, list) else [column]
    messages = []
    for number, message in enumerate(row["messages"], 1):
        if not isinstance(message, dict) or message.get("role") not in ROLES:
            raise ValueError(f'message {number} needs a "role", one of {", ".join(ROLES)}.')
        content = message.get("content")
        if not isinstance(content, str | list):
            raise ValueError(f'message {number} needs a "content": a string, or a list of parts.')
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        messages.append({"role": message["role"], "content": [_part(part, spare, folder) for part in parts]})
    if not any(p.get("text", "").strip() for m in messages if m["role"] == "assistant" for p in m["content"]):
        raise ValueError("it has no assistant text to learn from.")
    for kind, items in spare.items():
        if items and any(part["type"] == kind for message in messages for part in message["content"]):
            raise ValueError(f'its "{kind}s" column has {len(items)} more than its messages have places for.')
        if items:  # with no place marked, they open the first question
            first = next((message for message in messages if message["role"] == "user"), messages[0])
            first["content"][:0] = [{"type": kind, kind: _medium(kind, item, folder)} for item in items]
    return messages


def _part(part: Any, spare: dict[str, list], folder: Path) -> dict[str, Any]:
    kind = str(part.get("type")).removesuffix("_url") if isinstance(part, dict) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if kind not in MEDIA:
        raise ValueError(f'the part {part!r:.60} needs a "type" (text, image, video or audio), and text needs "text".')
    item = next((part[key] for key in (kind, "path", "url", f"{kind}_url") if part.get(key) is not None), None)
    if item is None and not spare[kind]:
        raise ValueError(f'one of its {kind} parts has no "path", and no item of the "{kind}s" column is left for it.')
    return {"type": kind, kind: _medium(kind, spare[kind].pop(0) if item is None else item, folder)}


def _medium(kind: str, item: Any, folder: Path) -> Any:
    if isinstance(item, dict) and "array" not in item:
        if item.get("bytes"):
            return Image.open(io.BytesIO(item["bytes"])) if kind == "image" else io.BytesIO(item["bytes"])
        item = item.get("path") or item.get("url") or ""
    if not isinstance(item, str) or item.startswith(("http://", "https://", "data:")):
        return item
    if not (file := folder / item).is_file():
        raise ValueError(f"the {kind} file {file} does not exist. Paths start from {folder.resolve()}.")
    if kind == "image":
        Image.open(file).close()
    return str(file)
