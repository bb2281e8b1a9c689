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


class Piece(NamedTuple):
    """An example of a long text: its tokens from `start` to before `stop`.

    Attributes:
        document: A hash of all the text's tokens.
        checksum: Of the piece's own.
    """

    start: int
    stop: int
    document: str
    checksum: int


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

    fields: object
    where: str = "A row"
    folders: tuple[Path, ...] = (Path(),)
    columns: Columns = field(default_factory=Columns)
    cut: Cut | Piece | None = None

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Turn the errors of reading this row into a `RowError` that names it."""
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
    """One message of a conversation.

    Attributes:
        role: `system`, `user`, `assistant` or `tool`.
        parts: Its text and media.
        reasoning: Of an answer.
        calls: Of an answer.
        result_of: The `tool_call_id` and the `name` of the call that a tool turn answers.
        is_labelled: Whether it is an answer that is to be learnt.
    """

    role: str
    parts: list[Part] = field(default_factory=list)
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    result_of: dict[str, str] = field(default_factory=dict)
    is_labelled: bool = False

    @property
    def text(self) -> str:
        return "".join(part["text"] for part in self.parts if part["type"] == "text")

    @property
    def has_media(self) -> bool:
        return any(part["type"] != "text" for part in self.parts)

    def with_text(self, text: str) -> "Turn":
        """Return a copy that has this text in place of its parts."""
        return replace(self, parts=[{"type": "text", "text": text}] if text else [])


@dataclass
class Conversation:
    """Turns that get the chat template.

    Attributes:
        layout: The name of the row's layout.
        turns: In order.
        tools: That the answers may call.
        ignored: The row's keys that are left out.
        has_escapes: Whether its text spells control tokens, which are escaped.
    """

    layout: str
    turns: list[Turn]
    tools: list[Tool] = field(default_factory=list)
    ignored: frozenset[str] = frozenset()
    has_escapes: bool = False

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
