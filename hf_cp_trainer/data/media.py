"""Putting a row's images, videos and sounds in their places, and decoding them."""

import io
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hf_cp_trainer.data.conversation import MEDIA, Part, Turn
from hf_cp_trainer.data.messages import as_list, given

_TAG = re.compile(f"<({'|'.join(MEDIA)})>")


def place_media(turns: list[Turn], fields: Mapping[str, Any], folder: Path) -> None:
    """Turn tags into parts, and fill the parts that name no file from the row's lists."""
    for turn in turns:
        if "<bbox>" in turn.text or "<ref-object>" in turn.text:
            raise ValueError(
                "it has ms-swift's `<bbox>` tags. Write the boxes into the text, as the model expects them."
            )
        turn.parts = [piece for part in turn.parts for piece in _split_at_tags(part, fields)]
        if turn.role == "assistant" and any(part["type"] != "text" for part in turn.parts):
            raise ValueError("an answer holds media or a media tag, which a model cannot write. Move it to a question.")
    for kind in MEDIA:
        items, own = _column(fields, kind), [part for turn in turns for part in turn.parts if part["type"] == kind]
        places = [part for part in own if part[kind] is None]
        if items and not own:  # with no place marked, as TRL allows, they open the first question
            own = places = [{"type": kind, kind: None} for _ in items]
            next((turn for turn in turns if turn.role == "user"), turns[0]).parts[:0] = own
        if len(places) != len(items):
            raise ValueError(
                f"it has {len(places)} `<{kind}>` tag(s) or empty {kind} part(s), and {len(items)} item(s) in "
                f"`{kind}s`. Give one item for each, or reword a tag that is meant as text."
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
    if part["type"] != "text" or not _TAG.search(text := part["text"]):
        return [part]
    for kind in MEDIA:  # in LLaVA's layout a tag owns the newline beside it, and a lone image opens its turn
        if given(fields, kind) is not None and given(fields, f"{kind}s") is None and text.count(f"<{kind}>") == 1:
            text = f"<{kind}>" + re.sub(f"<{kind}>\n|\n<{kind}>$|<{kind}>", "", text)
    pieces = enumerate(_TAG.split(text))
    return [{"type": x, x: None} if i % 2 else {"type": "text", "text": x} for i, x in pieces if x]


def _located(kind: str, item: Any, folder: Path) -> Any:
    if isinstance(item, Mapping) and "array" not in item:
        item = io.BytesIO(item["bytes"]) if item.get("bytes") else item.get("path") or item.get("url") or ""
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


def decoded(part: Part, processor: Any, video_frames: int | None, metadata: list[Any]) -> Part:
    """PyAV decodes video and sound, since it brings its own FFmpeg. A video's facts are added to `metadata`."""
    kind, item = part["type"], part[part["type"]]
    if kind == "audio":
        return part | {kind: _samples(item, processor.feature_extractor.sampling_rate)}
    if kind == "image" and isinstance(item, io.BytesIO):
        from PIL import Image

        return part | {kind: Image.open(item)}
    if kind != "video":
        return part
    from transformers.video_utils import load_video, read_video_pyav

    def frame_numbers(metadata: Any, **_: Any) -> np.ndarray:
        if video_frames is None:
            return np.asarray(processor.video_processor.sample_frames(metadata))
        return np.unique(np.linspace(0, metadata.total_num_frames - 1, video_frames).round().astype(int))

    read = partial(load_video, backend="pyav") if isinstance(item, str) else read_video_pyav
    frames, facts = read(item, sample_indices_fn=frame_numbers)
    metadata.append(facts)
    return part | {kind: frames}


def _samples(audio: Any, rate: int) -> np.ndarray:
    """Return mono samples at `rate`, from a file or from an `array` and its `sampling_rate`."""
    import av

    resampler = av.AudioResampler("flt", "mono", rate)
    if isinstance(audio, Mapping):
        frames = [av.AudioFrame.from_ndarray(np.asarray(audio["array"], np.float32)[None], "flt", "mono")]
        frames[0].sample_rate = audio["sampling_rate"]
    else:
        with av.open(audio, "r") as file:
            frames = list(file.decode(audio=0))
    return np.concatenate([out.to_ndarray()[0] for frame in (*frames, None) for out in resampler.resample(frame)])
