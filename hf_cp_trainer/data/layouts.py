"""Recognising a row's layout, and reading it as a conversation."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from hf_cp_trainer.data.conversation import MEDIA, Conversation, PlainText, Row, Turn
from hf_cp_trainer.data.media import TAG, place_media
from hf_cp_trainer.data.messages import answer, as_list, given, link_calls, read_tools, read_turns

Fields = Mapping[str, Any]
_PREFERENCES = ("chosen", "rejected", "rejected_response", "rejected_messages", "kto_tag", "label")
_CHAT_COLUMNS = (*MEDIA, *(f"{kind}s" for kind in MEDIA), "system", "tools", "functions", "input", "output", "response")
_MESSAGES_IN_A_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


def read_row(row: Row, media_first: bool = False) -> Conversation | PlainText:
    """Raises `ValueError` for a row that would not be trained as its author meant."""
    fields = row.fields
    if not isinstance(fields, Mapping):
        raise ValueError("it is no JSON object. Write each row as one, with `messages`.")
    _check_columns(fields)
    system = given(fields, "system")
    found = {name: _with_system(turns, system) for name, read in _LAYOUTS.items() if (turns := read(fields))}
    if "Alpaca" not in found and given(fields, "history") is not None:
        raise ValueError("its `history` would be left out. Give `instruction` and `output`, or write it as `messages`.")
    if not found:
        return _plain_text(fields)
    (layout, turns), *others = found.items()
    if disagreeing := [name for name, other in others if not _agree(turns, other)] + _other_answer(fields, turns):
        raise ValueError(f"its {layout} and its {disagreeing[0]} columns disagree. Keep one layout.")
    link_calls(turns)
    place_media(turns, fields, row.folder, media_first)
    if not any(turn.is_labelled and (turn.text.strip() or turn.calls or turn.reasoning) for turn in turns):
        raise ValueError("it has nothing to label. Give it an assistant turn that is not switched off, or remove it.")
    return Conversation(layout, turns, read_tools(fields))


def _check_columns(fields: Fields) -> None:
    """Other columns are ignored. These would change what is learnt."""
    if key := _first_given(fields, _PREFERENCES):
        raise ValueError(
            f"it has `{key}`, so it is preference data. Train that with TRL's `DPOTrainer` or `KTOTrainer`, or remove "
            "the column and the bad answers."
        )
    if given(fields, "objects") is not None:
        raise ValueError("it has ms-swift's `objects`. Write the boxes into the text, as the model expects them.")
    if given(fields, "chat_template_kwargs"):
        raise ValueError("it has `chat_template_kwargs`. Set those variables in a `--chat-template` file instead.")
    for key in ("weight", "loss_scale"):
        if given(fields, key) not in (None, 1, "1"):
            raise ValueError(f"its `{key}` is {fields[key]!r}, and rows have no weights. Give 0 or 1 in each answer.")


def _first_given(fields: Fields, keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if given(fields, key) is not None), None)


def _agree(turns: list[Turn], other: list[Turn]) -> bool:
    def said(turn: Turn) -> Any:
        calls = [(call["name"], call["arguments"]) for call in turn.calls]
        return turn.role, turn.text, calls, turn.reasoning, turn.is_labelled

    has_system = any(turn.role == "system" for turn in other)
    return [said(turn) for turn in turns if has_system or turn.role != "system"] == list(map(said, other))


def _other_answer(fields: Fields, turns: list[Turn]) -> list[str]:
    """Beside a conversation, a lone answer may only repeat one of its own."""
    texts = {turn.text.strip() for turn in turns if turn.role == "assistant"}
    lone = {key: text for key in ("completion", "output", "response") if isinstance(text := given(fields, key), str)}
    return [f"`{key}`" for key, text in lone.items() if not _holds_messages(text) and text.strip() not in texts]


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
    return read_turns([{"role": role, "content": _text(text, what)} for role, text in said if text is not None], what)


def _text(value: Any, what: str) -> str:
    if type(value) not in (str, int, float):
        raise ValueError(f"{value!r:.40} in {what} is no text. Give a string.")
    return str(value)


def _swift(fields: Fields) -> list[Turn] | None:
    if not (rounds := as_list(given(fields, "conversation"), "`conversation`")):
        return None
    if all(isinstance(x, Mapping) and "human" in x for x in rounds):
        return _pairs([(x["human"], x.get("assistant")) for x in rounds], "`conversation`")
    return read_turns(rounds, "`conversation`")


def _alpaca(fields: Fields) -> list[Turn] | None:
    asked, reply = [given(fields, "instruction", "query"), given(fields, "input")], answer(fields, "output", "response")
    if asked[0] is None and (reply is None or asked[1] is None):
        return None
    if reply is None and _first_given(fields, ("messages", "conversations")):
        return None
    if given(fields, "context") is not None:
        raise ValueError("it has a `context` that would be left out. Rename that column to `input`, or remove it.")
    what = "its question and answer"
    question = "\n".join(_text(text, what) for text in asked if text is not None)
    history = _pairs(as_list(given(fields, "history"), "`history`"), "`history`")
    if reply is None:
        raise ValueError("its question has no answer, so there is nothing to label. Give it an `output`, or remove it.")
    return history + _pairs([(question, reply)], what)


def _prompt_and_completion(fields: Fields) -> list[Turn] | None:
    prompt, completion = given(fields, "prompt"), given(fields, "completion")
    if not any(map(_holds_messages, (prompt, completion))):
        return None
    if completion is None and _first_given(fields, ("messages", "conversations")):
        return None
    if not all(x is None or _holds_messages(x) for x in (prompt, completion)):
        raise ValueError("one of `prompt` and `completion` is a string, and one a list. Write both in the same way.")
    asked = read_turns(prompt, "`prompt`")
    for turn in asked:
        turn.is_labelled = False
    return [*asked, *read_turns(completion, "`completion`")]


def _holds_messages(value: Any) -> bool:
    """A table's cell holds them as JSON."""
    return isinstance(value, list) or (isinstance(value, str) and bool(_MESSAGES_IN_A_CELL.match(value)))


