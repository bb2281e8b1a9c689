"""`ContextParallelAccelerator`, for people who write their own training loop."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator, PartialState
from accelerate.data_loader import DataLoaderShard
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import InitProcessGroupKwargs, parse_flag_from_env
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from transformers import PreTrainedModel

from hf_cp_trainer.compat.accelerate import ReplicaScheduler, optimizers_loaded_by, set_loader_class
from hf_cp_trainer.compat.fsdp import discard_unreduced_gradients
from hf_cp_trainer.config import ContextParallelConfig, config_or_default
from hf_cp_trainer.distributed.randomness import digest, share_random_state
from hf_cp_trainer.engine.sharded_model import ShardedModel
from hf_cp_trainer.errors import UnsupportedError, warn_once
from hf_cp_trainer.integrations.accelerate.fillers import FillerTracker
from hf_cp_trainer.integrations.accelerate.launch import (
    as_parallelism_config,
    check_backend,
    job_sizes,
    sharding_at_load,
)
from hf_cp_trainer.integrations.accelerate.loaders import Dispatcher, GroupLoader, Loader, deal_batches_unchanged
from hf_cp_trainer.integrations.accelerate.replicas import ReplicaAccelerator, without_compilation
from hf_cp_trainer.layers.parallel.sizes import check_splits
from hf_cp_trainer.model.introspection import trainable
from hf_cp_trainer.weights.checkpoint_files import load_optimizer
from hf_cp_trainer.weights.optimizers import optimizers_updated


class ContextParallelAccelerator(ReplicaAccelerator):
    """An `Accelerator` that splits each sequence over the `cp_size` ranks of its `ParallelismConfig`.

    A CP group acts as one process would. Its ranks get the same batch, and count once in `gather`,
    `gather_for_metrics`, `reduce` and the pace of a learning-rate schedule. FSDP2 is turned on if the job needs it.

    ```python
    accelerator = ContextParallelAccelerator(parallelism_config=ParallelismConfig(cp_size=2))
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        with accelerator.accumulate(model):
            with accelerator.context_parallel():
                accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
    ```

    Args:
        *args: The positional arguments of `Accelerator`.
        cp_config: How the sequences are split. The defaults are the fast path.
        **kwargs: The keyword arguments of `Accelerator`. Without `parallelism_config`, the launch config's is used.

    Raises:
        ValueError: If the job cannot be exact, as with DeepSpeed, FSDP1, or a `cp_size` that does not divide the ranks.
    """

    def __init__(self, *args: Any, cp_config: ContextParallelConfig | None = None, **kwargs: Any) -> None:
        cp_config = config_or_default(cp_config)
        arguments = inspect.signature(Accelerator).bind(*args, **kwargs).arguments
        deepspeed = arguments.get("deepspeed_plugin") or arguments.get("deepspeed_plugins")
        check_backend(bool(deepspeed), getattr(arguments.get("fsdp_plugin"), "fsdp_version", None))

        # The mesh's sizes depend on the number of ranks, so the process group starts first.
        needs_cpu = parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available()
        arguments["cpu"] = arguments.get("cpu", False) or needs_cpu
        group_options = _process_group_options(arguments)
        world_size = PartialState(arguments["cpu"], **group_options).num_processes
        requested = as_parallelism_config(arguments.pop("parallelism_config", None))
        sizes = job_sizes(requested, cp_config, int(world_size), None)
        super().__init__(sizes, cp_config, timeout=group_options.get("timeout"), **arguments)

        self._language_models: list[nn.Module] = []
        self._last_forward_was_split = False
        self._hooks = ExitStack()
        self._fillers = FillerTracker(self.mesh.replicas, self.loss_watch)

    @property
    def sharded_model(self) -> ShardedModel:
        """The first prepared model, with its parts and the patches that it gets. `print()` shows them."""
        if not self._language_models:
            raise UnsupportedError(
                "This accelerator has no Hugging Face decoder whose sequences it could split. Give the model to "
                "`prepare` first."
            )
        return self.sharded(self._language_models[0])

    # Preparing

    def prepare(self, *objects: Any, **kwargs: Any) -> Any:
        """Prepare models, optimizers, loaders and schedules, and return them in the same order.

        Every Hugging Face model among them has its sequences split inside `context_parallel()`. Unlike `Accelerator`
        under FSDP2, it takes several models at once.

        Args:
            *objects: As for `Accelerator.prepare`.
            **kwargs: As for `Accelerator.prepare`.
        """
        objects = tuple(self._register(x) if isinstance(x, nn.Module) else x for x in objects)
        models = [x for x in objects if isinstance(x, nn.Module)]
        if not self.is_fsdp2 or len(models) < 2:
            return super().prepare(*objects, **kwargs)
        optimizers = [x for x in objects if isinstance(x, Optimizer)]
        prepared = {}
        for model in models:
            with optimizers_updated(optimizers, model):
                prepared[id(model)] = super().prepare(model)
        for optimizer in optimizers:
            prepared[id(optimizer)] = self.prepare_optimizer(optimizer)
        return tuple(prepared[id(x)] if id(x) in prepared else self.prepare(x) for x in objects)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """Prepare one model, as `prepare` does.

        Args:
            model: A Hugging Face model, or any other module.
            device_placement: Whether to move it to this rank's device.
            evaluation_mode: Do not shard its weights, as for a teacher.
        """
        if self.is_fsdp2 and not evaluation_mode:
            return self.prepare(model)
        return super().prepare_model(self._register(model), device_placement, evaluation_mode)

    def _register(self, model: nn.Module) -> nn.Module:
        """Hand a model to the engine. A module with no Hugging Face model in it runs unsplit on every rank."""
        if not any(isinstance(module, PreTrainedModel) for module in model.modules()):
            return model
        if sharding_at_load(model):
            raise UnsupportedError(
                "The model was sharded as it loaded, which only `ContextParallelTrainer` supports. Load it without "
                "`distributed_config`, and give `tp_size` and `ep_size` to the accelerator."
            )
        model = without_compilation(model)
        unwrapped = self.sharded(model).parts.model
        if not self._language_models:
            check_splits(self.sharded(model).parts, self.mesh.splits, self.mesh.world.size)
        if unwrapped not in self._language_models:
            self._language_models.append(unwrapped)
            self.compile_layers(unwrapped)
            self._hooks.enter_context(unwrapped.register_forward_pre_hook(self._before_forward))
        return model

    def prepare_data_loader(self, data_loader: DataLoader, *args: Any, **kwargs: Any) -> Loader:
        """Make a loader deal its batches out to the replicas. The ranks of a CP group all get the same ones.

        No batch is filled up with other examples. A replica that has no batch left at the end of an epoch gets a copy
        of another's, which `backward` and `gather_for_metrics` leave out.

        Args:
            data_loader: A loader as one process would use it. Its batch size is that of one replica.
            *args: As for `Accelerator.prepare_data_loader`.
            **kwargs: As for `Accelerator.prepare_data_loader`.
        """
        return self._for_replica(super().prepare_data_loader(data_loader, *args, **kwargs))

    def skip_first_batches(self, dataloader: Loader, num_batches: int = 0) -> Loader:
        """Return a loader that starts later in the epoch, to resume a run.

        Args:
            dataloader: A prepared loader.
            num_batches: How many of each replica's batches to leave out.
        """
        if isinstance(dataloader, Dispatcher):
            return dataloader.skip_first_batches(num_batches)
        return self._for_replica(super().skip_first_batches(dataloader, num_batches))

    def _for_replica(self, loader: Loader) -> Loader:
        """Make a loader that Accelerate has built serve this rank's replica."""
        if type(loader) is DataLoaderShard:
            set_loader_class(loader, GroupLoader)
            loader.peers = self.mesh.peers
        loader = deal_batches_unchanged(loader, self.mesh, repeats=True)
        loader.observe = self._fillers.observe
        return loader

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> AcceleratedOptimizer:
        """Prepare an optimizer. Its `step` then raises a `ValueError` if a gradient is NaN or infinite.

        Args:
            optimizer: Any optimizer but bitsandbytes', which cannot update sharded weights.
            device_placement: Whether to move its state to this rank's device.
        """
        prepared = super().prepare_optimizer(optimizer, device_placement)
        if prepared is optimizer:
            return prepared
        self._hooks.enter_context(optimizer.register_step_post_hook(lambda *_: self._fillers.record_optimizer_step()))
        if self.is_fsdp2:
            prepared.zero_grad = partial(self._zero_grad, prepared)
        return prepared

    def _zero_grad(self, optimizer: AcceleratedOptimizer, *args: Any, **kwargs: Any) -> None:
        """Clear the gradients, including those of an abandoned accumulation, which FSDP2 has not yet reduced."""
        if self.sync_gradients:
            parameters = {parameter for group in optimizer.param_groups for parameter in group["params"]}
            for model in self._language_models:
                discard_unreduced_gradients(model, only=parameters)
        type(optimizer).zero_grad(optimizer, *args, **kwargs)

    def prepare_scheduler(self, scheduler: LRScheduler) -> AcceleratedScheduler:
        """Make a schedule advance once for each replica in an optimizer step.

        Args:
            scheduler: A schedule whose length was counted on the loader before `prepare`.
        """
        prepared = super().prepare_scheduler(scheduler)
        if type(prepared) is AcceleratedScheduler and not prepared.split_batches and self.mesh.peers.size > 1:
            prepared.__class__ = ReplicaScheduler
            prepared.replicas = self.mesh.replicas.size
        return prepared

    # A step

    @contextmanager
    def context_parallel(self, *others: nn.Module) -> Iterator[None]:
        """Split the sequences in every call of the prepared models. Every rank must enter the block.

        Use it around each micro-batch's forward and backward pass, and under `torch.no_grad()` for evaluation.
        Inside it, `num_processes` and `process_index` count a CP group as one process.

        Args:
            *others: Models that were not prepared, and whose sequences are split too, such as a teacher.
        """
        models = [self.sharded_model.parts.model, *self._language_models, *others]
        if self.engine.open_step is None:
            share_random_state(self.mesh.peers)
        name = (digest(torch.get_rng_state().numpy().tobytes()), self.step)  # `load_state` restores both
        with self.engine_step(models, torch.is_grad_enabled(), name, loss_owners=()):
            yield

    def _before_forward(self, model: nn.Module, args: tuple) -> None:
        """Record whether a training forward pass is split, and warn if it is not."""
        self._fillers.record_forward()
        if not (torch.is_grad_enabled() and trainable(model)):
            return
        self._last_forward_was_split = self.engine.open_step is not None
        if model.training and not self._last_forward_was_split and self.mesh.cp.size > 1:
            warn_once(
                "A training forward ran outside `accelerator.context_parallel()`, so the sequence was not split. The "
                "update is right, but every rank does all the work and needs all the memory."
            )

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Run the backward pass, inside `context_parallel()` or after it.

        At the end of an epoch, it weights each replica's loss by its number of real examples.

        Args:
            loss: The loss of this replica's batch, which is the same on all ranks of a CP group.
            **kwargs: As for `Accelerator.backward`.
        """
        with ExitStack() as stack:
            if self.engine.open_step is None and self._last_forward_was_split:
                stack.enter_context(self.context_parallel())
                for model in self._language_models:  # the block's end resharded weights that the loss may have read
                    if isinstance(model, FSDPModule):
                        model.unshard()
            super().backward(loss, **kwargs)
        self._fillers.record_backward()

    def _loss_weight(self) -> float:
        return self._fillers.loss_weight()

    def _runs_filler(self) -> bool:
        return self._fillers.runs_filler

    # State

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        """Load what `save_state` wrote, even if some parameters have no optimizer state. Every rank must call it.

        Args:
            *args: As for `Accelerator.load_state`.
            **kwargs: As for `Accelerator.load_state`.
        """
        with optimizers_loaded_by(load_optimizer):
            super().load_state(*args, **kwargs)

    def free_memory(self, *objects: object) -> list[None]:
        """Drop all references to the prepared objects, and empty the device's cache.

        Args:
            *objects: As for `Accelerator.free_memory`, which returns a `None` for each.
        """
        self._language_models.clear()
        self._hooks.close()
        self.engine.forget()
        return super().free_memory(*objects)


def _process_group_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of the `InitProcessGroupKwargs` among `Accelerator`'s arguments."""
    for handler in arguments.get("kwargs_handlers") or ():
        if isinstance(handler, InitProcessGroupKwargs):
            return handler.to_kwargs()
    return {}
