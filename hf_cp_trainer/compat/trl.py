"""TRL's private names. TRL is never imported here: a job that has not imported it needs none of this."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from types import ModuleType
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor, nn
from transformers import Trainer

from hf_cp_trainer.compat.python import patched

# TRL's autograd functions that apply a head to `[tokens, hidden]`, and the positions of their per-token arguments.
_HEAD_FUNCTIONS = {
    ("trl.trainer.utils", "_ChunkedLogProbFunction"): (0, 3, 9, 10),
    ("trl.kernels.chunked_divergence", "ChunkedDivergenceFunction"): (0, 3),
}


def tokenwise_functions() -> dict[type, Sequence[int]]:
    """Map each of TRL's head functions that has been imported to the positions of its per-token arguments."""
    return {
        getattr(sys.modules[module], name): positions
        for (module, name), positions in _HEAD_FUNCTIONS.items()
        if module in sys.modules
    }


def logit_kernels_disabled_for(tensor_class: type) -> AbstractContextManager:
    """Return a context in which `selective_log_softmax` and the like use plain PyTorch for tensors of this class."""
    utils = sys.modules.get("trl.trainer.utils")
    if utils is None:
        return nullcontext()
    stock_supports_kernel = utils._supports_trl_loss_kernel

    def supports_kernel(logits: Tensor, *args: Any, **kwargs: Any) -> bool:
        return not isinstance(logits, tensor_class) and stock_supports_kernel(logits, *args, **kwargs)

    return patched(utils, "_supports_trl_loss_kernel", supports_kernel)


@contextmanager
def models_loaded_on_host(trainer_class: type) -> Iterator[None]:
    """Make a TRL trainer load its reference model or teacher on the host.

    Under FSDP it would use `device_map="auto"`, which spreads the model over all ranks' GPUs.
    """
    with ExitStack() as stack:
        for module in _trl_modules(trainer_class):
            if load := vars(module).get("create_model_from_path"):
                stack.enter_context(patched(module, "create_model_from_path", partial(load, device_map=None)))
        yield


@contextmanager
def references_made_by(
    trainer_class: type, load: Callable[[], nn.Module], shard: Callable[[nn.Module], object]
) -> Iterator[None]:
    """Make a TRL trainer get its reference model from `load`, and shard it in place with `shard`.

    It would read the policy's checkpoint as published on every rank, and make all of it one FSDP2 unit.
    """

    def prepare_fsdp(model: nn.Module, accelerator: object) -> nn.Module:
        with patched(accelerator, "_models", []):  # `Trainer` would take an entry there for its own prepared model
            shard(model)
        return model.eval()

    replacements = {
        "create_model_from_path": lambda *_, **__: load(),
        "prepare_fsdp": prepare_fsdp,
        "hash_module": lambda _: uuid4().hex,  # the key of a cache. Only the first rank may have weights to hash.
    }
    with ExitStack() as stack:
        for module in _trl_modules(trainer_class):
            for name in replacements.keys() & vars(module):
                stack.enter_context(patched(module, name, replacements[name]))
        yield


def completions_sent_by(broadcast: Callable[[list], list]) -> AbstractContextManager:
    """Return a context in which the vLLM server's answer is sent to the other ranks by `broadcast`."""

    def broadcast_object_list(objects: list, from_process: int = 0) -> None:
        objects[:] = broadcast(objects)

    return patched(sys.modules["trl.generation.vllm_generation"], "broadcast_object_list", broadcast_object_list)


def has_loss_by_micro_batch(trainer: Trainer) -> bool:
    """Whether GRPO's or RLOO's loss has a term that is no sum over completions, such as a mean or a quantile."""
    return (
        getattr(trainer, "loss_type", None) == "bnpo"
        or getattr(trainer, "top_entropy_quantile", 1) < 1
        or getattr(trainer, "_entropy_bonus_enabled", False)
        or trainer.aux_loss_enabled
    )


def optimizer_steps_of(trainer: Trainer, num_completions: int) -> Tensor:
    """Return for each place in the next generation batch a number that is equal for places that train together.

    With `num_iterations`, a place trains several times. Two places must then be in the same optimizer step each time.
    """
    args = trainer.args
    micro_batches = torch.arange(num_completions) // args.per_device_train_batch_size
    first_micro_step = trainer._step - trainer._step % (args.steps_per_generation * trainer.num_iterations)
    starts = first_micro_step + args.steps_per_generation * torch.arange(trainer.num_iterations)
    return ((starts[:, None] + micro_batches) // args.gradient_accumulation_steps).sum(0)


@contextmanager
def completions_reordered(trainer: Trainer, reorder: Callable[[Mapping[str, Any]], Tensor]) -> Iterator[None]:
    """Make GRPO or RLOO permute a generation batch by `reorder(batch)`, just before it cuts that into micro-batches."""

    def split_after_reordering(module: ModuleType, split: Callable[..., list], batch: dict, count: int) -> list:
        return split(module.permute_sequence_dict(batch, reorder(batch)), count)

    with ExitStack() as stack:
        for module in _trl_modules(type(trainer)):
            if "permute_sequence_dict" in vars(module):
                split = partial(split_after_reordering, module, module.split_tensor_dict)
                stack.enter_context(patched(module, "split_tensor_dict", split))
        yield


def _trl_modules(trainer_class: type) -> set[ModuleType]:
    """Return the modules of TRL that define a trainer's bases."""
    return {sys.modules[base.__module__] for base in trainer_class.__mro__ if base.__module__.startswith("trl.")}
