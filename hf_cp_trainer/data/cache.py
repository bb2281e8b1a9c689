"""Results that are kept between runs, in the Hugging Face cache. A cache that cannot be read or written is a miss."""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import cached_assets_path

FORMAT = 1


def digest(*values: object) -> str:
    """A hash of values that JSON can hold, or whose `repr` says all about them."""
    return hashlib.sha256(json.dumps(values, default=repr).encode()).hexdigest()


def load(key: str) -> Any:
    """What was stored under the key by this very code, or `None`."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        entry = json.loads(_file(key).read_bytes())
        if entry["format"] == FORMAT and entry["digest"] == digest(entry["value"]):
            return entry["value"]
    return None


def store(key: str, value: object) -> None:
    """Write a value that JSON gives back unchanged."""
    with suppress(OSError, ValueError):
        write(_file(key), json.dumps({"format": FORMAT, "digest": digest(value), "value": value}).encode())


def write(file: Path, data: bytes) -> None:
    """Write a file of the cache. Readers see all of it or nothing."""
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        written = Path(folder, file.name)
        written.write_bytes(data)
        os.replace(written, file)


def tokens_file(tokenizer: str, document: str) -> Path:
    """Return the file for a text's tokens, given a hash of the tokenizer and one of the tokens."""
    return cached_assets_path("hf_cp_trainer", "tokens", tokenizer) / document


def _file(key: str) -> Path:
    return cached_assets_path("hf_cp_trainer", "data_checks", f"v{FORMAT}") / f"{digest(key, _code())}.json"


@cache
def _code() -> list[str]:
    """The source of this folder, which changes also where the package's version does not, as in a checkout."""
    return [digest(file.read_text("utf-8")) for file in sorted(Path(__file__).parent.glob("*.py"))]
