"""One row, whatever its layout was."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

MEDIA = ("image", "video", "audio")
Part = dict[str, Any]  # as in transformers: {"type": "text", "text": ...} or {"type": "image", "image": ...}
Message = dict[str, Any]  # as a chat template takes it: a `role`, a `content` and more
Tool = dict[str, Any]  # {"type": "function", "function": SCHEMA}
Call = dict[str, Any]  # of a tool: an `id`, a `name` and its `arguments`


class RowError(ValueError):
    """A row cannot be trained on. The message names the row and the remedy."""


@dataclass(frozen=True)
class Row:
    """A row as it was stored."""

    fields: Any
    where: str = "A row"
    folder: Path = Path()  # what the paths of its media start from

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except (RowError, ImportError):
            raise
        except (ValueError, OSError) as error:
            raise RowError(f"{self.where}: {error}") from error


@dataclass
class Turn:
    role: str  # system, user, assistant or tool
    parts: list[Part] = field(default_factory=list)
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    answers: dict[str, str] = field(default_factory=dict)  # of a tool turn: its `tool_call_id` and `name`
    is_labelled: bool = False

    @property
    def text(self) -> str:
        return "".join(part["text"] for part in self.parts if part["type"] == "text")

    @property
    def has_media(self) -> bool:
        return any(part["type"] != "text" for part in self.parts)

    def with_text(self, text: str) -> "Turn":
        """A copy that has this text in place of its parts."""
        return replace(self, parts=[{"type": "text", "text": text}] if text else [])


@dataclass
class Conversation:
    layout: str
    turns: list[Turn]
    tools: list[Tool] = field(default_factory=list)

    @property
    def media(self) -> list[Part]:
        return [part for turn in self.turns for part in turn.parts if part["type"] != "text"]


@dataclass
class PlainText:
    """Text that gets no template. Only the completion is labelled."""

    layout: str
    prompt: str
    completion: str
