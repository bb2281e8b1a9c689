"""The engine for people who write their own training loop."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator, PartialState
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import InitProcessGroupKwargs, parse_flag_from_env
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from hf_cp_trainer.compat.accelerate import (
    loaders_built_as,
    optimizers_loaded_by,
    processes_counted_as,
)
from hf_cp_trainer.compat.fsdp import discard_unreduced_gradients
from hf_cp_trainer.config import ContextParallelConfig, config_or_default
from hf_cp_trainer.distributed.randomness import digest, share_random_state
from hf_cp_trainer.engine.sharded_model import ShardedModel
from hf_cp_trainer.errors import UnsupportedError, warn_once
from hf_cp_trainer.integrations.accelerate.launch import (
    as_parallelism_config,
    check_backend,
    job_parallelism,
    sharded_at_load,
)
from hf_cp_trainer.integrations.accelerate.loaders import Dispatcher, GroupLoader, dispatching_by_replica
from hf_cp_trainer.integrations.accelerate.replicas import ReplicaAccelerator, without_compilation
from hf_cp_trainer.model.introspection import trainable
from hf_cp_trainer.weights.checkpoint_files import load_optimizer
from hf_cp_trainer.weights.optimizers import optimizers_following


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
        sizes = as_parallelism_config(arguments.pop("parallelism_config", None))
        parallelism = job_parallelism(sizes, ranks.num_processes, None)
        super().__init__(parallelism, cp_config, timeout=_group_options(arguments).get("timeout"), **arguments)
        self._language_models: list[nn.Module] = []
        self._last_forward_was_split = False
        self._hooks = ExitStack()

    @property
    def sharded_model(self) -> ShardedModel:
        """The first prepared model, with its parts and adapters. `print()` shows them."""
        if not self._language_models:
            raise UnsupportedError(
                "This accelerator has no Hugging Face decoder to split the rows of. Give the model to `prepare` first."
            )
        return self.sharded(self._language_models[0])

    @contextmanager
    def context_parallel(self, *others: nn.Module) -> Iterator[None]:
        """Split the rows in every call of the prepared models, and of `others`, such as a teacher."""
        models = [self.sharded_model.parts.model, *self._language_models, *others]
        if self.engine.open_step is None:
            share_random_state(self.mesh.peers)
        name = digest(torch.get_rng_state().numpy().tobytes()), self.step  # `load_state` restores both
        with self.step_of_engine(models, torch.is_grad_enabled(), name):
            yield

    def prepare(self, *objects: Any, **kwargs: Any) -> Any:
        objects = tuple(self._adopt(x) if isinstance(x, nn.Module) else x for x in objects)
        models = [x for x in objects if isinstance(x, nn.Module)]
        if not self.is_fsdp2 or len(models) < 2:
            return super().prepare(*objects, **kwargs)
        optimizers = [x for x in objects if isinstance(x, torch.optim.Optimizer)]
        prepared = {}
        for model in models:  # under FSDP2, Accelerate takes one at a time
            with optimizers_following(optimizers, model):
                prepared[id(model)] = super().prepare(model)
        prepared |= {id(optimizer): self.prepare_optimizer(optimizer) for optimizer in optimizers}
        return tuple(prepared[id(x)] if id(x) in prepared else self.prepare(x) for x in objects)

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

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        prepared = super().prepare_optimizer(optimizer, device_placement)
        if self.is_fsdp2 and prepared is not optimizer:
            prepared.zero_grad = partial(self._zero_grad, prepared)
        return prepared

    def _zero_grad(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """Also clear an accumulation that was given up, whose gradients FSDP2 has not handed to the optimizer."""
        if self.sync_gradients:
            own = {parameter for group in optimizer.param_groups for parameter in group["params"]}
            for model in self._language_models:
                discard_unreduced_gradients(model, only=own)
        type(optimizer).zero_grad(optimizer, *args, **kwargs)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        if type(prepared) is AcceleratedScheduler and not prepared.split_batches and self.mesh.peers.size > 1:
            prepared.__class__, prepared.replicas = _ReplicaScheduler, self.mesh.replicas.size
        return prepared

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        if self.engine.open_step is not None or not self._last_forward_was_split:
            super().backward(loss, **kwargs)
            return
        with self.context_parallel():  # the block has ended, and resharded weights that the loss may have read
            for model in self._language_models:
                if isinstance(model, FSDPModule):
                    model.unshard()
            super().backward(loss, **kwargs)

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        with optimizers_loaded_by(load_optimizer):
            super().load_state(*args, **kwargs)

    def free_memory(self, *objects: Any) -> Any:
        self._language_models.clear()
        self._hooks.close()
        self.engine.forget()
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
            self._hooks.enter_context(plain.register_forward_pre_hook(self._note_forward))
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
    on_cpu = parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available()
    arguments["cpu"] = arguments.get("cpu", False) or on_cpu
    return PartialState(arguments["cpu"], **_group_options(arguments))


def _group_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    handlers = arguments.get("kwargs_handlers") or ()
    return next((x.to_kwargs() for x in handlers if isinstance(x, InitProcessGroupKwargs)), {})
