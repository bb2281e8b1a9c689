"""Reading a list of messages, as OpenAI, TRL, ShareGPT and ms-swift write them."""

import json
import math
from collections.abc import Mapping
from typing import Any

from hf_cp_trainer.data.conversation import MEDIA, Part, Turn

ROLES = {
    "system": "system", "developer": "system", "user": "user", "human": "user", "assistant": "assistant",
    "gpt": "assistant", "tool_call": "call", "function_call": "call", "tool": "tool", "function": "tool",
    "observation": "tool", "tool_response": "tool",
}  # fmt: skip
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
WEIGHT_KEYS = ("weight", "loss", "loss_scale")


def given(fields: Mapping[str, Any], *keys: str) -> Any:
    """An optional field, under any of its names."""
    return _agreed({key: fields[key] for key in keys if not _is_absent(fields.get(key))})


def answer(fields: Mapping[str, Any], *keys: str) -> Any:
    """The same for what is to be learnt, which may well be "[]"."""
    return _agreed({key: fields[key] for key in keys if not _is_absent(fields.get(key)) or fields.get(key) == "[]"})


def _agreed(values: dict[str, Any]) -> Any:
    first, *others = values.values() or [None]
    if any(other != first for other in others):
        raise ValueError(f"`{'` and `'.join(values)}` disagree. Keep one of them.")
    return first


def _is_absent(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)  # pandas' empty cell
    return value is None or (isinstance(value, str | list | tuple) and (not value or value == "[]"))


def parsed(value: Any, what: str) -> Any:
    """A structure, which may be written as a JSON string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"{what} is not JSON: {error.msg} at character {error.pos + 1}. Write it as JSON.") from None


def as_list(value: Any, what: str) -> list[Any]:
    value = parsed(value, what)
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def read_tools(fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    tools = [parsed(tool, "a tool") for tool in as_list(given(fields, "tools", "functions"), "`tools`")]
    schemas = [tool.get("function", tool) if isinstance(tool, dict) else None for tool in tools]
    if not all(isinstance(schema, dict) and schema.get("name") for schema in schemas):
        raise ValueError("`tools` must list JSON schemas of functions. Give each a `name`.")
    return [{"type": "function", "function": {k: x for k, x in schema.items() if k != "type"}} for schema in schemas]  # type: ignore[union-attr]


def read_turns(messages: Any, what: str) -> list[Turn]:
    turns: list[Turn] = []
    follows_call = False
    for number, message in enumerate(as_list(messages, what), 1):
        try:
            turn, is_call = _read_turn(message)
            if (is_call or follows_call) and turns and turn.role == turns[-1].role == "assistant":
                _join(turns[-1], turn, _weight(message))
            else:
                turns.append(turn)
        except ValueError as error:
            raise ValueError(f"in message {number} of {what}, {error}") from None
        follows_call = is_call
    return turns


def _join(turn: Turn, more: Turn, weight: bool | None) -> None:
    """Text and calls that follow one another are one turn."""
    if weight not in (None, turn.is_labelled):
        raise ValueError("the weight differs from that of the message before, in the same turn. Weight them alike.")
    turn.parts += more.parts
    turn.calls += more.calls
    turn.reasoning += more.reasoning


def link_calls(turns: list[Turn]) -> None:
    """Give each call an id, and each result its call's id and name. Layouts differ in which of these they write."""
    waiting: list[dict[str, Any]] = []
    for number, call in enumerate((call for turn in turns for call in turn.calls), 1):
        call["id"] = call["id"] or f"call{number:05}"
    for turn in turns:
        if turn.role == "assistant":
            waiting = list(turn.calls)
        elif turn.role == "tool" and waiting:
            known = turn.answers
            matches = [x for x in waiting if x["id"] == known.get("tool_call_id")]
            call = (matches or [x for x in waiting if x["name"] == known.get("name")] or waiting)[0]
            turn.answers = {"tool_call_id": call["id"], "name": call["name"]} | known
            waiting.remove(call)


def _read_turn(message: Any) -> tuple[Turn, bool]:
    if not isinstance(message, Mapping):
        raise ValueError("there is no object. Write `role` and `content`.")
    name, content = given(message, "role", "from"), message.get("content", message.get("value"))
    if (role := ROLES.get(name) if isinstance(name, str) else None) is None:
        raise ValueError(f"the role is {name!r}. Use system, user, assistant or tool.")
    is_answer, weight = role in ("assistant", "call"), _weight(message)
    if weight and not is_answer:
        raise ValueError(f"the loss is switched on in a {role} turn. Only the assistant's are labelled; remove that.")
    calls, reasoning = given(message, "tool_calls", "function_call"), given(message, *REASONING_KEYS)
    if role == "call" and not _is_absent(content):
        calls, content = content, None
    elif role == "tool" and not isinstance(content, str | None) and not _is_typed(content):
        content = json.dumps(content, ensure_ascii=False)
    turn = Turn("assistant" if is_answer else role, _read_parts(content), is_labelled=is_answer and weight is not False)
    if not is_answer and (calls or reasoning):
        raise ValueError(f"a {role} turn has tool calls or reasoning. Give them to the assistant.")
    if not isinstance(reasoning, str | None):
        raise ValueError("the reasoning is no string. Write it as text.")
    turn.calls, turn.reasoning = [_read_call(call) for call in as_list(calls, "a call")], reasoning or ""
    if (content is None or role == "call") and not (turn.calls or turn.reasoning):
        raise ValueError("there is no `content`. Give a string, or a list of parts.")
    if role == "tool":
        turn.answers = {key: str(message[key]) for key in ("tool_call_id", "name") if given(message, key) is not None}
    return turn, role == "call"


def _weight(message: Mapping[str, Any]) -> bool | None:
    for key in WEIGHT_KEYS:
        if given(message, key) not in (None, 0, 1):
            raise ValueError(f"`{key}` is {message[key]!r}, and turns are only labelled or not. Give 0 or 1.")
    return None if (weight := given(message, *WEIGHT_KEYS)) is None else bool(weight)


def _read_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call := parsed(call, "a call"), Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError("a tool call has no `name`. Give it `name` and `arguments`.")
    arguments = parsed(given(function, "arguments", "parameters") or {}, "`arguments`")
    if not isinstance(arguments, Mapping):
        raise ValueError("`arguments` is no JSON object. Write one, with a key for each parameter.")
    return {"id": str(call.get("id") or ""), "name": function["name"], "arguments": dict(arguments)}


def _is_typed(content: Any) -> bool:
    kinds = ("text", *MEDIA, "image_url")
    parts = content if isinstance(content, list) else []
    return bool(parts) and all(isinstance(part, Mapping) and part.get("type") in kinds for part in parts)


def _read_parts(content: Any) -> list[Part]:
    if not isinstance(content, str | list | None):
        raise ValueError(f"the content is {content!r:.40}. Give a string, or a list of parts.")
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(map(_read_part, content or ()))


def _read_part(part: Any) -> Part:
    kind = str(part.get("type")).removesuffix("_url") if isinstance(part, Mapping) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if kind not in MEDIA:
        raise ValueError(
            f"the part {part!r:.60} is unknown. Give it the `type` image, video or audio, or text and a `text`."
        )
    return {"type": kind, kind: given(part, kind, "path", "url", f"{kind}_url")}
