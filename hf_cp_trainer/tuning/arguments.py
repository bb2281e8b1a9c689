"""The `TrainingArguments` of a run: the command's defaults, and flags that would otherwise be ignored."""

from dataclasses import fields
from typing import Any

import torch
import transformers
from transformers.integrations import get_available_reporting_integrations

from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.tuning.dataset import Data
from hf_cp_trainer.tuning.options import RunOptions

DEFAULTS = {
    "output_dir": "outputs",
    "per_device_train_batch_size": 1,
    "per_device_eval_batch_size": 1,
    "num_train_epochs": 1,
    "logging_steps": 1,
    "logging_nan_inf_filter": False,
    "disable_tqdm": True,
    "lora": None,  # neither `--lora` nor `--no_lora`
}
# These are `None` until `training_arguments` fills them in.
DEPENDENT = ("learning_rate", "bf16", "activation_checkpointing", "dataloader_num_workers", "eval_strategy")


def check_flags(values: dict[str, Any]) -> None:
    """Refuse what would be ignored, or would fail only once the model is loaded."""
    adapter_flags = [name for name, value in values.items() if name.startswith("lora_") and value is not None]
    if adapter_flags and values["lora"] is None:  # `--no_lora` may overrule a config file that has them
        raise ValueError(f"`--{adapter_flags[0]}` is for LoRA, and all the weights would be tuned. Add `--lora`.")
    if values["pack_length"] and values["per_device_train_batch_size"] != 1:
        raise ValueError(
            "With `--pack_length`, a batch is one pack. Leave `--per_device_train_batch_size` out, and raise "
            "`--pack_length` or `--gradient_accumulation_steps`."
        )
    strategy = values["train_sampling_strategy"]
    if values["pack_length"] and strategy != "random":
        raise ValueError(
            "With `--pack_length`, the packs come in a random order. Leave `--train_sampling_strategy` out."
        )
    if strategy not in ("random", "sequential"):
        raise ValueError(f"`--train_sampling_strategy {strategy}` needs tokenized rows. Use `--pack_length` instead.")
    reporters = [values["report_to"]] if isinstance(values["report_to"], str) else values["report_to"] or []
    available = get_available_reporting_integrations()
    if missing := [name for name in reporters if name not in (*available, "none", "all")]:
        raise ValueError(
            f"`--report_to {missing[0]}` is not installed. Install that package, or choose from: "
            f"{', '.join([*available, 'none'])}."
        )


def training_arguments(
    values: dict[str, Any], options: RunOptions, data: Data, parts: ModelParts
) -> transformers.TrainingArguments:
    on_gpu = torch.cuda.is_available() and not values["use_cpu"]
    defaults = {
        "learning_rate": 2e-4 if options.lora else 2e-5,
        "bf16": on_gpu and not values["fp16"],
        "activation_checkpointing": on_gpu and parts.outer.supports_gradient_checkpointing,
        "dataloader_num_workers": 1,
        "eval_strategy": "steps" if values["eval_steps"] else "no",
    }
    chosen = {x.name: values[x.name] for x in fields(transformers.TrainingArguments) if x.init}
    chosen |= {name: value for name, value in defaults.items() if chosen[name] is None}
    chosen |= {"use_cpu": not on_gpu, "remove_unused_columns": False, "label_names": ["labels"]}
    chosen["include_num_input_tokens_seen"] = "all" if data.collator.packing else "non_padding"
    return transformers.TrainingArguments(**chosen)
