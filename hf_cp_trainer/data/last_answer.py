"""Putting an answer at the end of a row, in the row's own layout. The result is read as any row is."""

from collections.abc import Mapping

from hf_cp_trainer.data.fields import Fields, answer, as_list, given, normal
from hf_cp_trainer.data.layouts import holds_messages
from hf_cp_trainer.data.messages import ROLES, message_list

_MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
_QUESTION_COLUMNS = ("instruction", "query", "input")
_ANSWER_COLUMNS = ("completion", "output", "response")


def with_answer(fields: Fields, reply: object) -> Fields:
    """Return the row with `reply` as its last answer, in place of any that it has.

    Args:
        fields: The row.
        reply: A text, a message, a list of messages, or a whole conversation that begins with the question.
    """
    asked = {key: value for key, value in fields.items() if key not in _ANSWER_COLUMNS}
    is_text = not (isinstance(reply, Mapping) or holds_messages(reply))
    replies = [{"role": "assistant", "content": reply}] if is_text else message_list(reply, "an answer")
    if replies and _role(replies[0]) in ("system", "user"):
        _check_holds_own_turns(replies, fields)
        return {key: value for key, value in asked.items() if key not in _MESSAGE_COLUMNS} | {"messages": replies}
    if column := _message_column(fields):
        messages = message_list(fields[column], f"`{column}`")
        if _is_pair(messages[-1]):
            return asked | {column: [*messages[:-1], {**_keys(messages[-1]), "assistant": _text_of(replies)}]}
        return asked | {column: [*_without_last_answer(messages), *replies]}
    prompt = given(fields, "prompt")
    if any(given(fields, key) is not None for key in _QUESTION_COLUMNS) and not holds_messages(prompt):
        return asked | {"output": _text_of(replies)}
    if holds_messages(prompt):
        return asked | {"completion": replies}
    if prompt is not None and not is_text:
        return asked | {"prompt": [{"role": "user", "content": prompt}], "completion": replies}
    return asked | {"completion": _text_of(replies)}


def last_answer(fields: Fields) -> str | None:
    """Return the text of the answer that a row ends with, if it has one."""
    if column := _message_column(fields):
        last = message_list(fields[column], f"`{column}`")[-1]
        if _is_pair(last):
            return str(_keys(last).get("assistant") or "") or None
        return _content(last) if _role(last) == "assistant" else None
    reply = next((answer(fields, key) for key in _ANSWER_COLUMNS if answer(fields, key) is not None), None)
    if holds_messages(reply):
        return _content(as_list(reply, "the answer")[-1])
    return None if reply is None else str(reply)


def check_prompt_is_open(fields: Fields) -> None:
    """Refuse a `prompt` that ends with the start of an answer. TRL continues that, and a template would close it."""
    prompt = given(fields, "prompt")
    if holds_messages(prompt) and _role(message_list(prompt, "`prompt`")[-1]) == "assistant":
        raise ValueError(
            "its `prompt` ends with an answer, which cannot be continued. End it with the question, and move that "
            "text to the answer."
        )


def with_questions_in_prompt(fields: Fields) -> Fields:
    """Return the row with all but the last answer of a `completion` of several turns moved to its `prompt`."""
    prompt = given(fields, "prompt")
    completion = given(fields, "completion")
    if not (holds_messages(prompt) and holds_messages(completion)):
        return fields
    turns = message_list(completion, "`completion`")
    asked = _without_last_answer(turns)
    return fields | {"prompt": [*message_list(prompt, "`prompt`"), *asked], "completion": turns[len(asked) :]}


def _check_holds_own_turns(conversation: list, fields: Fields) -> None:
    """Raise if a whole conversation, which takes the place of the row's own, lacks a question or a system prompt."""
    if column := _message_column(fields):
        own = message_list(fields[column], f"`{column}`")
        kept = [_content(message) for message in conversation]
        if any(_role(message) in ("system", "user") and _content(message) not in kept for message in own):
            raise ValueError(
                f"its `{column}` has a turn that its whole conversations lack. Keep only the answers in those, or "
                f"give `--ignore_columns {column}`."
            )


def _message_column(fields: Fields) -> str | None:
    return next((key for key in _MESSAGE_COLUMNS if message_list(given(fields, key), f"`{key}`")), None)


def _keys(message: object) -> Fields:
    return {normal(key): value for key, value in message.items()} if isinstance(message, Mapping) else {}


def _is_pair(message: object) -> bool:
    """Whether it is one of ms-swift's pairs of a question and an answer."""
    return "human" in _keys(message)


def _role(message: object) -> str | None:
    return ROLES.get(normal(str(given(_keys(message), "role", "from"))))


def _content(message: object) -> str | None:
    content = answer(_keys(message), "content", "value")
    if isinstance(content, list):
        return "".join(str(_keys(part).get("text") or "") for part in content)
    return None if content is None else str(content)


def _without_last_answer(messages: list) -> list:
    """Return the messages up to the last question or tool result."""
    stop = len(messages)
    while stop and _role(messages[stop - 1]) in ("assistant", "call"):
        stop -= 1
    return messages[:stop]


def _text_of(replies: list) -> object:
    """Return the text of a lone message, for a layout whose answer is a string."""
    if len(replies) != 1 or _keys(replies[0]).keys() - {"role", "from", "content", "value"}:
        raise ValueError("its question is a string, and its answer more than text. Write `prompt` as messages.")
    return _content(replies[0])
