"""Putting a row's images, videos and sounds in their places, and decoding them."""

import io
import re
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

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
    if kind == "text":
        return part
    if kind == "audio":
        return part | {kind: _samples(item, processor.feature_extractor.sampling_rate)}
    if kind == "image":
        return part | {kind: _image(item)}
    frames, facts = _frames(item, processor, video_frames)
    metadata.append(facts)
    return part | {kind: frames}


def _image(image: Any) -> Any:
    """Upright and in RGB, from a file or from its bytes alike. An array stays as it is."""
    from PIL import Image
    from transformers.image_utils import load_image

    image = Image.open(image) if isinstance(image, io.BytesIO) else image
    return load_image(image) if isinstance(image, str | Image.Image) else image


def _frames(video: Any, processor: Any, wanted: int | None) -> tuple[np.ndarray, Any]:
    """transformers' reader trusts the header's count of frames, which WebM and Matroska files do not have."""
    import av
    from transformers.video_utils import VideoMetadata

    with av.open(video, "r") as file:
        stream = file.streams.video[0]
        if not (count := stream.frames):
            count = sum(packet.size > 0 for packet in file.demux(stream))
            file.seek(0)
        fps = float(stream.average_rate or stream.guessed_rate or 0)
        facts = VideoMetadata(
            count, fps=fps, width=stream.width, height=stream.height, duration=count / fps, video_backend="pyav"
        )
        if wanted is None:
            numbers = set(np.asarray(processor.video_processor.sample_frames(facts)).tolist())
        else:
            numbers = set(np.linspace(0, count - 1, wanted).round().tolist())
        first = enumerate(islice(file.decode(stream), int(max(numbers)) + 1))
        frames = {number: frame.to_ndarray(format="rgb24") for number, frame in first if number in numbers}
    facts.frames_indices = list(frames)
    return np.stack(list(frames.values())), facts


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
