"""transformers' `Trainer` and its arguments."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import transformers.trainer
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hf_cp_trainer.compat.python import patched


def use_cpu_ranks(args: Any) -> None:
    """Set up `TrainingArguments` again, as if it had been given `use_cpu=True`."""
    args.use_cpu = True
    vars(args).pop("_setup_devices", None)
    _ = args.device


def steps_counted_over(rows: int) -> Any:
    """A context in which evaluation reports a step for each `rows` rows. It assumes that no two ranks share one."""
    report = transformers.trainer_utils.speed_metrics

    def speed_metrics(*args: Any, num_samples: int, num_steps: int, **kwargs: Any) -> Any:
        return report(*args, num_samples=num_samples, num_steps=-(-num_samples // rows), **kwargs)

    return patched(transformers.trainer, "speed_metrics", speed_metrics)


def named_as_unsharded(model: nn.Module) -> Any:
    """FSDP2 renames the model's class, and label smoothing then takes it for one whose labels need no shift."""
    return patched(model, "_get_name", lambda: type(model).__name__.removeprefix("FSDP"))


def smoothing_shifts_labels(model: Any) -> bool:
    """`Trainer` goes by a list of class names, which lacks subclasses and most models with media."""
    plain = model.get_base_model() if hasattr(model, "get_base_model") else model
    return type(plain).__name__.removeprefix("FSDP") in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()


def accelerator_built_by(build: Callable[..., Accelerator]) -> AbstractContextManager:
    """A context in which `Trainer` calls `build` with the arguments that it has for its accelerator."""
    return patched(transformers.trainer, "Accelerator", build)


def loaders_batched_by(batch_sampler: Any) -> AbstractContextManager:
    """A context in which `Trainer` builds its loaders round this batch sampler, with their other settings."""

    def build(dataset: Any, **settings: Any) -> DataLoader:
        kept = {key: x for key, x in settings.items() if key not in ("batch_size", "sampler", "drop_last")}
        return DataLoader(dataset, batch_sampler=batch_sampler, **kept)

    return patched(transformers.trainer, "DataLoader", build)
