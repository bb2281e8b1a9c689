"""Loading the model of a run, and saving it with its adapters merged."""

from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import parse_flag_from_env
from transformers.trainer_utils import align_special_tokens

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.integrations.launch import as_parallelism_config, job_parallelism
from hf_cp_trainer.model.loading import Pretrained, lora_targets
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.tuning.options import RunOptions


def load_model(source: Pretrained, processor: Any, options: RunOptions, args: transformers.TrainingArguments) -> Any:
    """If FSDP2 will shard the model, only the first rank reads the weights. It sends them as they are sharded."""
    is_sharded = _will_be_sharded(args)
    # Weights that learn need fp32, and FSDP2 makes that copy itself, shard by shard.
    dtype = torch.bfloat16 if args.bf16 and (options.lora or is_sharded) else torch.float32
    is_sent = is_sharded and args.process_index > 0 and not source.stays_quantized()
    transformers.set_seed(args.seed)
    model = source.model(dtype=dtype, device_map="meta" if is_sent else None)
    _align_quietly(model, processor)
    transformers.set_seed(args.seed)
    return with_lora(model, options) if options.lora else model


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


def with_lora(model: Any, options: RunOptions) -> Any:
    import peft

    targets: Any = options.lora_target_modules or lora_targets(model, ModelParts.of(model).decoder)
    config = peft.LoraConfig(
        r=options.lora_r,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        target_modules="all-linear" if targets == ["all-linear"] else targets,
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
    )
    return peft.get_peft_model(model, config)


def save_merged(source: Pretrained, processor: Any, args: transformers.TrainingArguments) -> Path:
    """From the saved adapter, on one process's CPU."""
    import peft

    base = source.model(dtype=torch.bfloat16 if args.bf16 else torch.float32)
    _align_quietly(base, processor)
    merged = peft.PeftModel.from_pretrained(base, args.output_dir, torch_device="cpu").merge_and_unload()
    merged.save_pretrained(folder := Path(args.output_dir, "merged"))
    processor.save_pretrained(folder)
    return folder
