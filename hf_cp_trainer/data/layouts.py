"""Recognising a row's layout, and reading it as a conversation."""

from collections.abc import Callable, Mapping
from typing import Any

from hf_cp_trainer.data.conversation import Conversation, PlainText, Row, Turn
from hf_cp_trainer.data.media import place_media
from hf_cp_trainer.data.messages import as_list, given, link_calls, read_tools, read_turns

Fields = Mapping[str, Any]
_PREFERENCES = ("chosen", "rejected", "rejected_response", "rejected_messages", "kto_tag", "label")


def read_row(row: Row) -> Conversation | PlainText:
    """Raises `ValueError` for a row that would not be trained as its author meant."""
    fields = row.fields
    if not isinstance(fields, Mapping):
        raise ValueError("it is no JSON object. Write each row as one, with `messages`.")
    if key := next((key for key in _PREFERENCES if given(fields, key) is not None), None):
        raise ValueError(
            f"it has `{key}`, so it is preference data. Train that with TRL's `DPOTrainer` or `KTOTrainer`, or remove "
            "the column and the bad answers."
        )
    if given(fields, "objects") is not None:
        raise ValueError("it has ms-swift's `objects`. Write the boxes into the text, as the model expects them.")
    found = {name: turns for name, read in _LAYOUTS.items() if (turns := read(fields)) is not None}
    if not found:
        return _plain_text(fields)
    (layout, turns), *others = found.items()
    if disagreeing := [name for name, other in others if _said(other) != _said(turns)]:
        raise ValueError(f"its {layout} and its {disagreeing[0]} columns disagree. Keep one layout.")
    turns = _with_system(turns, given(fields, "system"))
    link_calls(turns)
    place_media(turns, fields, row.folder)
    if not any(turn.is_labelled and (turn.text.strip() or turn.calls or turn.reasoning) for turn in turns):
        raise ValueError("it has nothing to label. Give it an assistant turn that is not switched off, or remove it.")
    return Conversation(layout, turns, read_tools(fields))


def _said(turns: list[Turn]) -> list[Any]:
    return [(turn.role, turn.parts, turn.calls, turn.reasoning) for turn in turns if turn.role != "system"]


def _with_system(turns: list[Turn], system: Any) -> list[Turn]:
    if system is None:
        return turns
    own = [turn for turn in turns if turn.role == "system"]
    if any(turn.text != system for turn in own):
        raise ValueError("its `system` column differs from its system turn. Keep one of them.")
    return turns if own else [*read_turns([{"role": "system", "content": system}], "`system`"), *turns]


def _listed(key: str) -> Callable[[Fields], list[Turn] | None]:
    return lambda fields: None if given(fields, key) is None else read_turns(fields[key], f"`{key}`")


def _pairs(pairs: list[Any], what: str) -> list[Turn]:
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(f"{what} must hold pairs. Give a question and an answer in each.")
    said = [(role, text) for pair in pairs for role, text in zip(("user", "assistant"), pair, strict=True)]
    as_text = [(role, str(text) if type(text) in (int, float) else text) for role, text in said if text is not None]
    return read_turns([{"role": role, "content": text} for role, text in as_text], what)


def _swift(fields: Fields) -> list[Turn] | None:
    if not (rounds := as_list(given(fields, "conversation"), "`conversation`")):
        return None
    if all(isinstance(x, Mapping) and "human" in x for x in rounds):
        return _pairs([(x["human"], x.get("assistant")) for x in rounds], "`conversation`")
    return read_turns(rounds, "`conversation`")


def _alpaca(fields: Fields) -> list[Turn] | None:
    asked, answer = [given(fields, "instruction", "query"), given(fields, "input")], given(fields, "output", "response")
    if asked[0] is None and (answer is None or asked[1] is None):
        return None
    if answer is None and any(given(fields, key) is not None for key in ("messages", "conversations")):
        return None
    if given(fields, "context") is not None:
        raise ValueError("it has a `context` that would be left out. Rename that column to `input`, or remove it.")
    question = "\n".join(str(text) for text in asked if text is not None)
    return _pairs([*as_list(given(fields, "history"), "`history`"), (question, answer)], "its question and answer")


def _prompt_and_completion(fields: Fields) -> list[Turn] | None:
    prompt, completion = given(fields, "prompt"), given(fields, "completion")
    if not any(map(_holds_messages, (prompt, completion))):
        return None
    if completion is None and any(given(fields, key) is not None for key in ("messages", "conversations")):
        return None
    if not all(x is None or _holds_messages(x) for x in (prompt, completion)):
        raise ValueError("one of `prompt` and `completion` is a string, and one a list. Write both in the same way.")
    asked = read_turns(prompt, "`prompt`")
    for turn in asked:
        turn.is_labelled = False
    return [*asked, *read_turns(completion, "`completion`")]


def _holds_messages(value: Any) -> bool:
    """A table's cell holds them as JSON."""
    return isinstance(value, list) or (isinstance(value, str) and value.startswith(('[{"role"', '[{"content"')))


def _plain_text(fields: Fields) -> PlainText:
    prompt, completion, text = (given(fields, key) for key in ("prompt", "completion", "text"))
    if prompt is None and completion is None and text is None:
        raise ValueError(
            f"its layout is unknown, or it is empty: it has {', '.join(map(repr, fields)) or 'no keys'}. Give it "
            "`messages`, `conversations`, `instruction` and `output`, `prompt` and `completion`, or `text`."
        )
    if key := next(
        (key for key in ("image", "images", "videos", "audios", "system", "tools") if given(fields, key)), None
    ):
        raise ValueError(f"plain text gets no template, so its `{key}` would be left out. Write the row as `messages`.")
    if prompt is None and completion is None:
        return _checked(PlainText("text", "", text))
    if text is not None and completion is not None and text != f"{prompt or ''}{completion}":
        raise ValueError("its `text` differs from its `prompt` and `completion`. Keep one layout.")
    return _checked(PlainText("prompt and completion", prompt or "", completion))


def _checked(text: PlainText) -> PlainText:
    if not isinstance(text.prompt, str) or not isinstance(text.completion, str) or not text.completion.strip():
        raise ValueError("it has nothing to label. Give its `completion` or `text` as a string, or remove it.")
    return text


_LAYOUTS: dict[str, Callable[[Fields], list[Turn] | None]] = {
    "messages": _listed("messages"),
    "ShareGPT": _listed("conversations"),
    "ms-swift conversation": _swift,
    "prompt and completion": _prompt_and_completion,
    "Alpaca": _alpaca,
}
