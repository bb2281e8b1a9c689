"""Putting a row's images, videos and sounds in their places."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_cp_trainer.data.conversation import MEDIA, Part, Turn
from hf_cp_trainer.data.messages import as_list, given

TAG = re.compile(f"<({'|'.join(MEDIA)})>")


def place_media(turns: list[Turn], fields: Mapping[str, Any], folder: Path, media_first: bool) -> None:
    """Turn tags into parts, and fill the parts that name no file from the row's lists."""
    for turn in turns:
        if "<bbox>" in turn.text or "<ref-object>" in turn.text:
            raise ValueError(
                "it has ms-swift's `<bbox>` tags. Write the boxes into the text, as the model expects them."
            )
        turn.parts = [piece for part in turn.parts for piece in _split_at_tags(part, fields)]
        if turn.role == "assistant" and (TAG.search(turn.reasoning) or any(x["type"] != "text" for x in turn.parts)):
            raise ValueError("an answer holds media or a media tag, which a model cannot write. Move it to a question.")
    for kind in MEDIA:
        items, own = _column(fields, kind), [part for turn in turns for part in turn.parts if part["type"] == kind]
        places = [part for part in own if part[kind] is None]
        if items and not own and media_first:
            own = places = [{"type": kind, kind: None} for _ in items]
            next((turn for turn in turns if turn.role == "user"), turns[0]).parts[:0] = own
        if len(places) != len(items):
            other = (
                "reword a tag that is meant as text" if own else "`--media_first` to open the first question with them"
            )
            raise ValueError(
                f"it has {len(places)} `<{kind}>` tag(s) or empty {kind} part(s), and {len(items)} item(s) in "
                f"`{kind}s`. Give one item for each, or {other}."
            )
        for part, item in zip(places, items, strict=True):
            part[kind] = item
        for part in own:
            part[kind] = _located(kind, part[kind], folder)


def _column(fields: Mapping[str, Any], kind: str) -> list[Any]:
    items = given(fields, f"{kind}s", kind)
    is_list = isinstance(items, list | tuple) or (isinstance(items, str) and items.startswith('["'))
    return as_list(items, f"`{kind}s`") if is_list else [] if items is None else [items]


def _split_at_tags(part: Part, fields: Mapping[str, Any]) -> list[Part]:
    if part["type"] != "text" or not TAG.search(text := part["text"]):
        return [part]
    for kind in MEDIA:  # in LLaVA's layout a tag owns the newline beside it, and a lone image opens its turn
        tag = f"<{kind}>"
        if given(fields, kind) is not None and given(fields, f"{kind}s") is None:
            text = re.sub(f"{tag}\n|\n{tag}(?!\n)", tag, text)
            text = tag + text.replace(tag, "") if text.count(tag) == 1 else text
    pieces = enumerate(TAG.split(text))
    return [{"type": x, x: None} if i % 2 else {"type": "text", "text": x} for i, x in pieces if x]


def _located(kind: str, item: Any, folder: Path) -> Any:
    if isinstance(item, Mapping) and "array" not in item:
        item = item.get("bytes") or item.get("path") or item.get("url") or ""
    if isinstance(item, list):
        raise ValueError(f"one {kind} is a list of files. Give a single file for each.")
    if not isinstance(item, str | Path) or str(item).startswith(("http://", "https://", "data:")):
        return item
    if not (file := folder / str(item).removeprefix("file://")).is_file():
        raise ValueError(
            f"the {kind} {file} does not exist. Paths start from {folder.resolve()}, or from `--media_dir`."
        )
    if kind == "image":
        from PIL import Image

        Image.open(file).close()
    return str(file)
