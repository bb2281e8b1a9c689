"""Loading the model of a run, and saving it with its adapters merged."""

import hashlib
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import parse_flag_from_env
from torch import nn
from transformers import PreTrainedModel
from transformers.trainer_utils import align_special_tokens

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.integrations.accelerate.launch import as_parallelism_config, job_parallelism
from hf_cp_trainer.model.loading import Pretrained, lora_targets
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.tuning.options import RunOptions
from hf_cp_trainer.tuning.output import MERGED

LORA_RANK, LORA_ALPHA = 16, 32
ALL_LINEAR = ["all-linear"]  # PEFT's word
SAMPLED_VALUES = 64


def load_model(source: Pretrained, processor: Any, options: RunOptions, args: transformers.TrainingArguments) -> Any:
    """If FSDP2 will shard the model, only the first rank reads the weights. It sends them as they are sharded."""
    is_sharded = _will_be_sharded(args)
    # Weights that learn need fp32, and FSDP2 makes that copy itself, shard by shard.
    dtype = torch.bfloat16 if args.bf16 and (options.lora or is_sharded) else torch.float32
    is_sent = is_sharded and args.process_index > 0 and not source.stays_quantized()
    transformers.set_seed(args.seed)
    model = source.model(dtype=dtype, device_map="meta" if is_sent else None)
    _align_quietly(model, processor)
    transformers.set_seed(args.seed)  # for the adapters
    return model


def model_settings(model: PreTrainedModel | None, options: RunOptions) -> dict[str, Any]:
    """Return what a resumed run must share of its model. Only the first rank's are compared."""
    settings: dict[str, Any] = {"lora": bool(options.lora)}
    if options.lora:
        settings |= {"lora_dropout": options.lora_dropout or 0.0}
        settings |= {"lora_target_modules": options.lora_target_modules and sorted(options.lora_target_modules)}
    if model is not None:
        settings["MODEL's fingerprint"] = _fingerprint(model)
    return settings


def _fingerprint(model: PreTrainedModel) -> str:
    """A hash of each weight's first values in bf16, so that it is the same in any folder and at any precision."""
    weights = [x.detach().reshape(-1)[:SAMPLED_VALUES] for x in model.parameters() if not x.is_meta]
    samples = sorted(x.to("cpu", torch.bfloat16).float().numpy().tobytes() for x in weights)
    return hashlib.blake2b(b"".join(samples), digest_size=8).hexdigest()


def _will_be_sharded(args: transformers.TrainingArguments) -> bool:
    if args.world_size == 1:
        return False
    parallelism = job_parallelism(as_parallelism_config(args.parallelism_config), args.world_size, loaded=None)
    has_fsdp_axes = parallelism is not None and bool(parallelism.dp_shard_cp_dim_names)
    return has_fsdp_axes or parse_flag_from_env("ACCELERATE_USE_FSDP")


def _align_quietly(model: Any, processor: Any) -> None:
    """`Trainer` would copy the tokenizer's special tokens into the configs too, but with a warning."""
    with patched(transformers.logging.get_logger(align_special_tokens.__module__), "disabled", True):
        align_special_tokens(model, processor)


def check_lora_targets(model: nn.Module, options: RunOptions) -> None:
    """PEFT is content if one of the targets matches."""
    if not options.lora or options.lora_target_modules in (None, ALL_LINEAR):
        return
    names = [name for name, _ in model.named_modules()]
    for target in options.lora_target_modules or ():
        if not any(name == target or name.endswith(f".{target}") for name in names):
            known = sorted({name.rpartition(".")[2] for name in lora_targets(model, model)})
            raise ValueError(f"`--lora_target_modules {target}` names no layer. The model has {', '.join(known)}.")


def with_lora(model: PreTrainedModel, options: RunOptions) -> nn.Module:
    import peft

    targets = options.lora_target_modules or lora_targets(model, ModelParts.of(model).decoder)
    config = peft.LoraConfig(
        r=options.lora_r or LORA_RANK,
        lora_alpha=options.lora_alpha or LORA_ALPHA,
        lora_dropout=options.lora_dropout or 0.0,
        target_modules=targets[0] if targets == ALL_LINEAR else targets,
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
    )
    adapted: Any = peft.get_peft_model(model, config)
    # PEFT would save a copy of an adapted embedding or head, in case it was resized. Here it never is.
    adapted.save_pretrained = partial(adapted.save_pretrained, save_embedding_layers=False)
    return adapted


def save_merged(source: Pretrained, processor: Any, args: transformers.TrainingArguments) -> None:
    """Merge the saved adapter into the base model, on one process's CPU."""
    import peft

    folder = Path(args.output_dir)
    base = source.model(dtype=torch.bfloat16 if args.bf16 else torch.float32)
    _align_quietly(base, processor)
    if (folder / "generation_config.json").exists():
        base.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    adapted = peft.PeftModel.from_pretrained(base, folder, torch_device="cpu")
    _untie_adapted(base)
    adapted.merge_and_unload().save_pretrained(folder / MERGED)
    processor.save_pretrained(folder / MERGED)


def _untie_adapted(model: Any) -> None:
    """An adapter on the head or on the embedding changes only that one, so they can no longer share a weight."""
    layers = [model.get_output_embeddings(), model.get_input_embeddings()]
    head, embedding = (getattr(layer, "base_layer", layer) for layer in layers)
    if head is None or head.weight is not embedding.weight or layers == [head, embedding]:
        return
    head.weight = nn.Parameter(head.weight.detach().clone())
    for config in (model.config, model.config.get_text_config(decoder=True)):
        config.tie_word_embeddings = False
