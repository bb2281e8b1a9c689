"""Models and processors by name, as they are published, and LoRA on them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from hf_cp_trainer.errors import summarize
from hf_cp_trainer.model.introspection import parameters
from hf_cp_trainer.model.ports import PORTS, Port

_AUTO_CLASSES = {  # in the order in which they are tried
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",  # some audio models
}


@dataclass(frozen=True)
class Pretrained:
    """A published checkpoint, read in the form in which it can be trained.

    MXFP4 and FP8 weights are dequantized, no kernel is fetched from the hub, and Nemotron-3-Nano-Omni's files are read
    with transformers' own classes. Any failure is a `ValueError` of one line.

    Args:
        name: A hub name or a folder.
        trust_remote_code: Run the code that comes with the checkpoint, if it has any.
    """

    name: str
    trust_remote_code: bool = False

    def config(self) -> PreTrainedConfig:
        with self._reading("config"):
            if port := self._port():
                config = port.config(self._config_fields())
                config.name_or_path = self.name
                return config
            return transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=self.trust_remote_code)

    def processor(self, **settings: Any) -> Any:
        """Return the model's processor, or its tokenizer if it takes only text."""
        with self._reading("tokenizer or processor"):
            if port := self._port():
                return port.processor(self.name, self.config(), **settings)
            trusts = self.trust_remote_code
            return transformers.AutoProcessor.from_pretrained(self.name, trust_remote_code=trusts, **settings)

    def model(self, **options: Any) -> PreTrainedModel:
        """Load the weights. `options` are those of `from_pretrained`."""
        config = self.config()
        kind = auto_class(config)
        with self._reading("weights"):
            quantization = _quantization(config)
            if quantization and _can_dequantize(quantization):
                quantization["dequantize"] = True
            defaults = {"config": config, "trust_remote_code": self.trust_remote_code, "use_kernels": False}
            return kind.from_pretrained(self.name, **defaults | options)

    def stays_quantized(self) -> bool:
        """Whether `model` keeps the weights as they are stored, as it does bitsandbytes'."""
        quantization = _quantization(self.config())
        return bool(quantization) and not _can_dequantize(quantization)

    def _port(self) -> Port | None:
        return PORTS.get(self._config_fields().get("model_type", ""))

    def _config_fields(self) -> dict[str, Any]:
        return PreTrainedConfig.get_config_dict(self.name)[0]

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        name = self.name
        if not Path(name).exists() and (name.startswith(("/", ".", "~")) or name.count("/") > 1):
            raise ValueError(f"There is no folder {name}. Give a model's folder, or a hub name.")
        try:
            yield
        except ImportError:
            raise
        except Exception as error:  # a field of the wrong type raises one of the hub's own classes
            if "trust_remote_code=True" in str(error):
                raise ValueError(f"{name} comes with code of its own. To run it, give `--trust_remote_code`.") from None
            raise ValueError(f"Cannot read the {what} of {name}. {summarize(error)}") from error


def _quantization(config: PreTrainedConfig) -> dict[str, Any]:
    """Return the config's own `quantization_config`, which is empty for a checkpoint that is not quantized."""
    found = (getattr(x, "quantization_config", None) for x in (config, config.get_text_config(decoder=True)))
    return next(filter(None, found), {})


def _can_dequantize(quantization: dict[str, Any]) -> bool:
    method = quantization.get("quant_method", "bitsandbytes")
    if method == "bitsandbytes":
        return False
    if method not in AUTO_QUANTIZATION_CONFIG_MAPPING:  # transformers would load the values without their scales
        raise ValueError(f"transformers cannot read weights that `{method}` has quantized. Use the BF16 checkpoint.")
    return "dequantize" in parameters(AUTO_QUANTIZATION_CONFIG_MAPPING[method].__init__)


def auto_class(config: PreTrainedConfig) -> Any:
    """Return the `AutoModelFor...` class that builds this config's language model."""
    own_code = getattr(config, "auto_map", {}) if _is_remote_code(config) else {}
    for auto, mapping in _AUTO_CLASSES.items():
        if auto in own_code or type(config) in getattr(transformers, mapping):
            return getattr(transformers, auto)
    raise ValueError(f"`{config.model_type}` is not a language model. For other models, call `verify` in Python.")


def from_config(config: PreTrainedConfig) -> PreTrainedModel:
    """Build the model in fp32, with random weights."""
    return auto_class(config).from_config(config, dtype=torch.float32, trust_remote_code=_is_remote_code(config))


def skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    """Build the model without weights."""
    with torch.device("meta"):
        return from_config(copy.deepcopy(config))


def _is_remote_code(config: PreTrainedConfig) -> bool:
    """Such a config exists only if the user has trusted the checkpoint's code."""
    return type(config).__module__.startswith("transformers_modules.")


def lora_targets(model: Any, within: nn.Module) -> list[str]:
    """The names of the linear layers `within` a model that can take an adapter."""
    inside = set(within.modules()) - {model.get_output_embeddings()}
    linears = [name for name, x in model.named_modules() if x in inside and type(x).__name__ in ("Linear", "Conv1D")]
    # PEFT refuses a Mamba layer's `out_proj`, and some layers read these weights without calling them.
    return [name for name in linears if not name.endswith(("out_proj", "dt_proj", "router", ".gate"))]
