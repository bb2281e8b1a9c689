"""Recognising a row's layout, and reading it as a conversation or as plain text."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from hf_cp_trainer.data.conversation import Conversation, PlainText, Row, Turn
from hf_cp_trainer.data.fields import Fields, KeyReader, answer, as_list, as_switch, as_text, given
from hf_cp_trainer.data.leftovers import ignored_keys
from hf_cp_trainer.data.media import MEDIA_KEYS, MediaRules, place_media
from hf_cp_trainer.data.messages import link_calls, read_tools, read_turns

MAX_CHARACTERS = 50_000_000  # of a row's text
_PREFERENCES = ("chosen", "rejected", "rejected_response", "rejected_messages", "kto_tag")
_SYSTEM_KEYS = ("system", "system_prompt")
_TOOL_KEYS = ("tools", "functions")
_CHAT_KEYS = (*_SYSTEM_KEYS, *_TOOL_KEYS, *MEDIA_KEYS)  # which any conversation may have
_MESSAGES_IN_A_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""", re.IGNORECASE)


class _Layout(NamedTuple):
    name: str
    keys: tuple[str, ...]
    read: Callable[[Fields, KeyReader], list[Turn] | None]  # which returns `None` for a row in another layout


def read_row(row: Row, media_rules: MediaRules) -> Conversation | PlainText:
    """Read a row in any layout. Raises `ValueError` if it would not be trained as its author meant."""
    fields, reader = open_row(row)
    return read_fields(fields, reader, row.folders, media_rules)


def open_row(row: Row) -> tuple[Fields, KeyReader]:
    """Return a row's fields under the user's names, and the reader that collects its leftovers."""
    if not isinstance(row.fields, Mapping):
        raise ValueError("it is no JSON object. Write each row as one, with `messages`.")
    reader = KeyReader(row.columns)
    return reader.open(row.fields), reader


def read_fields(
    fields: Fields, reader: KeyReader, folders: Sequence[Path], media_rules: MediaRules
) -> Conversation | PlainText:
    """Read the fields of `open_row`. `folders` are what the paths of media start from."""
    _check_columns(fields)
    example = _conversation(fields, reader) or _plain_text(fields, reader)
    if isinstance(example, Conversation):
        place_media(example.turns, fields, folders, media_rules)
    if (size := example.num_characters) > MAX_CHARACTERS:
        raise ValueError(f"its text has {size:,} characters, and the limit is {MAX_CHARACTERS:,}. Split it.")
    ignored = ignored_keys(reader, example)
    if isinstance(example, PlainText) and (key := _first_given(fields, _CHAT_KEYS)):
        raise ValueError(
            f"plain text gets no template, so its `{key}` would be left out. Write the row as `messages`, with a "
            "question and an answer."
        )
    return replace(example, ignored=ignored)


def _check_columns(fields: Fields) -> None:
    """Refuse the columns that have a remedy of their own."""
    has_tags_as_label = isinstance(fields.get("label"), Mapping | list)  # KTO's is one value
    if key := _first_given(fields, _PREFERENCES if has_tags_as_label else (*_PREFERENCES, "label")):
        raise ValueError(
            f"it has `{key}`, so it is preference data. Train that with `--method dpo` or `--method kto`, or remove "
            f"the bad answers and give `--ignore_columns {key}`. To learn or evaluate only a prompt's chosen answer, "
            "give `--columns chosen=completion --ignore_columns rejected`."
        )
    if given(fields, "objects") is not None:
        raise ValueError("it has ms-swift's `objects`. Write the boxes into the text, as the model expects them.")
    if given(fields, "chat_template_kwargs"):
        raise ValueError("it has `chat_template_kwargs`. Set those variables in a `--chat-template` file instead.")
    for key in ("weight", "loss_scale"):
        if given(fields, key) is not None and not as_switch(fields[key]):
            raise ValueError(
                f"its `{key}` is {fields[key]!r:.40}, and rows have no weights. Give 0 or 1 in each answer."
            )


def _first_given(fields: Fields, keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if given(fields, key) is not None), None)


def _conversation(fields: Fields, reader: KeyReader) -> Conversation | PlainText | None:
    """Read the layouts that have turns. A lone answer is plain text, as in ms-swift's pre-training data."""
    found: dict[_Layout, list[Turn]] = {}
    for layout in _LAYOUTS:
        if turns := layout.read(fields, reader):
            found[layout] = _with_system(turns, fields, reader)
    if not found:
        return None
    (layout, turns), *others = found.items()
    for other, other_turns in others:
        if not _agree(turns, other_turns):
            raise ValueError(f"its {layout.name} and its {other.name} columns disagree. Keep one layout.")
    if not any(turn.is_labelled and (turn.text.strip() or turn.calls or turn.reasoning) for turn in turns):
        raise ValueError("it has nothing to label. Give it an assistant turn that is not switched off, or remove it.")
    keys = [key for layout in found for key in layout.keys]
    if len(turns) == 1 and not (turns[0].calls or turns[0].reasoning or turns[0].has_media):
        return _closed(PlainText("lone answer", "", turns[0].text), fields, keys, reader)
    link_calls(turns)
    reader.close(fields, (*keys, *_CHAT_KEYS), is_column=True)
    return Conversation(layout.name, turns, read_tools(given(fields, *_TOOL_KEYS), reader))


def said(turn: Turn) -> object:
    """Return what a turn says, in a form that is equal for two layouts of it."""
    calls = [(call["name"], call["arguments"]) for call in turn.calls]
    return turn.role, turn.text, turn.has_media, calls, turn.reasoning, turn.is_labelled


