"""Loading the processor of a run, with the user's settings and chat template."""

import difflib
import json
from collections.abc import Mapping
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from hf_cp_trainer.data.template import Processor
from hf_cp_trainer.model.introspection import parameters
from hf_cp_trainer.model.loading import Pretrained

# `from_pretrained` takes these itself, so they are no attribute of the processor.
_LOADING_OPTIONS = ("backend", "cache_dir", "fix_mistral_regex", "revision", "subfolder", "use_fast")


def load_processor(
    model: Pretrained, processor_options: str | Mapping[str, object] | None, template_file: str | None
) -> Processor:
    """Return the model's processor, or its tokenizer if it takes only text.

    Args:
        model: The model.
        processor_options: Arguments for `AutoProcessor.from_pretrained`: JSON, or a `--config` file's mapping.
        template_file: A Jinja file that replaces the model's own chat template.
    """
    settings = _parse_settings(processor_options or {})
    takes_sound_tracks = settings.pop("load_audio_from_video", False)  # most processors would drop this argument
    if settings:
        _check_settings_are_known(settings, model.processor())
    processor = model.processor(**settings)
    if takes_sound_tracks:
        processor.load_audio_from_video = True
    tokenizer = getattr(processor, "tokenizer", processor)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise ValueError(f"{model.name} has no tokenizer. Give a chat model.")
    if template_file:
        content = Path(template_file).read_bytes()
        template = content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
        processor.chat_template = template
        tokenizer.chat_template = template
    processor.chat_template = processor.chat_template or tokenizer.chat_template
    return processor


def _parse_settings(given: str | Mapping[str, object]) -> dict[str, object]:
    try:
        return dict(json.loads(given) if isinstance(given, str) else given)
    except (ValueError, TypeError):
        raise ValueError(f"`--processor_options` is {given}. Give a JSON object.") from None


def _check_settings_are_known(settings: Mapping[str, object], processor: Processor) -> None:
    """Refuse a setting that no component of the processor has, which `from_pretrained` would ignore."""
    component_names = processor.get_attributes() if hasattr(processor, "get_attributes") else []
    components = [processor, *(getattr(processor, name, None) for name in component_names)]
    known = set(_LOADING_OPTIONS)
    for component in components:
        known.update(dir(component))
        known.update(parameters(type(component)))
        valid_kwargs = getattr(component, "valid_kwargs", None)
        known.update(getattr(valid_kwargs, "__annotations__", ()))
    for name in settings:
        if name not in known and not any(hasattr(component, name) for component in components):
            similar = difflib.get_close_matches(name, known, n=1)
            remedy = f"Did you mean `{similar[0]}`?" if similar else "Leave it out."
            raise ValueError(f"`--processor_options` has `{name}`, which this model's processor ignores. {remedy}")
