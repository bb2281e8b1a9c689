"""Models and processors by name, and LoRA on them."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from hf_cp_trainer.errors import summarize


@dataclass(frozen=True)
class Pretrained:
    """A model's folder or hub name, from which its config, processor and weights are read."""

    name: str
    trust_remote_code: bool = False

    def config(self) -> transformers.PreTrainedConfig:
        return self._read(transformers.AutoConfig, "config")

    def processor(self, **settings: Any) -> Any:
        """Return the model's processor, or its tokenizer if it takes only text."""
        return self._read(transformers.AutoProcessor, "tokenizer or processor", **settings)

    def model(self, **options: Any) -> transformers.PreTrainedModel:
        """Load the weights. `options` are those of `from_pretrained`."""
        return self._read(auto_class(self.config()), "weights", **options)

    def _read(self, kind: Any, what: str, **options: Any) -> Any:
        """Call `kind.from_pretrained`, and raise any failure as a `ValueError` of one line."""
        name = self.name
        if not Path(name).exists() and (name.startswith(("/", ".", "~")) or name.count("/") > 1):
            raise ValueError(f"There is no folder {name}. Give a model's folder, or a hub name.")
        try:
            return kind.from_pretrained(name, trust_remote_code=self.trust_remote_code, **options)
        except ImportError:
            raise
        except Exception as error:  # a field of the wrong type raises one of the hub's own classes
            raise ValueError(f"Cannot read the {what} of {name}. {summarize(error)}") from error


def auto_class(config: Any) -> Any:
    for mapping, auto in (
        (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.AutoModelForImageTextToText),
        (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.AutoModelForCausalLM),
        (transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING, transformers.AutoModelForMultimodalLM),
        (transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, transformers.AutoModelForSeq2SeqLM),  # some audio models
    ):
        if type(config) in mapping:
            return auto
    raise ValueError(f"`{config.model_type}` is not a language model. For other models, call `verify` in Python.")


def skeleton(config: Any) -> Any:
    """The model without weights."""
    with torch.device("meta"):
        return auto_class(config).from_config(copy.deepcopy(config), dtype=torch.float32)


def lora_targets(model: Any, within: nn.Module) -> list[str]:
    """The names of the linear layers `within` a model that can take an adapter."""
    inside = set(within.modules()) - {model.get_output_embeddings()}
    linears = [name for name, x in model.named_modules() if x in inside and type(x).__name__ in ("Linear", "Conv1D")]
    # PEFT refuses a Mamba layer's `out_proj`, and some layers read these weights without calling them.
    return [name for name in linears if not name.endswith(("out_proj", "dt_proj", "router", ".gate"))]
