"""Putting a row's images, videos and sounds in their places, and finding their files."""

import filecmp
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_cp_trainer.data.conversation import MEDIA, Part, Turn
from hf_cp_trainer.data.decoding import IMAGE_SUFFIX, MEDIA_SUFFIX, is_url, named_in_errors, open_image
from hf_cp_trainer.data.fields import Fields, as_list, given, normal_fields

MEDIA_KEYS = (*MEDIA, *(f"{kind}s" for kind in MEDIA))
_IMAGE_FILE = re.compile(rf"{IMAGE_SUFFIX}\Z", re.IGNORECASE)
_NAMED_FILE = rf"(?:https?://|data:|\.*/)[^<>\s]+|[^<>\n]+{MEDIA_SUFFIX}"
_TAG_WITH_FILE = re.compile(rf"<(img|video|audio)>({_NAMED_FILE})</\1>", re.IGNORECASE)  # ms-swift's


@dataclass(frozen=True)
class MediaRules:
    """How media are placed for a model.

    Attributes:
        kinds: Those of `MEDIA` that it takes.
        media_first: Media that have no tag or part open the first question.
    """

    kinds: Collection[str]
    media_first: bool = False


def place_media(turns: list[Turn], fields: Fields, folders: Sequence[Path], rules: MediaRules) -> None:
    """Fill tags and empty parts from the row's lists of media. A tag is text if the row has nothing for it."""
    if any(turn.role == "assistant" and turn.has_media for turn in turns):
        raise ValueError("an answer holds media, which a model cannot write. Move it to a question.")
    questions = [turn for turn in turns if turn.role != "assistant"]
    items = {kind: _column(fields, kind) for kind in MEDIA}
    for turn in questions:
        if turn.role == "user":
            turn.parts = [piece for part in turn.parts for piece in _split_at_tags_with_files(part)]
    for kind in MEDIA:
        if items[kind]:
            _place_items(questions, kind, items[kind], _tag(questions, kind, items), fields, rules)
    for kind in MEDIA:
        if _places(questions, kind) or (kind in rules.kinds and _has_stray_tag(questions, kind)):
            raise ValueError(
                f"it has a `<{kind}>` tag or an empty {kind} part, and no item in `{kind}s` for it. Give one item for "
                "each, or reword a tag that is meant as text."
            )
    media = [part for turn in questions for part in turn.parts if part["type"] != "text"]
    if media and any(_has_swift_boxes(turn.text) for turn in turns):
        raise ValueError("it has ms-swift's `<bbox>` tags. Write the boxes into the text, as the model expects them.")
    for part in media:
        if (kind := part["type"]) not in rules.kinds:
            raise ValueError(f"this model takes no {kind}. Choose one that does, or remove the row.")
        part[kind] = _located(kind, part[kind], folders)


def _has_swift_boxes(text: str) -> bool:
    return "<ref-object>" in text or ("<bbox>" in text and "</bbox>" not in text)


def _column(fields: Fields, kind: str) -> list[Any]:
    items = given(fields, f"{kind}s", kind)
    if isinstance(items, list | tuple) or (isinstance(items, str) and items.startswith(('["', "['", "[["))):
        return as_list(items, f"`{kind}s`")
    return [] if items is None else [items]


def _tag(questions: list[Turn], kind: str, items: Mapping[str, list[Any]]) -> str:
    """Return the tag that stands for this kind in the row. LLaVA-Video marks a video with `<image>`."""
    is_untagged = not any(f"<{kind}>" in turn.text for turn in questions) and not _places(questions, kind)
    return "<image>" if kind == "video" and is_untagged and not items["image"] else f"<{kind}>"


def _places(turns: list[Turn], kind: str) -> list[Part]:
    """Return the parts of this kind that have no item yet."""
    return [part for turn in turns for part in turn.parts if part["type"] == kind and part[kind] is None]


def _has_stray_tag(questions: list[Turn], kind: str) -> bool:
    """Whether a tag opens or ends a line of a question as a place is written, and not as a word of a sentence."""
    stray = re.compile(rf"^<{kind}>(?! [a-z])|(?<![a-z] )<{kind}>\s*$", re.MULTILINE)
    texts = (turn.text for turn in questions if turn.role == "user")
    return any(f"<{kind}>" in text and f"</{kind}>" not in text and stray.search(text) for text in texts)


