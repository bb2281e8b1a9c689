"""What a command's `MODEL` names: a checkpoint, perhaps with an adapter, and how it is to be loaded."""

import argparse
import json
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import nn
from transformers import (
    BitsAndBytesConfig,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)

from hf_cp_trainer.integrations.trainer.checkpoint_folder import has_only_sharded_weights, merge_command
from hf_cp_trainer.integrations.trainer.output_folder import (
    ADAPTER_CONFIG,
    CONFIG,
    CONTEXT_CONFIG,
    GENERATION_CONFIG,
)
from hf_cp_trainer.model.loading import Pretrained, find_file, lora_targets, skeleton
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.options.model import LoadOptions, ModelOptions
from hf_cp_trainer.tuning.context import Extension, extension_for


@dataclass(frozen=True)
class ModelSource(Pretrained):
    """A checkpoint as the commands load it. `name` is a full model, and `model()` returns it without the adapter.

    Attributes:
        adapter: The folder of a LoRA adapter for that model.
        extension: What extends its context: the adapter's own, or what the flags ask for.
        options: The flags that change the model as it loads.
    """

    adapter: Path | None = None
    extension: Extension | None = None
    options: LoadOptions = LoadOptions()  # noqa: RUF009

    @classmethod
    def from_flags(cls, flags: argparse.Namespace) -> "ModelSource":
        """Find `MODEL`. The flags for RoPE take effect only in `extended_to`, which needs the data's length."""
        options = ModelOptions.from_flags(flags)
        name = flags.model
        adapter = None
        if options.lora_from:
            if not find_file(options.lora_from, ADAPTER_CONFIG):
                raise ValueError(
                    f"`--lora_from {options.lora_from}` has no `{ADAPTER_CONFIG}`. Give an adapter's folder."
                )
            if _is_adapter(name):
                raise ValueError(f"{name} holds an adapter too. With `--lora_from`, give a full model as MODEL.")
            adapter = _local_folder(options.lora_from)
        elif _is_adapter(name):
            adapter = _local_folder(name)
            name = _base_of(adapter)
        if has_only_sharded_weights(Path(name)) and (command := merge_command(Path(name))):
            raise ValueError(f"{name} is a sharded checkpoint. To use it as a model, first run `{command}`.")
        has_extension = adapter is not None and (adapter / CONTEXT_CONFIG).exists()
        extension = Extension.read(adapter / CONTEXT_CONFIG) if adapter and has_extension else None
        source = cls(absolute(name), options.trust_remote_code, adapter, extension, LoadOptions.from_flags(flags))
        source._check_quantization()
        return source

    def extended_to(self, length: int) -> "ModelSource":
        """Apply `--rope_scaling` and `--rope_theta`, for sequences of up to this many tokens."""
        extension = extension_for(self.config(), self.options, length)
        return replace(self, extension=extension or self.extension)

    def config(self) -> PreTrainedConfig:
        config = super().config()
        return self.extension.applied_to(config) if self.extension else config

    def processor(self, **settings: object) -> ProcessorMixin | PreTrainedTokenizerBase:
        """Load the processor that the adapter was trained with, or else the model's."""
        if self.adapter and self._adapter_has_processor():
            return self._processor_in(str(self.adapter), **settings)
        return super().processor(**settings)

    def model(self, **options: Any) -> PreTrainedModel:
        if self.options.load_in_4bit:
            options = {"quantization_config": self._nf4(options["dtype"]), **options}
        model = super().model(**options)
        if self.adapter and (self.adapter / GENERATION_CONFIG).exists():
            model.generation_config = GenerationConfig.from_pretrained(self.adapter)
        return model

    def stays_quantized(self) -> bool:
        return self.options.load_in_4bit or super().stays_quantized()

    def quantized_bits(self) -> int | None:
        """Return the bits in a weight of the decoder's linear layers, if bitsandbytes quantizes those."""
        published = getattr(self.config(), "quantization_config", None) or {}
        if self.options.load_in_4bit or published.get("load_in_4bit"):
            return 4
        return 8 if published.get("load_in_8bit") else None

    def _adapter_has_processor(self) -> bool:
        """Whether the adapter's folder has a tokenizer, and a processor too if the model has one."""
        assert self.adapter is not None
        settings = ("processor_config.json", "preprocessor_config.json")
        lacks_settings = not any((self.adapter / name).exists() for name in settings)
        needs_settings = lacks_settings and any(find_file(self.name, name) for name in settings)
        return (self.adapter / "tokenizer_config.json").exists() and not needs_settings

    def _check_quantization(self) -> None:
        if not self.options.load_in_4bit:
            return
        import_module("bitsandbytes")  # so that its absence shows before the data check
        if getattr(self.config(), "quantization_config", None):
            raise ValueError(f"{self.name} is quantized already. Leave `--load_in_4bit` out.")

    def _nf4(self, dtype: torch.dtype) -> BitsAndBytesConfig:
        """Return QLoRA's settings for the decoder. FSDP2 shards the packed weights only if they are of `dtype`."""
        parts = ModelParts.of(skeleton(self.config()))
        # The others are the towers', the head, and those whose weights a layer may read without calling them.
        quantized = set(lora_targets(parts.outer, parts.decoder))
        linears = {name for name, module in parts.model.named_modules() if isinstance(module, nn.Linear)}
        return BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
            bnb_4bit_quant_storage=dtype,
            llm_int8_skip_modules=sorted(linears - quantized),
        )


def absolute(name: str) -> str:
    """Return a local path as an absolute one, which holds in any working directory. A hub name stays as it is."""
    return str(Path(name).absolute()) if Path(name).exists() else name


def _is_adapter(name: str) -> bool:
    return not find_file(name, CONFIG) and bool(find_file(name, ADAPTER_CONFIG))


def _local_folder(name: str) -> Path:
    """Return an adapter's folder. One on the hub is downloaded, without its checkpoints."""
    return Path(name if Path(name).is_dir() else snapshot_download(name, ignore_patterns="*/*")).absolute()


def _base_of(adapter: Path) -> str:
    """Return the model that an adapter names as its base."""
    try:
        name = json.loads((adapter / ADAPTER_CONFIG).read_bytes()).get("base_model_name_or_path")
    except ValueError as error:
        raise ValueError(f"Cannot read {adapter / ADAPTER_CONFIG}: {error}.") from None
    if not name or not find_file(name, CONFIG):
        raise ValueError(
            f"The adapter in {adapter} names {name!r} as its base model, which cannot be found. Give that model as "
            f"MODEL, with `--lora_from {adapter}`."
        )
    return name
