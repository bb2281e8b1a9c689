"""Adding LoRA adapters to the model of a run, and saving the model with them merged in."""

import warnings
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedModel, TrainingArguments

from hf_cp_trainer.data.template import Processor
from hf_cp_trainer.integrations.trainer.output_folder import CONFIG, GENERATION_CONFIG, MERGED
from hf_cp_trainer.integrations.trainer.run_record import Settings
from hf_cp_trainer.model.loading import Pretrained, lora_targets
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.tuning.model import align_special_tokens_quietly
from hf_cp_trainer.tuning.options import RunOptions
from hf_cp_trainer.weights.checkpoint_files import load_weights

if TYPE_CHECKING:
    from peft import LoraConfig, PeftModel

DEFAULT_RANK = 16
DEFAULT_ALPHA = 32
ALL_LINEAR = "all-linear"  # PEFT's name for every linear layer but the head
ADAPTER_CONFIG = "adapter_config.json"


def check_adapter_folders(model_name: str, options: RunOptions) -> None:
    """Refuse a `MODEL` that is an adapter, and a `--lora_from` that is none."""
    if Path(model_name, ADAPTER_CONFIG).exists() and not Path(model_name, CONFIG).exists():
        raise ValueError(
            f"{model_name} holds an adapter. Give its base model as MODEL, with `--lora --lora_from {model_name}`."
        )
    if options.lora and options.lora_from and not Path(options.lora_from, ADAPTER_CONFIG).exists():
        raise ValueError(f"`--lora_from {options.lora_from}` has no `{ADAPTER_CONFIG}`. Give an adapter's folder.")


def check_lora_targets(model: nn.Module, options: RunOptions) -> None:
    """Refuse a target that names no layer. PEFT would continue as long as one of the targets matches."""
    if not options.lora or options.lora_target_modules == [ALL_LINEAR]:
        return
    names = [name for name, _ in model.named_modules()]
    for target in options.lora_target_modules or ():
        if not any(name == target or name.endswith(f".{target}") for name in names):
            known = sorted({name.rpartition(".")[2] for name in lora_targets(model, model)})
            raise ValueError(f"`--lora_target_modules {target}` names no layer. The model has {', '.join(known)}.")


def lora_settings(options: RunOptions) -> Settings:
    """Return the LoRA options that a resumed run must share, besides the rank and alpha that every trainer records."""
    if not options.lora:
        return {"lora": False}
    targets = sorted(options.lora_target_modules) if options.lora_target_modules else None
    return {"lora": True, "lora_dropout": options.lora_dropout or 0.0, "lora_target_modules": targets}


def add_lora(model: PreTrainedModel, options: RunOptions) -> "PeftModel":
    """Wrap the model in new adapters, or in those of `--lora_from`."""
    import peft

    adapted = peft.get_peft_model(model, _lora_config(model, options))
    if options.lora_from:
        with warnings.catch_warnings(action="ignore"):  # that a rank which awaits its weights copies nothing
            load_weights(Path(options.lora_from), adapted)
    # PEFT would save a copy of an adapted embedding or head, in case it was resized. Here it never is.
    adapted.save_pretrained = partial(adapted.save_pretrained, save_embedding_layers=False)
    return adapted


def _lora_config(model: PreTrainedModel, options: RunOptions) -> "LoraConfig":
    import peft

    if options.lora_from:
        config = peft.LoraConfig.from_pretrained(options.lora_from)
        config.inference_mode = False
        config.base_model_name_or_path = None  # PEFT fills in this model's name
        return config
    targets = options.lora_target_modules or lora_targets(model, ModelParts.of(model).decoder)
    return peft.LoraConfig(
        r=options.lora_r or DEFAULT_RANK,
        lora_alpha=options.lora_alpha or DEFAULT_ALPHA,
        lora_dropout=options.lora_dropout or 0.0,
        target_modules=ALL_LINEAR if targets == [ALL_LINEAR] else targets,
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
    )


def save_merged(source: Pretrained, processor: Processor, args: TrainingArguments) -> None:
    """Merge the adapter in `output_dir` into the base model, on this process's CPU, and save that to `merged/`."""
    import peft

    folder = Path(args.output_dir)
    base = source.model(dtype=torch.bfloat16 if args.bf16 else torch.float32)
    align_special_tokens_quietly(base, processor)
    if (folder / GENERATION_CONFIG).exists():
        base.generation_config = GenerationConfig.from_pretrained(folder)
    adapted = peft.PeftModel.from_pretrained(base, folder, torch_device="cpu")
    _untie_if_adapted(base)
    adapted.merge_and_unload().save_pretrained(folder / MERGED)
    processor.save_pretrained(folder / MERGED)


def _untie_if_adapted(model: PreTrainedModel) -> None:
    """Give a tied head its own weight if it or the embedding has an adapter, whose merge must change only that one."""
    head = model.get_output_embeddings()
    embedding = model.get_input_embeddings()
    is_adapted = hasattr(head, "base_layer") or hasattr(embedding, "base_layer")
    head = getattr(head, "base_layer", head)
    embedding = getattr(embedding, "base_layer", embedding)
    if not is_adapted or head is None or head.weight is not embedding.weight:
        return
    head.weight = nn.Parameter(head.weight.detach().clone())
    for config in (model.config, model.config.get_text_config(decoder=True)):
        config.tie_word_embeddings = False
