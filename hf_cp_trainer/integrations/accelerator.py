"""The engine for people who write their own training loop."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator, PartialState
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import InitProcessGroupKwargs, parse_flag_from_env
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_cp_trainer.compat.accelerate import (
    loaders_built_as,
    optimizers_loaded_by,
    prepared_optimizers,
    processes_counted_as,
)
from hf_cp_trainer.config import ContextParallelConfig, config_or_default
from hf_cp_trainer.distributed.randomness import digest, share_random_state
from hf_cp_trainer.engine.sharded_model import ShardedModel
from hf_cp_trainer.errors import UnsupportedError, warn_once
from hf_cp_trainer.integrations.checkpoints import load_optimizer
from hf_cp_trainer.integrations.launch import check_backend, job_parallelism, sharded_at_load
from hf_cp_trainer.integrations.loaders import Dispatcher, GroupLoader, dispatching_by_replica
from hf_cp_trainer.integrations.replicas import ReplicaAccelerator, without_compilation
from hf_cp_trainer.model.introspection import trainable


class ContextParallelAccelerator(ReplicaAccelerator):
    """An `Accelerator` that splits each row over the `cp_size` ranks of its `ParallelismConfig`.

    It takes the arguments of `Accelerator`, and `cp_config`. A CP group acts as one process would: its ranks get the
    same batch, and count once in `gather`, `gather_for_metrics`, `reduce` and the schedule's pace.

    ```python
    with accelerator.accumulate(model):
        with accelerator.context_parallel():
            accelerator.backward(model(**batch).loss)
        optimizer.step()
    ```
    """

    def __init__(self, *args: Any, cp_config: ContextParallelConfig | None = None, **kwargs: Any) -> None:
        cp_config, arguments = (
            config_or_default(cp_config),
            inspect.signature(Accelerator).bind(*args, **kwargs).arguments,
        )
        deepspeed = arguments.get("deepspeed_plugin") or arguments.get("deepspeed_plugins")
        check_backend(bool(deepspeed), getattr(arguments.get("fsdp_plugin"), "fsdp_version", None))
        ranks = _join_ranks(arguments)
        parallelism = job_parallelism(arguments.pop("parallelism_config", None), ranks.num_processes, None)
        super().__init__(parallelism, cp_config, **arguments)
        self._language_models: list[nn.Module] = []
        self._last_forward_was_split = False

    @property
    def sharded_model(self) -> ShardedModel:
        """The first prepared model, with its parts and adapters. `print()` shows them."""
        if not self._language_models:
            raise UnsupportedError(
                "This accelerator has no Hugging Face decoder to split the rows of. Give the model to `prepare` first."
            )
        return self.sharded(self._language_models[0])

    @contextmanager
    def context_parallel(self) -> Iterator[None]:
        """Split the rows in every call of the prepared models. Run the forward and the backward inside it."""
        model = self.sharded_model.parts.model
        if self.engine.open_step is not None:
            yield
            return
        training = torch.is_grad_enabled()
        optimizer = next(iter(prepared_optimizers(self)), None)
        share_random_state(self.mesh.peers)
        with self.engine.step(
            *self._language_models,
            training=training,
            name=(digest(torch.get_rng_state().numpy().tobytes()), self.step),  # `load_state` restores both
            reserved_bytes=self.reserved_bytes(model, optimizer) if training else 0,
        ):
            yield

    def prepare(self, *objects: Any, **kwargs: Any) -> Any:
        objects = tuple(self._adopt(x) if isinstance(x, nn.Module) else x for x in objects)
        return super().prepare(*objects, **kwargs)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if self.is_fsdp2 and not evaluation_mode:
            return self.prepare(model)
        return super().prepare_model(self._adopt(model), device_placement, evaluation_mode)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        return self._for_group(partial(super().prepare_data_loader, data_loader, *args, **kwargs))

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        if isinstance(dataloader, Dispatcher):
            return dataloader.skipping(num_batches)
        return self._for_group(partial(super().skip_first_batches, dataloader, num_batches))

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        if type(prepared) is AcceleratedScheduler and not prepared.split_batches and self.mesh.peers.size > 1:
            prepared.__class__, prepared.replicas = _ReplicaScheduler, self.mesh.replicas.size
        return prepared

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        with self.context_parallel() if self._last_forward_was_split else nullcontext():
            super().backward(loss, **kwargs)

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        with optimizers_loaded_by(load_optimizer):
            super().load_state(*args, **kwargs)

    def free_memory(self, *objects: Any) -> Any:
        self._language_models.clear()
        self.engine.forget_models()
        return super().free_memory(*objects)

    def _adopt(self, model: nn.Module) -> nn.Module:
        """Hand a model to the engine. A module with no Hugging Face model in it runs whole on every rank."""
        if not any(isinstance(module, PreTrainedModel) for module in model.modules()):
            return model
        if sharded_at_load(model):
            raise UnsupportedError(
                "The model was sharded as it loaded, which only `ContextParallelTrainer` supports. Load it without "
                "`distributed_config`."
            )
        model = without_compilation(model)
        if (plain := self.sharded(model).parts.model) not in self._language_models:
            self._language_models.append(plain)
            self.compile_layers(plain)
            plain.register_forward_pre_hook(self._note_forward)
        return model

    def _note_forward(self, model: nn.Module, _: Any) -> None:
        if not (torch.is_grad_enabled() and trainable(model)):
            return
        self._last_forward_was_split = self.engine.open_step is not None
        if model.training and not self._last_forward_was_split and self.mesh.cp.size > 1:
            warn_once(
                "A training forward ran outside `accelerator.context_parallel()`, so the row was not split. The "
                "update is right, but every rank does all the work and needs all the memory."
            )

    def _for_group(self, build: Callable[[], Any]) -> Any:
        with loaders_built_as(GroupLoader):
            loader = build()
        loader.peers = self.mesh.peers
        return dispatching_by_replica(loader, self.mesh)


class _ReplicaScheduler(AcceleratedScheduler):
    """Accelerate advances a schedule once for each batch of an optimizer step, and takes each rank for one."""

    replicas: int

    def step(self, *args: Any, **kwargs: Any) -> None:
        with processes_counted_as(self.replicas):
            super().step(*args, **kwargs)


def _join_ranks(arguments: dict[str, Any]) -> PartialState:
    """Start the process group, since the mesh's sizes depend on it. With no GPU in sight, the ranks use the CPU."""
    handlers = [x for x in arguments.get("kwargs_handlers") or () if isinstance(x, InitProcessGroupKwargs)]
    on_cpu = parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available()
    arguments["cpu"] = arguments.get("cpu", False) or on_cpu
    return PartialState(arguments["cpu"], **handlers[0].to_kwargs() if handlers else {})
