"""Loading the model of a run, and fingerprinting it for the run's record."""

import hashlib
import json
from collections.abc import Mapping

import torch
import transformers
from accelerate.utils import parse_flag_from_env
from transformers import PreTrainedConfig, PreTrainedModel, TrainingArguments
from transformers.trainer_utils import align_special_tokens

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.data.template import Processor
from hf_cp_trainer.integrations.accelerate.launch import as_parallelism_config, job_sizes
from hf_cp_trainer.integrations.trainer.run_record import Settings
from hf_cp_trainer.model.loading import Pretrained

SAMPLED_VALUES = 64  # of each weight, for the fingerprint
# Fields of a config that do not change what training computes. The weights' fingerprint covers their quantization.
_UNRECORDED_FIELDS = (
    "architectures",
    "auto_map",
    "dtype",
    "id2label",
    "label2id",
    "quantization_config",
    "transformers_version",
    "use_cache",
)


def load_model(source: Pretrained, processor: Processor, args: TrainingArguments, is_frozen: bool) -> PreTrainedModel:
    """Load the weights. If FSDP2 will shard them, only the first rank reads them, and sends them as they are sharded.

    Args:
        source: The model.
        processor: Its special tokens are copied into the model's configs.
        args: They give the precision, the seed and the ranks.
        is_frozen: Only adapters will be trained.
    """
    is_sharded = _will_be_sharded(args)
    # Trainable weights need fp32, and FSDP2 makes that copy itself, shard by shard.
    dtype = torch.bfloat16 if args.bf16 and (is_frozen or is_sharded) else torch.float32
    if source.stays_quantized():
        device_map = "cpu" if args.use_cpu else None  # without one, the quantizer takes any GPU that it sees
    else:
        device_map = "meta" if is_sharded and args.process_index > 0 else None
    transformers.set_seed(args.seed)
    model = source.model(dtype=dtype, device_map=device_map)
    align_special_tokens_quietly(model, processor)
    transformers.set_seed(args.seed)  # for the adapters
    return model


def align_special_tokens_quietly(model: PreTrainedModel, processor: Processor) -> None:
    """Copy the tokenizer's special tokens into the model's configs. `Trainer` would do that too, but with a warning."""
    logger = transformers.logging.get_logger(align_special_tokens.__module__)
    with patched(logger, "disabled", True):
        align_special_tokens(model, processor)


def model_settings(model: PreTrainedModel, config: PreTrainedConfig) -> Settings:
    """Return what a resumed run must share of its model: the weights' fingerprint, and the config as it was published.

    Only the first rank's are compared, since the others may have no weights yet.
    """
    config_fields = _flatten_config(json.loads(config.to_json_string(use_diff=False)))
    settings = {f"MODEL's {name}": value for name, value in config_fields.items()}
    return {"MODEL's fingerprint": _fingerprint_weights(model), **settings}


def _flatten_config(fields: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """Return a config's fields with those of its sub-configs, under names such as `text_config.sliding_window`."""
    flat = {}
    for name, value in fields.items():
        if name.startswith("_") or name in _UNRECORDED_FIELDS:
            continue
        if name.endswith("_config") and isinstance(value, Mapping):
            flat.update(_flatten_config(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = value
    return flat


def _fingerprint_weights(model: PreTrainedModel) -> str:
    """Hash each weight's first values in bf16, so that the result is the same in any folder and at any precision."""
    samples = [weight.detach().reshape(-1)[:SAMPLED_VALUES] for weight in model.parameters() if not weight.is_meta]
    as_bytes = sorted(sample.to("cpu", torch.bfloat16).float().numpy().tobytes() for sample in samples)
    return hashlib.blake2b(b"".join(as_bytes), digest_size=8).hexdigest()


def _will_be_sharded(args: TrainingArguments) -> bool:
    """Whether the trainer will shard the weights with FSDP2."""
    if args.world_size == 1:
        return False
    parallelism = job_sizes(
        as_parallelism_config(args.parallelism_config), ContextParallelConfig(), args.world_size, loaded=None
    ).parallelism
    has_fsdp_axes = parallelism is not None and bool(parallelism.dp_shard_cp_dim_names)
    return has_fsdp_axes or parse_flag_from_env("ACCELERATE_USE_FSDP")
