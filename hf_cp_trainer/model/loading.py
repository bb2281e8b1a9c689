"""Loading published models and processors by name, and building models from a config."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING
from transformers.utils import cached_file

from hf_cp_trainer.errors import summarize
from hf_cp_trainer.model.introspection import parameters
from hf_cp_trainer.model.ports import PORTS, ConfigFields, Port

# Each auto class, and its table of config classes, in the order in which they are tried.
_AUTO_CLASSES = {
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",  # some audio models
}
_LINEAR_CLASSES = ("Linear", "Conv1D", "Linear4bit", "Linear8bitLt")


@dataclass(frozen=True)
class Pretrained:
    """A published checkpoint, read in the form in which it can be trained.

    It differs from transformers' auto classes in four ways. It chooses the auto class itself. It dequantizes MXFP4
    and FP8 weights. It fetches no kernel from the hub. It reads Nemotron-3-Nano-Omni's files with transformers' own
    classes, and not with the code that they name.

    Nothing is read until a method is called. A checkpoint that cannot be read gives a `ValueError` of one line.

    Example:
        ```python
        checkpoint = Pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
        model = checkpoint.model(dtype=torch.bfloat16)
        processor = checkpoint.processor()
        ```

    Attributes:
        name: A hub name or a folder.
        trust_remote_code: Whether to run the code that comes with the checkpoint, if it has any.
    """

    name: str
    trust_remote_code: bool = False

    def config(self) -> PreTrainedConfig:
        """Read the model's config, without its weights.

        Returns:
            A new config object on each call.

        Raises:
            ValueError: The config cannot be read, or needs code that is not trusted.
        """
        with self._explaining_errors("config"):
            port = self._port()
            if port is None:
                return transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=self.trust_remote_code)
            config = port.config(self._config_fields())
            config.name_or_path = self.name
            return config

    def processor(self, **settings: object) -> ProcessorMixin | PreTrainedTokenizerBase:
        """Load what turns text and media into the model's inputs.

        Args:
            **settings: Overrides of the processor's settings, as for `AutoProcessor.from_pretrained`.

        Returns:
            The model's processor, or its tokenizer if it takes only text.

        Raises:
            ValueError: Its files cannot be read, or need code that is not trusted.
        """
        return self._processor_in(self.name, **settings)

    def model(self, **options: object) -> PreTrainedModel:
        """Load the model with its weights.

        Args:
            **options: Arguments of `from_pretrained`, such as `dtype`. They override this class's own.

        Returns:
            The language model with its head, and with its towers if it has any.

        Raises:
            ValueError: It is no language model, its weights cannot be read, or it needs code that is not trusted.
        """
        config = self.config()
        model_class = auto_class(config)
        with self._explaining_errors("weights"):
            quantization = _quantization(config)
            if quantization and _can_dequantize(quantization):
                quantization["dequantize"] = True
            defaults = {"config": config, "trust_remote_code": self.trust_remote_code, "use_kernels": False}
            return model_class.from_pretrained(self.name, **defaults | options)

    def stays_quantized(self) -> bool:
        """Say whether the checkpoint is quantized in a format that `model` leaves as it is, such as bitsandbytes'.

        Returns:
            `False` for weights that are not quantized, or that `model` dequantizes.

        Raises:
            ValueError: The config cannot be read, or transformers does not know its quantization method.
        """
        quantization = _quantization(self.config())
        return bool(quantization) and not _can_dequantize(quantization)

    def _processor_in(self, name: str, **settings: object) -> ProcessorMixin | PreTrainedTokenizerBase:
        """Load this model's processor from a folder or a hub name, which need not hold its config."""
        with self._explaining_errors("tokenizer or processor"):
            if port := self._port():
                return port.processor(name, self.config(), **settings)
            return transformers.AutoProcessor.from_pretrained(
                name, trust_remote_code=self.trust_remote_code, **settings
            )

    def _port(self) -> Port | None:
        return PORTS.get(self._config_fields().get("model_type", ""))

    def _config_fields(self) -> ConfigFields:
        return PreTrainedConfig.get_config_dict(self.name)[0]

    @contextmanager
    def _explaining_errors(self, what: str) -> Iterator[None]:
        """Turn a failure to read `what` into a `ValueError` of one line. A missing package stays an `ImportError`."""
        name = self.name
        is_path = name.startswith(("/", ".", "~")) or name.count("/") > 1
        if not Path(name).exists() and is_path:
            raise ValueError(f"There is no folder {name}. Give a model's folder, or a hub name.")
        try:
            yield
        except ImportError:
            raise
        except Exception as error:  # a field of the wrong type raises one of the hub's own classes
            if "trust_remote_code=True" in str(error):
                raise ValueError(f"{name} comes with code of its own. To run it, give `--trust_remote_code`.") from None
            raise ValueError(f"Cannot read the {what} of {name}. {summarize(error)}") from error


