"""Running a model's processor on a conversation and its decoded media."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import ProcessorMixin
from transformers.processing_utils import OmniModalProcessorMixin

from hf_cp_trainer.data.clips import Clip
from hf_cp_trainer.data.conversation import MEDIA, Message
from hf_cp_trainer.data.decoding import MediaError
from hf_cp_trainer.data.frames import LazyFrames, ShapeOnly
from hf_cp_trainer.data.packing import TOKEN_KEYS
from hf_cp_trainer.plan.batch import Inputs

_UNUSED_KEYS = ("video_metadata", "attention_mask")


def media_token_ids(processor: ProcessorMixin) -> Tensor:
    """Return the tokens that stand for media. Gemma 3's `image_token` opens an image, and `image_token_ids` fill it."""
    tokenizer = getattr(processor, "tokenizer", processor)
    ids = set()
    for kind in MEDIA:
        if token := getattr(processor, f"{kind}_token", None):
            ids.add(tokenizer.convert_tokens_to_ids(str(token)))
        if processor is not tokenizer:
            ids.update(getattr(processor, f"{kind}_token_ids", ()))
    return torch.tensor(sorted(ids - {None, tokenizer.unk_token_id}), dtype=torch.long)


@dataclass(frozen=True)
class ProcessorCall:
    """A conversation for a processor.

    Attributes:
        processor: The model's.
        text: The conversation as it was rendered, with a placeholder for each image, video and sound.
        messages: Its turns, from which the processor takes the media.
        media: For each of their media parts, in order: an image, a sound's samples or a `Clip`.
    """

    processor: ProcessorMixin
    text: str
    messages: list[Message]
    media: Sequence[object]

    def inputs(self) -> Inputs:
        """Return the model's inputs, with no batch axis on the tokens."""
        try:
            return self._run(LazyFrames.of)
        except (ImportError, MemoryError, MediaError):
            raise
        except Exception as error:  # each processor has its own classes
            raise ValueError(f"its media cannot be prepared ({error}). Mend the file, or remove the row.") from error

    def tokens(self) -> Inputs:
        """Return only the per-token inputs. No video is decoded, unless the processor looks at its pixels."""
        inputs = None
        if self._clips:
            with suppress(Exception):  # whatever a tensor without values makes the processor raise
                inputs = self._run(ShapeOnly.of)
        return {key: value for key, value in (inputs or self.inputs()).items() if key in TOKEN_KEYS}

    @property
    def _clips(self) -> list[Clip]:
        return [item for item in self.media if isinstance(item, Clip)]

    def _run(self, frames_of: Callable[[Clip], Tensor]) -> Inputs:
        processor = self.processor
        options: dict[str, Any] = {"return_tensors": "pt"}  # with no option, SmolVLM's takes `rendered` for one
        if self._clips:
            options |= {"video_metadata": [clip.metadata() for clip in self._clips], "do_sample_frames": False}
            processor = _with_true_time_steps(processor, self._clips)
        media = iter([frames_of(item) if isinstance(item, Clip) else item for item in self.media])
        messages = [_filled(message, media) for message in self.messages]
        if self._clips and interleaves_sound(processor):
            batch = self._run_with_sound(processor, messages, options)
        else:
            batch = processor.apply_chat_template(
                [messages],
                chat_template="{{ rendered }}",
                rendered=self.text,
                sanitize_control_tokens=False,  # which would take the whole text for the user's
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
                processor_kwargs=options,
            )
        return {key: x[0] if key in TOKEN_KEYS else x for key, x in batch.items() if key not in _UNUSED_KEYS}

    def _run_with_sound(self, processor: ProcessorMixin, messages: list[Message], options: dict[str, Any]) -> Inputs:
        """Give the processor each video's sound track. `apply_chat_template` takes those only as paths."""
        extractor = processor.feature_extractor
        items: dict[str, list[Any]] = {kind: [] for kind in MEDIA}
        video_of_sound: list[int | None] = []
        for part in (part for x in messages if isinstance(x["content"], list) for part in x["content"]):
            if (kind := part["type"]) == "video":
                video_of_sound.append(len(items["video"]))
                items["audio"].append(self._clips[len(items["video"])].sound(extractor.sampling_rate))
            elif kind == "audio":
                video_of_sound.append(None)
            if kind in MEDIA:
                items[kind].append(part[kind])
        if max(map(len, items["audio"])) > getattr(extractor, "n_samples", float("inf")):
            raise MediaError(
                f"its sound is longer than the {extractor.n_samples / extractor.sampling_rate:g} seconds that the "
                "processor keeps. Give a shorter span with `video_start` and `video_end`."
            )
        batch = processor(
            text=[self.text],
            images=[items["image"]] if items["image"] else None,
            videos=[items["video"]],
            audio=items["audio"],
            audio_from_video_indices=video_of_sound,
            load_audio_from_video=True,
            **options,
        )
        return dict(batch, use_audio_in_video=True)


def interleaves_sound(processor: ProcessorMixin) -> bool:
    """Whether the processor puts a video's sound between its frames, as Qwen2.5-Omni's does when it is asked to."""
    return isinstance(processor, OmniModalProcessorMixin) and processor.load_audio_from_video


def _filled(message: Message, media: Iterator[object]) -> Message:
    """Return the message with the next of `media` in each of its media parts."""
    if not isinstance(message["content"], list):
        return message
    parts = []
    for part in message["content"]:
        kind = part["type"]
        parts.append(part if kind == "text" else {"type": kind, kind: next(media)})
    return message | {"content": parts}


def _with_true_time_steps(processor: ProcessorMixin, clips: list[Clip]) -> ProcessorMixin:
    """Return a processor that uses each clip's own rate. Qwen's omni ones take one for all, whatever the metadata."""
    if not isinstance(processor, OmniModalProcessorMixin):
        return processor

    def replace_video_token(video_inputs: Inputs, *args: Any, **kwargs: Any) -> str:
        if "video_second_per_grid" in video_inputs:
            frames_per_step = processor.video_processor.temporal_patch_size
            video_inputs["video_second_per_grid"] = [frames_per_step * x.duration / len(x.indices) for x in clips]
        return processor.replace_video_token(video_inputs, *args, **kwargs)

    corrected = copy.copy(processor)
    corrected.replace_video_token = replace_video_token
    return corrected
