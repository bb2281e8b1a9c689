"""Reading and writing JSON so that numbers stay as they were written."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, Self

MAX_DEPTH = 100
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep. Flatten it."
_STAND_IN = re.compile(r"7\.\d{6}7e\+77")


class Number(float):
    """A number that Python would write in another way, such as 1.10."""

    text: str

    def __new__(cls, text: str) -> Self:
        self = super().__new__(cls, text)
        self.text = text
        return self

    def __repr__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Number, (self.text,)


class StandIns:
    """Carries each `Number` through code that writes JSON, which ignores a float's `repr`, as a float of its own."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}

    def put_in(self, value: Any) -> Any:
        """Return a copy of the value with a stand-in for each `Number`."""
        if isinstance(value, Number):
            stand_in = f"7.{len(self._texts):06}7e+77"
            self._texts[stand_in] = value.text
            return float(stand_in)
        if isinstance(value, dict):
            return {key: self.put_in(item) for key, item in value.items()}
        return [self.put_in(item) for item in value] if isinstance(value, list) else value

    def take_out(self, text: str) -> str:
        """Return the text with the numbers in place of their stand-ins."""
        return _STAND_IN.sub(lambda match: self._texts.get(match[0], match[0]), text) if self._texts else text


def loads(text: str) -> Any:
    """Parse JSON, with a `Number` for each float that Python would write in another way.

    Raises:
        json.JSONDecodeError: It is no JSON.
        ValueError: It is nested too deeply, or an object gives one key two values.
    """
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    if text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(value):
        raise ValueError(TOO_DEEP)
    return value


def dumps(value: object, **options: Any) -> str:
    """Write JSON with each `Number` as it was read. The options are those of `json.dumps`."""
    stand_ins = StandIns()
    return stand_ins.take_out(json.dumps(stand_ins.put_in(value), **options))


def leaves(value: object, key: str = "") -> Iterator[tuple[str, object]]:
    """Yield the values that are no list or object, each with the nearest key above it."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from leaves(item, str(name))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item, key)
    else:
        yield key, value


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)]
        if not containers:
            return False
        level = [item for container in containers for item in container]
    return True


def _number(text: str) -> float:
    return float(text) if repr(float(text)) == text else Number(text)


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Make a dict, but not one that has silently lost the first of a key's two values."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if value != fields[key]:
                raise ValueError(f"an object in it has `{key}` twice, with different values. Keep one of them.")
    return fields


_DECODER = json.JSONDecoder(parse_float=_number, object_pairs_hook=_object)