def find_file(name: str, file_name: str) -> Path | None:
    """Return a file of a model's folder, or its download from the hub. `None` if either does not exist."""
    try:
        found = cached_file(name, file_name)
    except (OSError, ValueError):  # reading the model says what is wrong with its name
        return None
    return Path(found) if found else None


def _quantization(config: PreTrainedConfig) -> ConfigFields:
    """Return the config's `quantization_config` itself, not a copy. It is empty if the weights are not quantized."""
    for section in (config, config.get_text_config(decoder=True)):
        if quantization := getattr(section, "quantization_config", None):
            return quantization
    return {}


def _can_dequantize(quantization: ConfigFields) -> bool:
    """Whether transformers can dequantize such weights as it loads them. Raise if it does not know the method."""
    method = quantization.get("quant_method", "bitsandbytes")
    if method == "bitsandbytes":
        return False
    if method not in AUTO_QUANTIZATION_CONFIG_MAPPING:  # transformers would load the values without their scales
        raise ValueError(f"transformers cannot read weights that `{method}` has quantized. Use the BF16 checkpoint.")
    return "dequantize" in parameters(AUTO_QUANTIZATION_CONFIG_MAPPING[method].__init__)


def auto_class(config: PreTrainedConfig) -> type[transformers.AutoModel]:
    """Return the `AutoModelFor...` class that builds this config's language model."""
    remote_classes = getattr(config, "auto_map", {}) if _is_remote_code(config) else {}
    for class_name, table_name in _AUTO_CLASSES.items():
        if class_name in remote_classes or type(config) in getattr(transformers, table_name):
            return getattr(transformers, class_name)
    raise ValueError(f"`{config.model_type}` is not a language model. For other models, call `verify` in Python.")


def from_config(config: PreTrainedConfig) -> PreTrainedModel:
    """Build the model in fp32, with random weights."""
    return auto_class(config).from_config(config, dtype=torch.float32, trust_remote_code=_is_remote_code(config))


def skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    """Build the model on the meta device, so that its weights take no memory."""
    with torch.device("meta"):
        return from_config(copy.deepcopy(config))


def _is_remote_code(config: PreTrainedConfig) -> bool:
    """Whether the config's class came with a checkpoint. It then exists only because the user trusted that code."""
    return type(config).__module__.startswith("transformers_modules.")


def lora_targets(model: PreTrainedModel, within: nn.Module) -> list[str]:
    """Return the names in `model` of the linear layers that can take a LoRA adapter, apart from the head.

    Args:
        model: The model to adapt.
        within: The part of it to search, or the model itself.
    """
    searched = set(within.modules()) - {model.get_output_embeddings()}
    linears = [name for name, x in model.named_modules() if x in searched and type(x).__name__ in _LINEAR_CLASSES]
    # PEFT refuses a Mamba layer's `out_proj`, and some layers read the other weights without calling their modules.
    return [name for name in linears if not name.endswith(("out_proj", "dt_proj", "router", ".gate"))]
