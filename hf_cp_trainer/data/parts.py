"""Reading a message's content and tool calls, as OpenAI, Anthropic, transformers and LLaMA-Factory write them."""

import math
from collections.abc import Mapping, Sequence

from hf_cp_trainer.data.conversation import MEDIA, Call, Part, Turn
from hf_cp_trainer.data.fields import Fields, KeyReader, answer, as_text, given, normal, normal_fields, parsed
from hf_cp_trainer.data.json_text import dumps

KINDS = {
    "text": "text", "input_text": "text", "output_text": "text", "thinking": "reasoning", "reasoning": "reasoning",
    "tool_use": "call", "tool_call": "call", "tool_result": "result",
    **{name: kind for kind in MEDIA for name in (kind, f"{kind}_url", f"input_{kind}")},
}  # fmt: skip
VIDEO_KEYS = ("video_start", "video_end", "fps", "nframes")
_TEXT_KEYS = ("text", "value", "content")
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")


def read_content(content: object, turn: Turn, reader: KeyReader) -> list[Turn]:
    """Add the content to `turn`. Return the tool results that it holds, which are turns of their own."""
    if turn.role == "tool" and not isinstance(content, str | None) and not _is_typed(content):
        content = dumps(content, ensure_ascii=False)
    if isinstance(content, Mapping | bool):
        raise ValueError(f"the content is {content!r:.40}. Give a string, or a list of parts.")
    results = []
    for part in _parts(content):
        if not isinstance(part, Mapping):
            turn.parts.append({"type": "text", "text": as_text(part, "the content")})
            continue
        fields = normal_fields(part)
        kind = _kind(fields)
        if kind == "text" and (text := _text(fields, reader)) is not None:
            turn.parts.append({"type": "text", "text": text})
        elif kind == "reasoning":
            turn.reasoning += _reasoning(fields, reader)
        elif kind == "call":
            turn.calls.append(read_call(fields, reader))
        elif kind == "result":
            results.append(_result(fields, reader))
        elif kind in MEDIA:
            turn.parts.append(_media(kind, fields, reader))
        else:
            raise ValueError(
                f"the part {part!r:.60} is unknown. Give it the `type` image, video or audio, or text and a `text`."
            )
    return results


def read_call(written: object, reader: KeyReader) -> Call:
    """Read a call that is bare, or wrapped under `function` or `value`."""
    outer = _call_fields(written)
    wrapped = given(outer, "function", "value")
    call = outer if wrapped is None else _call_fields(wrapped)
    if not isinstance(call.get("name"), str):
        raise ValueError("a tool call has no `name`. Give it `name` and `arguments`.")
    arguments = parsed(given(call, *_ARGUMENT_KEYS) or {}, "`arguments`")
    if not isinstance(arguments, Mapping):
        raise ValueError("`arguments` is no JSON object. Write one, with a key for each parameter.")
    reader.close(call, ("id", "type", "name", *_ARGUMENT_KEYS))
    if call is not outer:
        reader.close(outer, ("id", "type", "function", "value"))
    return {"id": str(outer.get("id") or call.get("id") or ""), "name": call["name"], "arguments": dict(arguments)}


def _parts(content: object) -> Sequence[object]:
    if content is None:
        return []
    return content if isinstance(content, list | tuple) else [content]


def _call_fields(written: object) -> Fields:
    call = parsed(written, "a call")
    return normal_fields(call) if isinstance(call, Mapping) else {}


def _kind(fields: Fields) -> str | None:
    """Return a part's kind, by its `type` or else by the key that it fills."""
    if (name := given(fields, "type")) is not None:
        return KINDS.get(normal(str(name)))
    return next((kind for kind in ("text", *MEDIA) if given(fields, kind) is not None), None)


def _is_typed(content: object) -> bool:
    """Whether a tool's result is a list of parts, and not data."""
    if not isinstance(content, list) or not content or not all(isinstance(part, Mapping) for part in content):
        return False
    kinds = (normal_fields(part).get("type") for part in content)
    return all(KINDS.get(normal(str(kind))) in ("text", "result", *MEDIA) for kind in kinds)


def _text(fields: Fields, reader: KeyReader, *more_keys: str) -> str | None:
    """Return a part's text, or `None` if it has no key for that."""
    keys = (*_TEXT_KEYS, *more_keys)
    reader.close(fields, ("type", *keys))
    if (text := answer(fields, *keys)) is None:
        return "" if any(fields.get(key) == "" for key in keys) else None
    if isinstance(text, list):  # Mistral's reasoning has parts of its own
        pieces = [normal_fields(piece) if isinstance(piece, Mapping) else {"text": piece} for piece in text]
        return "".join(_text(piece, reader) or "" for piece in pieces)
    return as_text(text, "a part")


def _reasoning(fields: Fields, reader: KeyReader) -> str:
    """Return a part's reasoning. OpenAI's may have only a `summary` of it."""
    keys = ("thinking", "reasoning")
    is_whole = any(given(fields, key) for key in (*_TEXT_KEYS, *keys))
    return _text(fields, reader, *(keys if is_whole else ("summary",))) or ""


def _result(fields: Fields, reader: KeyReader) -> Turn:
    turn = Turn("tool")
    read_content("" if fields.get("content") is None else fields["content"], turn, reader)
    if (call_id := given(fields, "tool_use_id")) is not None:
        turn.result_of = {"tool_call_id": str(call_id)}
    reader.close(fields, ("type", "content", "tool_use_id"))
    return turn


def _media(kind: str, fields: Fields, reader: KeyReader) -> Part:
    keys = (kind, "path", "url", f"{kind}_url", f"input_{kind}", "value", "source")
    part = {"type": kind, kind: given(fields, *keys)}
    understood = ["type", *keys]
    if kind == "video":
        names: dict[str, tuple[str, ...]] = {option: (option,) for option in VIDEO_KEYS}
        if isinstance(part[kind], list):
            names["fps"] = ("fps", "sample_fps")  # Qwen's name for the rate of a list of frames
        for option, spellings in names.items():
            understood += spellings
            if (value := given(fields, *spellings)) is not None:
                part[option] = _video_option(option, value)
    reader.close(fields, understood)
    return part


def _video_option(key: str, value: object) -> float:
    """Return a count, a rate or a time, which may be written as text."""
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    least = {"video_start": 0, "nframes": 1}.get(key, 1e-6)
    if not least <= number < math.inf or (key == "nframes" and number % 1):
        wanted = {"fps": "a positive number", "nframes": "a positive whole number"}.get(key, "a time in seconds")
        raise ValueError(f"`{key}` is {value!r:.40}. Give {wanted}.")
    return int(number) if key == "nframes" else number
