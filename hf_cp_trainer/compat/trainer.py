"""transformers' `Trainer` and its arguments."""

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import transformers.trainer
from accelerate import Accelerator
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader
from transformers import TrainerCallback
from transformers.integrations.integration_utils import TensorBoardCallback, default_logdir
from transformers.optimization import GreedyLR

from hf_cp_trainer.compat.python import patched

METRIC_SCHEDULES = (ReduceLROnPlateau, GreedyLR)  # `Trainer` steps them after an evaluation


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


def log_to_output_dir(callbacks: list[TrainerCallback], output_dir: str) -> None:
    """TensorBoard's callback chooses its folder as training begins. An evaluation before that would choose `./runs`."""
    for callback in callbacks:
        if isinstance(callback, TensorBoardCallback) and callback.logging_dir is None:
            callback.logging_dir = os.path.join(output_dir, default_logdir())


def intervals_not_compared() -> AbstractContextManager:
    """A context in which `Trainer` does not warn that a checkpoint's logging and saving intervals overrule its own."""
    return patched(transformers.trainer, "compare_trainer_and_checkpoint_args", lambda *_: None)


def last_checkpoint_kept() -> AbstractContextManager:
    """A context in which the end of training deletes no checkpoint.

    With `save_total_limit=1`, `Trainer` would keep only the best one. The run could then not be resumed from its last
    step, even if that was saved on SIGTERM.
    """
    return patched(transformers.trainer, "sort_checkpoints", lambda **_: [])


def ignored_flags_allowed(config: transformers.GenerationConfig) -> AbstractContextManager:
    """A context in which a generation config is saved even with flags that have no effect, such as a greedy `top_p`.

    transformers allows that only for a config that is unchanged since it was loaded, and training changes its tokens.
    """
    return patched(config, "_original_object_hash", hash(config))


def param_groups_across_meshes() -> AbstractContextManager:
    """A context in which `Trainer` makes the same parameter groups, however the weights are sharded.

    It would make a group for each mesh, so that the optimizer's state would fit no job with other meshes. torch's
    optimizers can span meshes, but not sharded and plain tensors.
    """

    def some_are_plain(tensors: Iterable[Tensor]) -> bool:
        return len({isinstance(x, DTensor) for x in tensors}) > 1

    return patched(transformers.trainer, "has_mixed_dtensor", some_are_plain)


def accelerator_built_by(build: Callable[..., Accelerator]) -> AbstractContextManager:
    """A context in which `Trainer` calls `build` with the arguments that it has for its accelerator."""
    return patched(transformers.trainer, "Accelerator", build)


def loaders_batched_by(batch_sampler: Any) -> AbstractContextManager:
    """A context in which `Trainer` builds its loaders round this batch sampler, with their other settings."""

    def build(dataset: Any, **settings: Any) -> DataLoader:
        kept = {key: x for key, x in settings.items() if key not in ("batch_size", "sampler", "drop_last")}
        return DataLoader(dataset, batch_sampler=batch_sampler, **kept)

    return patched(transformers.trainer, "DataLoader", build)