def _place_items(
    questions: list[Turn], kind: str, items: list[Any], tag: str, fields: Fields, rules: MediaRules
) -> None:
    """Turn the tags into parts, and give each empty part the next of the items."""
    is_llava = given(fields, f"{kind}s") is None
    # Tags in a system prompt or a tool's result are text, unless the user's turns have too few places.
    for roles in (("user",), ("system", "tool")):
        if len(_places(questions, kind)) < len(items):
            for turn in (turn for turn in questions if turn.role in roles):
                turn.parts = [piece for part in turn.parts for piece in _split_at_tag(part, kind, tag, is_llava)]
    places = _places(questions, kind)
    are_images = all(isinstance(item, str) and _IMAGE_FILE.search(item) for item in items)
    if kind == "video" and are_images and len(places) <= 1 < len(items):
        items = [items]  # the frames of one video
    has_parts = any(part["type"] == kind for turn in questions for part in turn.parts)
    if not has_parts and rules.media_first and questions:
        places = [{"type": kind, kind: None} for _ in items]
        first = next((turn for turn in questions if turn.role == "user"), questions[0])
        first.parts = [*places, *first.parts]
    if len(places) != len(items):
        other = "reword a tag that is meant as text" if has_parts else "`--media_first` to put them first"
        raise ValueError(
            f"its questions have {len(places)} `<{kind}>` tag(s) or empty {kind} part(s), and it has {len(items)} "
            f"item(s) in `{kind}s`. Give one item for each, or {other}."
        )
    for part, item in zip(places, items, strict=True):
        part[kind] = item


def _split_at_tag(part: Part, kind: str, tag: str, is_llava: bool) -> list[Part]:
    if part["type"] != "text" or tag not in (text := part["text"]):
        return [part]
    if is_llava:  # whose tag owns the newline beside it, and whose lone image opens its turn
        text = re.sub(f"{tag}\n|\n{tag}(?!\n)", tag, text)
        text = tag + text.replace(tag, "") if text.count(tag) == 1 else text
    first, *others = text.split(tag)
    parts = _text_parts(first)
    for after in others:
        parts += [{"type": kind, kind: None}, *_text_parts(after)]
    return parts


def _split_at_tags_with_files(part: Part) -> list[Part]:
    """Turn each `<img>a.png</img>` into a media part. Likewise `<video>` and `<audio>`."""
    if part["type"] != "text":
        return [part]
    text = part["text"]
    parts = []
    end = 0
    for match in _TAG_WITH_FILE.finditer(text):
        kind = match[1].lower().replace("img", "image")
        parts += [*_text_parts(text[end : match.start()]), {"type": kind, kind: match[2]}]
        end = match.end()
    return parts + _text_parts(text[end:]) if parts else [part]


def _text_parts(text: str) -> list[Part]:
    return [{"type": "text", "text": text}] if text else []


def _located(kind: str, item: object, folders: Sequence[Path]) -> object:
    """Return a file's path, a URL, bytes, what is decoded already, or a list of those for a video's frames."""
    if isinstance(item, list | tuple):
        if kind != "video" or not item:
            raise ValueError(f"one {kind} is a list of files. Give a single file for each.")
        return [_located("image", frame, folders) for frame in item]
    if isinstance(item, Mapping) and "array" not in item:
        item = _source(normal_fields(item), kind)
    if not isinstance(item, str | Path) or is_url(item):
        return item
    file = _find_file(kind, str(item).removeprefix("file://"), folders)
    if os.path.isdir(file):
        return _located(kind, _frames_in(Path(file)), [Path()])
    if kind == "image":
        with named_in_errors(kind, file):
            open_image(file).close()
    return file


def _frames_in(folder: Path) -> list[Path]:
    """Return a folder's images in the order of their numbers, so that `9.png` comes before `10.png`."""
    images = [file for file in folder.iterdir() if _IMAGE_FILE.search(file.name) and not file.name.startswith(".")]
    if not images:
        raise ValueError(f"the video {folder} is a folder without images. Give a file, or a folder of its frames.")
    return sorted(images, key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), file.name))


def _source(fields: Fields, kind: str) -> str | bytes:
    """Return the bytes, the path or the URL in an object, as Arrow, OpenAI and Anthropic write one."""
    if unread := sorted(fields.keys() - {"bytes", "path", "url", "data", "type", "media_type", "format", "detail"}):
        raise ValueError(f"one {kind} has `{unread[0]}`, which would be left out. Give only its `path` or `url`.")
    if isinstance(fields.get("data"), str):
        return f"data:;base64,{fields['data']}"
    return fields.get("bytes") or fields.get("path") or fields.get("url") or ""


def _find_file(kind: str, path: str, folders: Sequence[Path]) -> str:
    """Return the one file that the path names from these folders. A video may be a folder of frames."""
    exists = os.path.exists if kind == "video" and path else os.path.isfile
    for spelling in dict.fromkeys((path, path.replace("\\", "/"))):  # the second as Windows means it
        files = [file for folder in folders if exists(file := folder / spelling)]
        if len(files) > 1 and not all(filecmp.cmp(files[0], other) for other in files[1:]):
            raise ValueError(
                f"the {kind} {path} could be {' or '.join(map(str, files))}. Give a path that tells which."
            )
        if files:
            return str(files[0])
    starts = " or ".join(str(folder.resolve()) for folder in folders)
    raise ValueError(f"the {kind} {path:.300} does not exist. Paths start from {starts}, or from `--media_dir`.")
