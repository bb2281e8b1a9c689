"""One row, whatever its layout was."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from hf_cp_trainer.data.fields import Columns
from hf_cp_trainer.data.json_text import TOO_DEEP

MEDIA = ("image", "video", "audio")
Part = dict[str, Any]  # as in transformers: {"type": "text", "text": ...} or {"type": "image", "image": ...}
Message = dict[str, Any]  # as a chat template takes it: a `role`, a `content` and more
Tool = dict[str, Any]  # {"type": "function", "function": SCHEMA}
Call = dict[str, Any]  # of a tool: an `id`, a `name` and its `arguments`


class RowError(ValueError):
    """Rows cannot be trained on. The message names them and the remedy."""


class Cut(NamedTuple):
    """An example of a conversation: it has the turns before `stop`, and labels the answers from `start` on."""

    start: int
    stop: int | None


WHOLE = Cut(0, None)


@dataclass(frozen=True)
class Row:
    """A row as it was stored, with what is needed to read it.

    Attributes:
        fields: Its keys and values.
        where: Its name in messages.
        folders: What the paths of its media start from.
        columns: The keys that the user has renamed or ignored.
        cut: The one of its examples that it stands for, if not for all.
    """

    fields: Any
    where: str = "A row"
    folders: tuple[Path, ...] = (Path(),)
    columns: Columns = field(default_factory=Columns)
    cut: Cut | None = None

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except RowError:
            raise
        except RecursionError:
            raise RowError(f"{self.where}: {TOO_DEEP}") from None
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
    ignored: frozenset[str] = frozenset()  # the row's keys that are left out
    has_escapes: bool = False  # in text that spells control tokens

    @property
    def media(self) -> list[Part]:
        return [part for turn in self.turns for part in turn.parts if part["type"] != "text"]

    @property
    def num_characters(self) -> int:
        return sum(len(turn.text) + len(turn.reasoning) for turn in self.turns)


@dataclass
class PlainText:
    """Text that gets no template. Only the completion is labelled."""

    layout: str
    prompt: str
    completion: str
    ignored: frozenset[str] = frozenset()
    has_escapes: bool = False

    @property
    def media(self) -> list[Part]:
        return []

    @property
    def num_characters(self) -> int:
        return len(self.prompt) + len(self.completion)