def _agree(turns: list[Turn], other: list[Turn]) -> bool:
    """Whether two layouts of a row say the same. The second may lack the system prompt."""
    has_system = any(turn.role == "system" for turn in other)
    return [said(turn) for turn in turns if has_system or turn.role != "system"] == list(map(said, other))


def _with_system(turns: list[Turn], fields: Fields, reader: KeyReader) -> list[Turn]:
    """Return the turns, after the system prompt that the row has in a column."""
    if (content := given(fields, *_SYSTEM_KEYS)) is None:
        return turns
    system = read_turns([{"role": "system", "content": content}], "`system`", reader)[0]
    own = [turn for turn in turns if turn.role == "system"]
    if any(turn.text != system.text for turn in own):
        raise ValueError(
            f"its `{_first_given(fields, _SYSTEM_KEYS)}` column differs from its system turn. Keep one of them."
        )
    return turns if own else [system, *turns]


def _listed(key: str, fields: Fields, reader: KeyReader) -> list[Turn] | None:
    return read_turns(given(fields, key), f"`{key}`", reader)


def _pairs(pairs: list[Any], what: str) -> list[Turn]:
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(f"{what} must hold pairs. Give a question and an answer in each.")
    return [
        Turn(role, [{"type": "text", "text": as_text(text, what)}], is_labelled=role == "assistant")
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
        if text is not None
    ]


def _swift(fields: Fields, reader: KeyReader) -> list[Turn] | None:
    written = as_list(given(fields, "conversation"), "`conversation`")
    pairs = [reader.open(item) if isinstance(item, Mapping) else {} for item in written]
    if not all("human" in pair for pair in pairs):
        return read_turns(written, "`conversation`", reader)
    for pair in pairs:
        reader.close(pair, ("human", "assistant"))
    return _pairs([(pair["human"], pair.get("assistant")) for pair in pairs], "`conversation`")


def _alpaca(fields: Fields, reader: KeyReader) -> list[Turn] | None:
    instruction = given(fields, "instruction", "query")
    more = given(fields, "input")
    reply = answer(fields, "output", "response")
    if instruction is None and (reply is None or more is None):
        return None
    if reply is None and _first_given(fields, ("messages", "conversations", "conversation", "completion")):
        return None
    if reply is None:
        raise ValueError(
            "its question has no answer, so there is nothing to label. Give it an `output`, as with "
            "`--columns answer=output`, or remove it."
        )
    what = "its question and answer"
    question = "\n".join(as_text(text, what) for text in (instruction, more) if text is not None)
    return _pairs(as_list(given(fields, "history"), "`history`"), "`history`") + _pairs([(question, reply)], what)


def _prompt_and_completion(fields: Fields, reader: KeyReader) -> list[Turn] | None:
    prompt = given(fields, "prompt")
    completion = given(fields, "completion")
    if not any(map(holds_messages, (prompt, completion))):
        return None
    if completion is None and _first_given(fields, ("messages", "conversations")):
        return None
    if not all(x is None or holds_messages(x) for x in (prompt, completion)):
        raise ValueError("one of `prompt` and `completion` is a string, and one a list. Write both in the same way.")
    asked = read_turns(prompt, "`prompt`", reader)
    for turn in asked:
        turn.is_labelled = False
    return [*asked, *read_turns(completion, "`completion`", reader)]


def holds_messages(value: object) -> bool:
    """Whether the value is a list of messages. A table's cell holds them as JSON."""
    return isinstance(value, list) or (isinstance(value, str) and bool(_MESSAGES_IN_A_CELL.match(value)))


def _plain_text(fields: Fields, reader: KeyReader) -> PlainText:
    def text_of(key: str) -> str:
        return "" if (value := answer(fields, key)) is None else as_text(value, f"`{key}`")

    if text_of("completion"):
        text = PlainText("prompt and completion", text_of("prompt"), text_of("completion"))
        return _closed(text, fields, ["prompt", "completion"], reader)
    if text_of("text"):
        return _closed(PlainText("text", "", text_of("text")), fields, ["text"], reader)
    if text_of("response") and all(fields.get(key) is None for key in ("instruction", "query")):
        return _closed(PlainText("lone answer", "", text_of("response")), fields, ["response"], reader)
    filled = [f"`{key}`" for key in fields if given(fields, key) is not None]
    if filled == ["`prompt`"]:
        raise ValueError("it has nothing to label. Give it a `completion`, or remove it.")
    raise ValueError(
        f"its layout is unknown, or it is empty: it fills {', '.join(filled) or 'nothing'}. Give it `messages`, "
        "`conversations`, `instruction` and `output`, `prompt` and `completion`, or `text`. "
        "`--columns OLD=NEW` reads a key under another name."
    )


def _closed(text: PlainText, fields: Fields, keys: list[str], reader: KeyReader) -> PlainText:
    """Check plain text that was read from these keys."""
    if not text.completion.strip():
        raise ValueError("it has nothing to label. Give it some text, or remove it.")
    reader.close(fields, (*keys, *_CHAT_KEYS), is_column=True)
    return text


_LAYOUTS = (
    _Layout("messages", ("messages",), partial(_listed, "messages")),
    _Layout("ShareGPT", ("conversations",), partial(_listed, "conversations")),
    _Layout("ms-swift conversation", ("conversation",), _swift),
    _Layout("prompt and completion", ("prompt", "completion"), _prompt_and_completion),
    _Layout("Alpaca", ("instruction", "query", "input", "output", "response", "history"), _alpaca),
)
COLUMNS = frozenset({"text", *_CHAT_KEYS, *(key for layout in _LAYOUTS for key in layout.keys)})
