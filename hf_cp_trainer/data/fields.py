"""Reading a row's objects key by key, so that no key is passed over unseen."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from hf_cp_trainer.data.json_text import loads

Fields = dict[str, Any]  # an object of a row, with its keys in normal form
_SWITCHES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


@dataclass(frozen=True)
class Columns:
    """What the user has said about keys, in their normal form.

    Attributes:
        renamed: The name under which a key of a row or a message is read.
        ignored: Keys that are left out: any of a row or a message, and those of a part that are not understood.
    """

    renamed: Mapping[str, str] = field(default_factory=dict)
    ignored: frozenset[str] = frozenset()

    @classmethod
    def of(cls, renamed: Mapping[str, str] | None, ignored: Iterable[str] | None) -> "Columns":
        names = {normal(old): normal(new) for old, new in (renamed or {}).items()}
        return cls(names, frozenset(map(normal, [ignored] if isinstance(ignored, str) else ignored or ())))


class Leftover(NamedTuple):
    """A key that has a value, and that no layout reads."""

    key: str
    value: object
    is_column: bool  # of the row itself, and not of a message or a part


class KeyReader:
    """Opens the objects of one row, and collects their leftovers.

    Attributes:
        leftovers: The keys that were not read.
        ignored: The keys that were left out because the user said so.
    """

    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        self.leftovers: list[Leftover] = []
        self.ignored: set[str] = set()

    def open(self, written: Mapping[Any, Any]) -> Fields:
        """Return the fields of a row or a message, under the user's names and without those to be ignored."""
        pairs = [(normal(key), value) for key, value in written.items()]
        ignored = self.columns.ignored
        self.ignored.update(key for key, _ in pairs if key in ignored)
        return _fields((self.columns.renamed.get(key, key), value) for key, value in pairs if key not in ignored)

    def close(self, fields: Fields, understood: Iterable[str], is_column: bool = False) -> None:
        """Note the fields that are not `understood`."""
        for key in fields.keys() - understood:
            if key in self.columns.ignored:
                self.ignored.add(key)
            elif not is_absent(fields[key]):
                self.leftovers.append(Leftover(key, fields[key], is_column))


def normal_fields(written: Mapping[Any, Any]) -> Fields:
    """The fields of a part, a call or a tool. Their keys, such as `text`, are not those that the user speaks of."""
    return _fields((normal(key), value) for key, value in written.items())


def _fields(pairs: Iterable[tuple[str, Any]]) -> Fields:
    fields: Fields = {}
    for key, value in pairs:
        if is_absent(fields.get(key)):
            fields[key] = value
        elif not is_absent(value) and value != fields[key]:
            raise ValueError(f"two of its keys are read as `{key}`, and they disagree. Keep one of them.")
    return fields


@lru_cache(maxsize=4096)
def normal(key: object) -> str:
    """A key in lower case, with underscores between its words."""
    return re.sub(r"[\s-]+", "_", str(key).strip().lower())


def is_absent(value: object) -> bool:
    if isinstance(value, float):
        return math.isnan(value)  # pandas' empty cell
    return value is None or (isinstance(value, str | list | tuple) and (not value or value == "[]"))


def is_empty_row(row: object) -> bool:
    return row is None or (isinstance(row, dict) and all(map(is_absent, row.values())))


def as_switch(value: object) -> bool | None:
    """Return whether a value means on or off, or `None` if it means neither. A table's cell has it as text."""
    return _SWITCHES.get(str(value).strip().lower())


def given(fields: Mapping[str, Any], *keys: str) -> Any:
    """Return an optional field under any of its names, or `None`. Raises `ValueError` if two of them disagree."""
    return _agreed({key: fields[key] for key in keys if key in fields and not is_absent(fields[key])})


def answer(fields: Fields, *keys: str) -> Any:
    """Return a field as `given` does, but keep the text "[]", which may well be an answer."""
    return _agreed({key: fields[key] for key in keys if not is_absent(fields.get(key)) or fields.get(key) == "[]"})


def _agreed(values: Fields) -> Any:
    first, *others = values.values() or [None]
    if any(other != first for other in others):
        raise ValueError(f"`{'` and `'.join(values)}` disagree. Keep one of them.")
    return first


def parsed(value: object, what: str) -> Any:
    """Return a list or an object, which may be written as a JSON string. `what` names it in errors."""
    try:
        return loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"{what} is not JSON: {error.msg} at character {error.pos + 1}. Write it as JSON.") from None


def as_list(value: object, what: str) -> list[Any]:
    """Return the items of a list, which may be written as JSON. Any other value is the only item."""
    value = parsed(value, what)
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def as_text(value: object, what: str) -> str:
    """Return a string, or a number as it was written."""
    if not isinstance(value, str | int | float) or isinstance(value, bool):
        raise ValueError(f"{value!r:.40} in {what} is no text. Give a string.")
    return str(value)
