"""Reading a list of messages and a list of tools, as OpenAI, Anthropic, TRL, ShareGPT and ms-swift write them."""

from collections.abc import Mapping

from hf_cp_trainer.data.conversation import Call, Tool, Turn
from hf_cp_trainer.data.fields import (
    Fields,
    KeyReader,
    answer,
    as_list,
    as_switch,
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
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool_call", "function_call"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "ipython"), "tool"),
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
WEIGHT_KEYS = ("weight", "loss", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask", "train", "training")
_CONTENT_KEYS = ("content", "value")
_CALL_KEYS = ("tool_calls", "function_call")
_PARAMETER_KEYS = ("input_schema", "inputschema")  # Anthropic's and MCP's
_RESULT_KEYS = ("tool_call_id", "name")
_KEYS = ("role", "from", *_CONTENT_KEYS, *_CALL_KEYS, *REASONING_KEYS, *WEIGHT_KEYS)


def read_tools(tools: object, reader: KeyReader) -> list[Tool]:
    """Read a list of functions' schemas, and wrap each as chat templates take it."""
    schemas = [_schema(parsed(tool, "a tool"), reader) for tool in as_list(tools, "`tools`")]
    if not all(schema.get("name") for schema in schemas):
        raise ValueError("`tools` must list JSON schemas of functions. Give each a `name`.")
    return [{"type": "function", "function": schema} for schema in schemas]


def _schema(tool: object, reader: KeyReader) -> Fields:
    """Return a function's schema, which may be bare or wrapped."""
    fields = normal_fields(tool) if isinstance(tool, Mapping) else {}
    if "function" in fields:
        reader.close(fields, ("type", "function"))
        return _schema(fields["function"], reader)
    keys = [key for key in fields if key not in ("type", "cache_control")]
    reader.close(fields, ("type", *keys))
    return {"parameters" if key in _PARAMETER_KEYS else key: fields[key] for key in keys}


def read_turns(messages: object, what: str, reader: KeyReader) -> list[Turn]:
    """Read a list of messages. `what` names it in errors."""
    turns: list[Turn] = []
    follows_call = False
    for number, message in enumerate(message_list(messages, what), 1):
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


def message_list(messages: object, what: str) -> list[object]:
    """Return the messages one by one. `datasets` stores a `Sequence` of them as a list for each key."""
    if isinstance(messages, Mapping) and all(isinstance(values, list) for values in messages.values()):
        if len({len(values) for values in messages.values()}) == 1:
            return [dict(zip(messages, values, strict=True)) for values in zip(*messages.values(), strict=True)]
    return as_list(messages, what)


def link_calls(turns: list[Turn]) -> None:
    """Give each call an id, and each result its call's id and name. Layouts differ in which of these they write."""
    waiting: list[Call] = []
    for number, call in enumerate((call for turn in turns for call in turn.calls), 1):
        call["id"] = call["id"] or f"call{number:05}"
    for turn in turns:
        if turn.role == "assistant":
            waiting = list(turn.calls)
        elif turn.role == "tool" and waiting:
            known = turn.result_of
            by_id = [call for call in waiting if call["id"] == known.get("tool_call_id")]
            by_name = [call for call in waiting if call["name"] == known.get("name")]
            call = (by_id or by_name or waiting)[0]
            turn.result_of = {"tool_call_id": call["id"], "name": call["name"]} | known
            waiting.remove(call)


def _join(turn: Turn, more: Turn, weight: bool | None) -> None:
    """Add `more` to `turn`: text and calls that follow one another are one turn."""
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
        turn.result_of = {key: str(fields[key]) for key in _RESULT_KEYS if given(fields, key) is not None}
    reader.close(fields, (*_KEYS, *turn.result_of))
    return results if results and not turn.parts else [*results, turn]


def _role(fields: Fields) -> str:
    name = given(fields, "role", "from")
    if (role := ROLES.get(normal(str(name)))) is None:
        raise ValueError(f"the role is {name!r:.40}. Use system, user, assistant or tool.")
    return role


def _weight(fields: Fields) -> bool | None:
    """Return whether the message is to be learnt, or `None` if it does not say."""
    switches = {key: as_switch(fields[key]) for key in WEIGHT_KEYS if not is_absent(fields.get(key))}
    for key, switch in switches.items():
        if switch is None:
            raise ValueError(f"`{key}` is {fields[key]!r:.40}, and turns are only labelled or not. Give 0 or 1.")
    return given(switches, *switches)