def _plain_text(fields: Fields) -> PlainText:
    prompt, completion, text = given(fields, "prompt"), answer(fields, "completion"), answer(fields, "text")
    if prompt is None and completion is None and text is None:
        filled = ", ".join(repr(key) for key in fields if given(fields, key) is not None) or "nothing"
        raise ValueError(
            f"its layout is unknown, or it is empty: it fills {filled}. Give it "
            "`messages`, `conversations`, `instruction` and `output`, `prompt` and `completion`, or `text`."
        )
    if key := _first_given(fields, _CHAT_COLUMNS):
        raise ValueError(f"plain text gets no template, so its `{key}` would be left out. Write the row as `messages`.")
    if prompt is None and completion is None:
        return _checked(PlainText("text", "", text))
    if text is not None and completion is not None and text != f"{prompt or ''}{completion}":
        raise ValueError("its `text` differs from its `prompt` and `completion`. Keep one layout.")
    return _checked(PlainText("prompt and completion", prompt or "", completion))


def _checked(text: PlainText) -> PlainText:
    if not isinstance(text.prompt, str) or not isinstance(text.completion, str) or not text.completion.strip():
        raise ValueError("it has nothing to label. Give its `completion` or `text` as a string, or remove it.")
    if tag := TAG.search(text.prompt + text.completion):
        raise ValueError(f"its plain text has a `{tag[0]}` tag. Write the row as `messages` with media, or reword it.")
    return text


_LAYOUTS: dict[str, Callable[[Fields], list[Turn] | None]] = {
    "messages": _listed("messages"),
    "ShareGPT": _listed("conversations"),
    "ms-swift conversation": _swift,
    "prompt and completion": _prompt_and_completion,
    "Alpaca": _alpaca,
}
