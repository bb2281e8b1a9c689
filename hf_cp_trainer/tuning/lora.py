"""Adding LoRA adapters to the model of a run, and saving the model with them merged in."""

import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedModel, TrainingArguments

from hf_cp_trainer.data.template import Processor
from hf_cp_trainer.integrations.trainer.output_folder import GENERATION_CONFIG, MERGED
from hf_cp_trainer.integrations.trainer.run_record import Settings
from hf_cp_trainer.model.loading import lora_targets
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.options.run import RunOptions
from hf_cp_trainer.tuning.model import align_special_tokens_quietly
from hf_cp_trainer.tuning.source import ModelSource
from hf_cp_trainer.weights.checkpoint_files import load_adapter_weights

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel

DEFAULT_RANK = 16
DEFAULT_ALPHA = 32
ALL_LINEAR = "all-linear"  # PEFT's name for every linear layer but the head


def check_lora_options(model: nn.Module, source: ModelSource, options: RunOptions) -> None:
    """Refuse what needs LoRA without it, flags that an adapter's own config would overrule, and unknown layers."""
    if source.adapter and not options.lora:
        raise ValueError(
            f"{source.adapter} holds an adapter, which `--no_lora` cannot train. Give the model that `--merge` saves."
        )
    if source.options.load_in_4bit and not options.lora:
        raise ValueError("4-bit weights cannot be trained. Add `--lora`, or leave `--load_in_4bit` out.")
    if source.adapter and options.lora_flags:
        raise ValueError(f"The config of the adapter {source.adapter} holds. Leave `--{options.lora_flags[0]}` out.")
    if options.lora:
        _check_names(model, "lora_target_modules", options.lora_target_modules)
        _check_names(model, "lora_modules_to_save", options.lora_modules_to_save)


def _check_names(model: nn.Module, flag: str, given: list[str] | None) -> None:
    """Refuse a name that no module has. PEFT would continue as long as one of the targets matches."""
    if flag == "lora_target_modules" and given == [ALL_LINEAR]:
        return
    modules = dict(model.named_modules())
    for target in given or ():
        if not any(name == target or name.endswith(f".{target}") for name in modules):
            names = lora_targets(model, model)
            if flag == "lora_modules_to_save":
                names = [name for name, module in modules.items() if list(module.parameters(recurse=False))]
            known = sorted({name.rpartition(".")[2] for name in names})
            raise ValueError(f"`--{flag} {target}` names no layer. The model has {', '.join(known)}.")


def with_lora_defaults(options: RunOptions, source: ModelSource) -> RunOptions:
    """Fill in the rank, alpha and dropout of new adapters. A run without them gets none of LoRA's options."""
    if not options.lora:
        unset: dict[str, Any] = dict.fromkeys(options.lora_flags)
        return replace(options, lora=False, **unset)
    if source.adapter:
        return options
    return replace(
        options,
        lora_r=options.lora_r or DEFAULT_RANK,
        lora_alpha=options.lora_alpha or DEFAULT_ALPHA,
        lora_dropout=options.lora_dropout or 0.0,
    )


def lora_settings(options: RunOptions, source: ModelSource) -> Settings:
    """Return the LoRA options that a resumed run must share, besides the rank and alpha that every trainer records."""
    if not options.lora:
        return {"lora": False}
    if source.adapter:  # its own config holds, and no flag can change that
        return {"lora": True}
    return {
        "lora": True,
        "lora_dropout": options.lora_dropout or 0.0,
        "lora_target_modules": sorted(options.lora_target_modules or ()) or None,
        "lora_modules_to_save": sorted(options.lora_modules_to_save or ()) or None,
    }


def add_lora(model: PreTrainedModel, options: RunOptions) -> "PeftModel":
    """Wrap the model in new adapters. `options` are those of `with_lora_defaults`."""
    import peft

    saved = tuple(options.lora_modules_to_save or ())
    names = {module: name for name, module in model.named_modules()}

    def is_saved(name: str) -> bool:
        return any(f".{module}." in f".{name}." for module in saved)

    decoders_layers = [name for name in lora_targets(model, ModelParts.of(model).decoder) if not is_saved(name)]
    targets = options.lora_target_modules or decoders_layers
    tied = (model.get_input_embeddings(), model.get_output_embeddings()) if _has_tied_head(model) else ()
    config = peft.LoraConfig(
        r=options.lora_r,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        target_modules=ALL_LINEAR if targets == [ALL_LINEAR] else targets,
        modules_to_save=list(saved) or None,
        ensure_weight_tying=any(is_saved(names[module]) for module in tied),
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
    )
    return _wrap(model, config)


def add_saved_adapter(model: PreTrainedModel, folder: Path, is_trainable: bool) -> "PeftModel":
    """Wrap the model in the adapter of a folder. Unlike `PeftModel.from_pretrained`, it takes a model on `meta`."""
    import peft

    config = peft.PeftConfig.from_pretrained(str(folder))
    config.inference_mode = not is_trainable
    config.base_model_name_or_path = None  # PEFT fills in this model's name
    adapted = _wrap(model, config)
    with warnings.catch_warnings(action="ignore"):  # that a rank which awaits its weights copies nothing
        load_adapter_weights(folder, adapted)
    return adapted


def _wrap(model: PreTrainedModel, config: "PeftConfig") -> "PeftModel":
    import peft

    adapted = peft.get_peft_model(model, config)
    # PEFT would save a copy of an adapted embedding or head, in case it was resized. Here it never is.
    adapted.save_pretrained = partial(adapted.save_pretrained, save_embedding_layers=False)
    return adapted


def _has_tied_head(model: PreTrainedModel) -> bool:
    head = model.get_output_embeddings()
    return head is not None and head.weight is model.get_input_embeddings().weight


def save_merged(source: ModelSource, processor: Processor, args: TrainingArguments) -> None:
    """Merge the adapter in `output_dir` into the base model, on this process's CPU, and save that to `merged/`."""
    import peft

    folder = Path(args.output_dir)
    unquantized = replace(source, options=replace(source.options, load_in_4bit=False))
    base = unquantized.model(dtype=torch.bfloat16 if args.bf16 else torch.float32)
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
