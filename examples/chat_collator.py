"""Turning conversations into a batch whose loss lies on the assistant's tokens."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import av
import numpy as np
import torch
from transformers.video_utils import load_video, read_video_pyav

from hf_cp_trainer import PackingCollator

MARK = "\ue000"  # a private-use character, which no template holds
HEADER_TOKENS = 3  # of the turn's opening, matched along with an answer to tell it from the same words elsewhere


@dataclass
class ChatCollator:
    processor: Any  # or a tokenizer
    packing: bool = False
    video_frames: int | None = None

    def __post_init__(self) -> None:
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        return PackingCollator()([self._encode([row]) for row in rows]) if self.packing else self._encode(rows)

    def _encode(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        try:
            batch = self._process([row["messages"] for row in rows])
            pairs = zip(rows, batch["input_ids"], strict=True)
            return {**batch, "labels": torch.stack([self._labels(row["messages"], ids) for row, ids in pairs])}
        except Exception as error:
            for row in rows if len(rows) > 1 else ():  # find the row at fault
                self._encode([row])
            raise ValueError(f"{'; '.join(row['where'] for row in rows)}: {error}") from error

    def _process(self, conversations: list[list[dict]]) -> dict[str, Any]:
        settings = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        if self.processor is self.tokenizer:
            return dict(self.tokenizer.apply_chat_template(list(map(_plain, conversations)), padding=True, **settings))
        metadata: list[Any] = []
        decoded = [
            [m | {"content": [self._decode(p, metadata) for p in m["content"]]} for m in c] for c in conversations
        ]
        options = {"padding": True} | ({"video_metadata": metadata, "do_sample_frames": False} if metadata else {})
        batch = self.processor.apply_chat_template(decoded, processor_kwargs=options, **settings)
        return {key: value for key, value in batch.items() if key != "video_metadata"}

    def _decode(self, part: dict[str, Any], metadata: list[Any]) -> dict[str, Any]:
        """Decode video and audio with PyAV, which brings its own FFmpeg."""
        kind = part["type"]
        reader = {"image": "image_processor", "video": "video_processor", "audio": "feature_extractor"}.get(kind)
        if reader and getattr(self.processor, reader, None) is None:
            raise ValueError(f"this model takes no {kind}.")
        if kind == "audio":
            return part | {kind: _samples(part[kind], self.processor.feature_extractor.sampling_rate)}
        if kind != "video":
            return part
        read = partial(load_video, backend="pyav") if isinstance(part[kind], str) else read_video_pyav
        frames, facts = read(part[kind], sample_indices_fn=self._frame_numbers)
        metadata.append(facts)
        return part | {kind: frames}

    def _frame_numbers(self, metadata: Any, **_: Any) -> np.ndarray:
        if self.video_frames is None:
            return np.asarray(self.processor.video_processor.sample_frames(metadata))
        return np.unique(np.linspace(0, metadata.total_num_frames - 1, self.video_frames).round().astype(int))

    def _render(self, messages: list[dict]) -> str:
        return self.processor.apply_chat_template(
            _plain(messages) if self.processor is self.tokenizer else messages, tokenize=False
        )

    def _labels(self, messages: list[dict], ids: torch.Tensor) -> torch.Tensor:
        """Find each answer in the rendered text, and then its tokens among `ids`, where the media are expanded."""
        text, labels, limit = self._render(messages), torch.full_like(ids, -100), len(ids)
        plain = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        special = {i for i, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        for turn in reversed([i for i, message in enumerate(messages) if message["role"] == "assistant"]):
            marked = [*messages[:turn], {"role": "assistant", "content": [{"type": "text", "text": MARK}]}]
            marked_text = self._render([*marked, *messages[turn + 1 :]])
            start = _shared_start(text, marked_text)
            stop = len(text) - _shared_start(text[start:][::-1], marked_text[::-1])
            if not (inside := [i for i, (a, b) in enumerate(plain["offset_mapping"]) if b > start and a < stop]):
                continue
            first, end = inside[0], inside[-1] + 1
            end += next((n for n, token in enumerate(plain["input_ids"][end : end + 3], 1) if token in special), 0)
            wanted = torch.tensor(plain["input_ids"][max(0, first - HEADER_TOKENS) : end])
            places = (ids[:limit].unfold(0, len(wanted), 1) == wanted).all(1).nonzero()
            if not len(places):
                raise ValueError(f"the tokens of message {turn + 1} cannot be found. An answer may hold only text.")
            limit = int(places[-1])
            answer = slice(limit + len(wanted) - (end - first), limit + len(wanted))
            labels[answer], limit = ids[answer], answer.start
        return labels


def _shared_start(a: str, b: str) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _plain(messages: list[dict]) -> list[dict]:
    if media := next((p["type"] for m in messages for p in m["content"] if p["type"] != "text"), None):
        raise ValueError(f"this model takes no {media}.")
    return [message | {"content": "".join(part["text"] for part in message["content"])} for message in messages]


def _samples(audio: Any, rate: int) -> np.ndarray:
    """Return mono samples at `rate`, from a file or from a row of `datasets`."""
    resampler = av.AudioResampler("flt", "mono", rate)
    if isinstance(audio, str) or hasattr(audio, "read"):
        with av.open(audio) as file:
            frames = list(file.decode(audio=0))
    else:
        frames = [av.AudioFrame.from_ndarray(np.asarray(audio["array"], np.float32)[None], "flt", "mono")]
        frames[0].sample_rate = audio["sampling_rate"]
    return np.concatenate([out.to_ndarray()[0] for frame in (*frames, None) for out in resampler.resample(frame)])
