"""Published checkpoints that name code of their own, although transformers has a port that reads their weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import transformers

Fields = dict[str, Any]  # of a `config.json`


@dataclass(frozen=True)
class Port:
    """How to read such a checkpoint with transformers' classes."""

    config: Callable[[Fields], transformers.PreTrainedConfig]
    processor: Callable[..., transformers.ProcessorMixin]  # of the checkpoint's name, its config, and settings


def _nemotron_omni_config(fields: Fields) -> transformers.PreTrainedConfig:
    fields = _without_own_code(fields)
    for name in ("llm_config", "vision_config", "sound_config"):
        if fields.get(name):
            fields[name] = _without_own_code(fields[name])
    fields["vision_config"].setdefault("video_temporal_patch_size", fields.get("video_temporal_patch_size", 2))
    if fields.get("sound_config"):  # the port's Parakeet has other defaults
        fields["sound_config"] = {"attention_bias": False, "scale_input": False} | fields["sound_config"]
    fields["video_pruning_rate"] = 0.0  # pruning drops tokens but not their labels, so it is for inference only
    return transformers.NemotronH_Omni_Reasoning_V3_Config(**fields)


def _nemotron_omni_processor(
    name: str, config: transformers.PreTrainedConfig, **settings: Any
) -> transformers.ProcessorMixin:
    """The checkpoint has one file for images and video, and keeps the settings of frames and of sound in its config."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    images, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
    images = _without_own_code(images)
    frames = {key: x for key, x in config.vision_config.to_dict().items() if key in _NEMOTRON_FRAME_SETTINGS}
    shared = {key: images[key] for key in _NEMOTRON_SHARED_SETTINGS if key in images}
    mel_bins = config.audio_config.num_mel_bins if config.audio_config else 128
    image_processor, _ = transformers.NemotronH_Omni_Reasoning_V3ImageProcessor.from_dict(
        images, return_unused_kwargs=True, **settings
    )
    video_processor, _ = transformers.NemotronH_Omni_Reasoning_V3VideoProcessor.from_dict(
        shared | frames, return_unused_kwargs=True, **settings
    )
    return transformers.NemotronH_Omni_Reasoning_V3Processor(
        image_processor=image_processor,
        video_processor=video_processor,
        tokenizer=tokenizer,
        feature_extractor=transformers.ParakeetFeatureExtractor(feature_size=mel_bins),
        chat_template=tokenizer.chat_template,
        video_temporal_patch_dim=config.video_temporal_patch_size,
    )


def _without_own_code(fields: Fields) -> Fields:
    names_of_classes = ("auto_map", "architectures", "model_type", "image_processor_type", "processor_class")
    return {key: value for key, value in fields.items() if key not in names_of_classes}


_NEMOTRON_SHARED_SETTINGS = ("norm_mean", "norm_std", "patch_size", "downsample_ratio")
_NEMOTRON_FRAME_SETTINGS = ("video_target_num_patches", "video_maintain_aspect_ratio")

# By the `model_type` in the checkpoint's `config.json`.
PORTS = {"NemotronH_Nano_Omni_Reasoning_V3": Port(_nemotron_omni_config, _nemotron_omni_processor)}
