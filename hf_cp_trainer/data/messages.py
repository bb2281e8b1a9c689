"""Reading a list of messages and a list of tools, as OpenAI, Anthropic, TRL, ShareGPT and ms-swift write them."""

from collections.abc import Mapping
from typing import Any

from hf_cp_trainer.data.conversation import Call, Tool, Turn
from hf_cp_trainer.data.fields import (
    Fields,
    KeyReader,
    answer,
    as_list,
    given,
    is_absent,
    normal,
    normal_fields,
    parsed,
)
from hf_cp_trainer.data.parts import read_call, read_content

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool_call", "function_call"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "ipython"), "tool"),
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
WEIGHT_KEYS = ("weight", "loss", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask", "train", "training")
_SWITCHES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_CONTENT_KEYS = ("content", "value")
_CALL_KEYS = ("tool_calls", "function_call")
_RESULT_KEYS = ("tool_call_id", "name")
_KEYS = ("role", "from", *_CONTENT_KEYS, *_CALL_KEYS, *REASONING_KEYS, *WEIGHT_KEYS)


def read_tools(tools: Any) -> list[Tool]:
    schemas = [_schema(parsed(tool, "a tool")) for tool in as_list(tools, "`tools`")]
    if not all(schema.get("name") for schema in schemas):
        raise ValueError("`tools` must list JSON schemas of functions. Give each a `name`.")
    return [{"type": "function", "function": schema} for schema in schemas]


def _schema(tool: object) -> Fields:
    """A function's schema, which may be bare or wrapped. Anthropic's has `input_schema` for `parameters`."""
    fields = normal_fields(tool) if isinstance(tool, Mapping) else {}
    if "function" in fields:
        return _schema(fields["function"])
    return {"parameters" if key == "input_schema" else key: x for key, x in fields.items() if key != "type"}


def read_turns(messages: Any, what: str, reader: KeyReader) -> list[Turn]:
    turns: list[Turn] = []
    follows_call = False
    for number, message in enumerate(as_list(messages, what), 1):
        try:
            if not isinstance(message, Mapping):
                raise ValueError("there is no object. Write `role` and `content`.")
            fields = reader.open(message)
            is_call = _role(fields) == "call"
            for turn in _read_message(fields, reader):
                if (is_call or follows_call) and turns and turn.role == turns[-1].role == "assistant":
                    _join(turns[-1], turn, _weight(fields))
                else:
                    turns.append(turn)
        except ValueError as error:
            raise ValueError(f"in message {number} of {what}, {error}") from None
        follows_call = is_call
    return turns


def link_calls(turns: list[Turn]) -> None:
    """Give each call an id, and each result its call's id and name. Layouts differ in which of these they write."""
    waiting: list[Call] = []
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


def _join(turn: Turn, more: Turn, weight: bool | None) -> None:
    """Text and calls that follow one another are one turn."""
    if weight not in (None, turn.is_labelled):
        raise ValueError("the weight differs from that of the message before, in the same turn. Weight them alike.")
    turn.parts += more.parts
    turn.calls += more.calls
    turn.reasoning += more.reasoning


def _read_message(fields: Fields, reader: KeyReader) -> list[Turn]:
    """Return the message's turn, after those of the tool results that it holds."""
    role = _role(fields)
    is_answer = role in ("assistant", "call")
    weight = _weight(fields)
    if weight and not is_answer:
        raise ValueError(f"the loss is switched on in a {role} turn. Only the assistant's are labelled; remove that.")
    if not isinstance(reasoning := given(fields, *REASONING_KEYS), str | None):
        raise ValueError("the reasoning is no string. Write it as text.")
    turn = Turn("assistant" if is_answer else role, reasoning=reasoning or "")
    turn.is_labelled = is_answer and weight is not False

    if (content := answer(fields, *_CONTENT_KEYS)) is None:
        content = next((fields[key] for key in _CONTENT_KEYS if isinstance(fields.get(key), str | list)), None)
    calls = as_list(given(fields, *_CALL_KEYS), "a call")
    if role == "call" and not is_absent(content):
        calls += as_list(content, "a call")
        content = None
    results = read_content(content, turn, reader)
    turn.calls += [read_call(call, reader) for call in calls]
    if not is_answer and (turn.calls or turn.reasoning):
        raise ValueError(f"a {role} turn has tool calls or reasoning. Give them to the assistant.")
    if is_answer and results:
        raise ValueError("an answer holds a tool's result. Give that a turn of its own.")
    if (content is None or role == "call") and not (turn.calls or turn.reasoning):
        raise ValueError("there is no `content`. Give a string, or a list of parts.")

    if role == "tool":
        turn.answers = {key: str(fields[key]) for key in _RESULT_KEYS if given(fields, key) is not None}
    reader.close(fields, (*_KEYS, *turn.answers))
    return results if results and not turn.parts else [*results, turn]


def _role(fields: Fields) -> str:
    name = given(fields, "role", "from")
    if (role := ROLES.get(normal(str(name)))) is None:
        raise ValueError(f"the role is {name!r:.40}. Use system, user, assistant or tool.")
    return role


def _weight(fields: Fields) -> bool | None:
    switches = {}
    for key in WEIGHT_KEYS:
        if not is_absent(value := fields.get(key)):
            if (switch := _SWITCHES.get(str(value).lower())) is None:
                raise ValueError(f"`{key}` is {value!r:.40}, and turns are only labelled or not. Give 0 or 1.")
            switches[key] = switch
    return given(switches, *switches)
