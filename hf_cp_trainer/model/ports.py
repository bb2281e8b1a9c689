"""Reading checkpoints that come with code of their own by transformers' port of that code.

Such a checkpoint's files name classes and settings that the port does not know, but its weights load unchanged.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import transformers
from transformers import PreTrainedConfig, ProcessorMixin

ConfigFields = dict[str, Any]  # the contents of a `config.json`, or of a section in it

_CLASS_NAME_KEYS = ("auto_map", "architectures", "model_type", "image_processor_type", "processor_class")
_NEMOTRON_SHARED_SETTINGS = ("norm_mean", "norm_std", "patch_size", "downsample_ratio")
_NEMOTRON_FRAME_SETTINGS = ("video_target_num_patches", "video_maintain_aspect_ratio")


@dataclass(frozen=True)
class Port:
    """How to read one kind of checkpoint with transformers' classes.

    Args:
        config: Builds the config from the contents of `config.json`.
        processor: Builds the processor from the checkpoint's name, its config, and the user's settings as keywords.
    """

    config: Callable[[ConfigFields], PreTrainedConfig]
    processor: Callable[..., ProcessorMixin]


def _nemotron_omni_config(fields: ConfigFields) -> PreTrainedConfig:
    """Build Nemotron-Omni's config, with the defaults that the checkpoint's own code has."""
    fields = _without_class_names(fields)
    for name in ("llm_config", "vision_config", "sound_config"):
        if fields.get(name):
            fields[name] = _without_class_names(fields[name])
    fields["vision_config"].setdefault("video_temporal_patch_size", fields.get("video_temporal_patch_size", 2))
    if fields.get("sound_config"):  # the port's Parakeet has other defaults
        fields["sound_config"] = {"attention_bias": False, "scale_input": False} | fields["sound_config"]
    fields["video_pruning_rate"] = 0.0  # pruning drops tokens but not their labels, so it is for inference only
    return transformers.NemotronH_Omni_Reasoning_V3_Config(**fields)


def _nemotron_omni_processor(name: str, config: PreTrainedConfig, **settings: object) -> ProcessorMixin:
    """Build Nemotron-Omni's processor from its parts.

    The checkpoint has one settings file for images and video, and keeps those of frames and audio in its config.
    """
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    image_settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
    image_settings = _without_class_names(image_settings)
    shared_settings = {key: image_settings[key] for key in _NEMOTRON_SHARED_SETTINGS if key in image_settings}
    frame_settings = {key: x for key, x in config.vision_config.to_dict().items() if key in _NEMOTRON_FRAME_SETTINGS}
    mel_bins = config.audio_config.num_mel_bins if config.audio_config else 128

    image_processor, _ = transformers.NemotronH_Omni_Reasoning_V3ImageProcessor.from_dict(
        image_settings, return_unused_kwargs=True, **settings
    )
    video_processor, _ = transformers.NemotronH_Omni_Reasoning_V3VideoProcessor.from_dict(
        shared_settings | frame_settings, return_unused_kwargs=True, **settings
    )
    return transformers.NemotronH_Omni_Reasoning_V3Processor(
        image_processor=image_processor,
        video_processor=video_processor,
        tokenizer=tokenizer,
        feature_extractor=transformers.ParakeetFeatureExtractor(feature_size=mel_bins),
        chat_template=tokenizer.chat_template,
        video_temporal_patch_dim=config.video_temporal_patch_size,
    )


def _without_class_names(fields: ConfigFields) -> ConfigFields:
    """Return the fields without those that point to the checkpoint's own code."""
    return {key: value for key, value in fields.items() if key not in _CLASS_NAME_KEYS}


# By the `model_type` in the checkpoint's `config.json`.
PORTS = {"NemotronH_Nano_Omni_Reasoning_V3": Port(_nemotron_omni_config, _nemotron_omni_processor)}
