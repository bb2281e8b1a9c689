"""The `Trainer` overrides. Each calls `super()`, so the class combines with other trainers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher
from accelerate.utils import DynamoBackend, parse_flag_from_env
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.data import IterableDataset
from transformers import Trainer

from . import launch, replicas, sharding, upstream
from .anatomy import parameters
from .attention import transformer_engine
from .batch import IGNORE, OWN_KEYS, Batch, targets_of
from .boundary import Boundary
from .checkpoints import PortableCheckpoints
from .config import ContextParallelConfig
from .errors import UnsupportedError, together
from .memory import optimizer_bytes
from .merge import HOOK
from .mesh import Mesh, logger
from .session import Session
from .upstream import patched


class ContextParallelTrainer(PortableCheckpoints):
    """A `Trainer` that splits each row over the `cp_size` ranks of Accelerate's `ParallelismConfig`.

    It takes the arguments of `Trainer`, or of the trainer that follows it in a class's bases, and `cp_config`.
    """

    def __init__(self, *args: Any, cp_config: ContextParallelConfig | None = None, **kwargs: Any) -> None:
        if not isinstance(cp_config, ContextParallelConfig | None):
            raise TypeError(f"`cp_config` is a {type(cp_config).__name__}. Give a `ContextParallelConfig`.")
        _check_bases(type(self))
        self.cp_config = cp_config or ContextParallelConfig()
        self._cp_boundaries: dict[nn.Module, Boundary] = {}
        self._cp_evaluation: bool | None = None  # in evaluation, whether only the loss is wanted
        self._cp_count: Tensor | None = None  # the optimizer step's labelled tokens, per replica
        self._cp_labels: Tensor | None = None  # those of the batch that `compute_loss` is about to get
        optimizers = kwargs.pop("optimizers", (None, None))  # `Trainer` refuses them under FSDP; FSDP2 can take them
        if any(optimizers) and (kwargs.get("model_init") or kwargs.get("optimizer_cls_and_kwargs")):
            kwargs["optimizers"] = optimizers  # for `Trainer` to name the conflict
        with ExitStack() as self._cp_construction:
            super().__init__(*args, **kwargs)
        if any(optimizers):
            self.optimizer, self.lr_scheduler = optimizers
        self.model: Any
        if self.model is not (plain := _uncompiled(self.model)):
            self.model = self.model_wrapped = self.callback_handler.model = plain
        self._cp_boundary(self.model)

    # Set-up

    def create_accelerator_and_postprocess(self) -> None:
        self._cp_parallelism = launch.check_launch(self.args, self.model)
        shards = bool(self._cp_parallelism or self.args.fsdp) or parse_flag_from_env("ACCELERATE_USE_FSDP")
        with upstream.fsdp_allowed_on_cpu(shards), launch.sharded_only_once(self.model):
            super().create_accelerator_and_postprocess()
        accelerator = self.accelerator
        if accelerator.parallelism_config is None and self._cp_parallelism is not None:
            upstream.add_mesh(accelerator, self._cp_parallelism)
        self._cp = Session(Mesh.of(accelerator), self.cp_config, _wants_liger_loss(self.args))
        if self._cp.mesh.world.size > 1 and "gloo" in torch.distributed.get_backend_config():
            upstream.wait_for_gloo_at_exit()
        if self.cp_config.strategy == "transformer_engine":
            transformer_engine.check_installed(accelerator.device)
        if self.get_tp_size() > 1:  # or FSDP2 would keep gradients where `unsum_replicated_gradients` cannot see them
            accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = True
        if self._cp.mesh.peers.size > 1:
            replicas.gather_by_replica(accelerator, self._cp.mesh.replicas)
        if self.get_cp_size() > 1:
            upstream.disarm_stock_context_parallel(accelerator)
            # TRL has packed its data by now. It would next refuse packing, because stock CP cannot do it.
            for name in {"packing", "eval_packing"} & vars(self.args).keys():
                self._cp_construction.enter_context(patched(self.args, name, False))
        prepare = accelerator.prepare

        def prepare_safely(*objects: Any, **kwargs: Any) -> Any:
            with ExitStack() as stack:
                if any(x is self.model and not isinstance(x, FSDPModule) for x in objects) and accelerator.is_fsdp2:
                    anatomy, world = self._cp_boundary(self.model).anatomy, self._cp.mesh.world
                    if not accelerator.state.fsdp_plugin.cpu_ram_efficient_loading:
                        sharding.start_alike(self.model, world)
                    stock_loss = _definers(type(self), "compute_loss") == [Trainer]
                    stack.enter_context(sharding.safe_units(anatomy, world, head_is_called=stock_loss))
                    if self.optimizer is not None and self.optimizer not in objects:  # evaluation before training
                        stack.enter_context(sharding.optimizer_following(self.optimizer, self.model))
                return prepare(*objects, **kwargs)

        accelerator.prepare = prepare_safely

    def call_model_init(self, trial: Any = None) -> nn.Module:
        return _uncompiled(super().call_model_init(trial))

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        with patched(self.args, "parallelism_config", None):  # `Trainer` would overwrite its sizes
            arguments = super()._build_accelerator_args(**kwargs)
        arguments["parallelism_config"] = None if launch.sharded_at_load(self.model) else self._cp_parallelism
        arguments["fsdp_plugin"] = launch.fsdp_plugin(arguments.get("fsdp_plugin"), self._cp_parallelism, self.model)
        dynamo = arguments["dynamo_plugin"]  # only the parts of the layers are compiled
        self._cp_compile = None if dynamo.backend == DynamoBackend.NO else dynamo.to_kwargs()
        dynamo.backend = DynamoBackend.NO
        return arguments

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        if self._cp_compile is not None:  # inside the checkpoints and FSDP2's hooks, which stay plain Python
            for layer in self._cp_boundary(self.model).anatomy.layers.children():
                for part in layer.children():
                    part.compile(**self._cp_compile)
        return super()._prepare_for_training(*args, **kwargs)

    def _cp_boundary(self, model: nn.Module) -> Boundary:
        if model not in self._cp_boundaries:  # unwrapping walks the whole model
            model = self.accelerator.unwrap_model(model, keep_torch_compile=False)
        if model not in self._cp_boundaries:
            self._cp_boundaries[model] = Boundary(model, self._cp)
        return self._cp_boundaries[model]

    def train(self, *args: Any, **kwargs: Any) -> Any:
        training_step, get_loader = self.training_step, self.get_train_dataloader

        def sharded_step(*args: Any, **kwargs: Any) -> Tensor:  # also for a subclass that replaces the whole method
            if self.get_tp_size() > 1:
                upstream.unsum_replicated_gradients(self.model, self.get_tp_size())
            with self._cp_step():
                return training_step(*args, **kwargs)

        # Liger's fused loss would need the whole row. Ours is chunked too.
        liger = {**(self.args.liger_kernel_config or {}), "fused_linear_cross_entropy": False}
        with patched(self, "training_step", sharded_step), ExitStack() as stack:
            stack.enter_context(patched(self, "get_train_dataloader", lambda: self._cp_by_replica(get_loader())))
            if self.args.use_liger_kernel:
                stack.enter_context(patched(self.args, "liger_kernel_config", liger))
            if self.model_init is not None:
                self._cp_boundaries.clear()
            return super().train(*args, **kwargs)

    # The step

    def _prepare_context_parallel_inputs(self, model: nn.Module, inputs: Any) -> tuple[Callable[[], Any], Any]:
        """Return the context in which the model is sharded, and a copy of the batch, at its own length."""
        with together(self._cp.mesh.world):
            inputs = replicas.like(inputs, self._cp_boundary(self.model).labelled(self._prepare_input(dict(inputs))))
        self._cp_labels = inputs.get("labels", inputs.get("shift_labels"))
        return self._cp_step, inputs

    @contextmanager
    def _cp_step(self) -> Iterator[None]:
        session, args = self._cp, self.args
        if session.exits is not None:
            yield
            return
        session.seed(args.seed, self.state.global_step)
        if args.device.type == "cuda" and self._cp_evaluation is None:
            whole = self.is_fsdp_enabled and not self.accelerator.sync_gradients
            session.reserved_bytes = optimizer_bytes(self.model, self.optimizer, whole)
        with ExitStack() as stack, patched(session, "exits", stack):
            # The token count is already per replica, so nothing may multiply the loss by the number of processes.
            stack.enter_context(patched(args, "average_tokens_across_devices", False))
            for model in (self.model, getattr(self, "ref_model", None)):
                if isinstance(model, nn.Module):
                    stack.enter_context(self._cp_boundary(model).open())
            yield
        if self._cp_evaluation is None:
            sharding.average_gradients(self.model, session.mesh.cp)

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        following = _definers(type(self), "compute_loss", after=ContextParallelTrainer)[0]
        standard = self.label_smoother is None and self.compute_loss_func is None
        unread = bool(self._cp_evaluation) and _definers(type(self), "compute_loss") == [Trainer]
        with ExitStack() as stack:
            if (
                standard
                and (following is Trainer or following.__name__ == "SFTTrainer")
                and not (
                    self.model_accepts_loss_kwargs or self.loss_is_scaled_for_ga or self._cp_evaluation is not None
                )
                and self._cp_count is not None
                and _equal(inputs.get("labels", inputs.get("shift_labels")), self._cp_labels)
            ):  # `Trainer` would average this model's micro-batch means, and will divide by their number
                num_items_in_batch = self._cp_count / self.current_gradient_accumulation_steps
                stack.enter_context(patched(self, "model_accepts_loss_kwargs", True))
                stack.enter_context(patched(self, "current_gradient_accumulation_steps", 1))
                stack.enter_context(patched(self._cp, "count_is_added", True))
            if following is Trainer:
                stack.enter_context(upstream.named_as_unsharded(self.model))
                inputs = {key: value for key, value in inputs.items() if key != "skip_logits"}  # Liger's
                stack.enter_context(patched(self._cp, "loss_only", standard and (unread or not return_outputs)))
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def compute_ref_log_probs(self, *args: Any, **kwargs: Any) -> Any:
        """TRL's DPO calls this outside any step."""
        *others, inputs = args
        (inputs,) = replicas.same_for_group(self._cp.mesh.peers, [inputs])
        with self._cp_step():
            return super().compute_ref_log_probs(*others, inputs, **kwargs)  # type: ignore[misc]

    def _precompute_ref_logps(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL's first rank writes them to a cache for all, but a data set in memory has a cache for each process."""
        with ExitStack() as stack:
            if not getattr(dataset, "cache_files", True):
                stack.enter_context(patch.object(type(self.accelerator), "is_main_process", True))
            return super()._precompute_ref_logps(dataset, *args, **kwargs)  # type: ignore[misc]

    # Batches and counters

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        mesh = self._cp.mesh
        batches = replicas.same_for_group(
            mesh.peers, [batch for _, batch in zip(range(num_batches), epoch_iterator, strict=False)]
        )
        (count,) = mesh.world.least([len(batches)])  # a stream may run out on one replica first
        return super().get_batch_samples(iter(batches), count, device)

    def _get_num_items_in_batch(self, batch_samples: list[Batch], device: torch.device) -> Any:
        """Count the scored tokens: in training the replicas' mean, and in evaluation this replica's own."""
        mesh, boundary, counts = self._cp.mesh, self._cp_boundary(self.model), []
        with together(mesh.world):
            for batch in (boundary.labelled(batch) for batch in batch_samples if isinstance(batch, Mapping)):
                if isinstance(targets := targets_of(batch) if boundary.shifts(batch) else batch.get("labels"), Tensor):
                    counts.append(int((targets != IGNORE).sum()))
        count: float = sum(counts)
        if self._cp_evaluation is None:
            count = max(1, sum(mesh.replicas.gather_ints(sum(counts)))) / mesh.replicas.size
        total = torch.tensor(int(count) if count == int(count) else count, device=device) if counts else None
        if self._cp_evaluation is None:
            self._cp_count = total if boundary.anatomy.has_standard_loss and not boundary.anatomy.wrappers else None
        return total if self.model_accepts_loss_kwargs or self.compute_loss_func is not None else None

    def floating_point_ops(self, inputs: Any) -> Any:
        return super().floating_point_ops(inputs) / self._cp.mesh.peers.size

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        hook = getattr(self.model, HOOK, None)
        wanted = ["shift_labels", *OWN_KEYS, *(parameters(hook) if hook else ())]
        self._signature_columns: list[str] = list(dict.fromkeys([*(self._signature_columns or ()), *wanted]))

    def _get_dataloader(self, dataset: Any, *args: Any, is_training: bool = False, **kwargs: Any) -> Any:
        mesh, settings = self._cp.mesh, self.accelerator.dataloader_config
        dispatch = settings.dispatch_batches
        if mesh.peers.size > 1 and mesh.replicas.size > 1:
            if settings.split_batches:
                dispatch = False
            elif isinstance(dataset, IterableDataset) and not is_training:
                dispatch = True  # only a dispatcher knows where a stream's last rows are
        with patched(settings, "dispatch_batches", dispatch):
            loader = super()._get_dataloader(dataset, *args, is_training=is_training, **kwargs)  # type: ignore[misc]
        sampler: Any = getattr(loader, "batch_sampler", None)
        if mesh.peers.size > 1 and not is_training and type(sampler) is BatchSamplerShard:
            if not (sampler.split_batches or sampler.drop_last):
                sampler.__class__, sampler.even_batches = replicas.WholeBatches, True
        return self._cp_by_replica(loader)

    def _cp_by_replica(self, loader: Any) -> Any:
        dispatches = issubclass(type(loader), DataLoaderDispatcher) and self._cp.mesh.peers.size > 1
        return replicas.Dispatcher(loader, self._cp.mesh) if dispatches else loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, replicas.Dispatcher):
            return replicas.Dispatcher(dataloader.loader, dataloader.mesh, skip=num_batches)
        return super().get_resumed_dataloader(dataloader, num_batches)

    # Evaluation

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with upstream.steps_counted_over(self.args.eval_batch_size * self._cp.mesh.replicas.size):
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with upstream.steps_counted_over(self.args.eval_batch_size * self._cp.mesh.replicas.size):
            return super().predict(*args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        prediction_step, rows_only = self.prediction_step, replicas.RowsOnly(self._cp.mesh.world)

        def sharded_step(model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
            (inputs,) = replicas.same_for_group(self._cp.mesh.peers, [inputs])
            with patched(self, "_cp_evaluation", bool(prediction_loss_only)), self._cp_step():
                loss, logits, labels = prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
            return loss, rows_only(logits), labels

        # `Trainer` keeps the gather function that the accelerator had when it was built, until the first loop ends.
        self.gather_function = lambda data: self.accelerator.gather_for_metrics(data, self.args.eval_use_gather_object)
        with patched(self, "prediction_step", sharded_step), self.model.register_forward_hook(rows_only.mark):
            output = super().evaluation_loop(self._cp_by_replica(dataloader), *args, **kwargs)
        for module in self.model.modules():
            if isinstance(module, FSDPModule):  # without a backward, the root and the head stay gathered
                module.reshard()
        return output


def _uncompiled(model: nn.Module) -> nn.Module:
    if model is not (plain := upstream.uncompiled(model)):
        logger.warning_once(  # type: ignore[attr-defined]
            "A model that was compiled whole runs uncompiled. Set `torch_compile=True` to compile its layers."
        )
    return plain


def _wants_liger_loss(args: Any) -> bool:
    asked = args.use_liger_kernel and (args.liger_kernel_config or {}).get("fused_linear_cross_entropy", True)
    return asked and args.device.type == "cuda" and upstream.is_installed("liger-kernel", ">=0.8.7,<0.9")


def _equal(a: Any, b: Any) -> bool:
    return isinstance(a, Tensor) and isinstance(b, Tensor) and a.equal(b.to(a.device))


def _definers(cls: type, method: str, after: type | None = None) -> list[type]:
    """The classes, other than ours, that define `method`, in the order in which they are called."""
    order = cls.__mro__[cls.__mro__.index(after) :] if after else cls.__mro__
    return [base for base in order if method in vars(base) and base is not ContextParallelTrainer]


def _check_bases(cls: type) -> None:
    position = cls.__mro__.index(ContextParallelTrainer)
    for index, base in enumerate(cls.__mro__):
        if base.__module__.split(".")[0] != "trl":
            continue
        if any(name.startswith(("_generate", "generate")) for name in vars(base)):
            raise UnsupportedError(
                f"{base.__name__} generates text inside its training step, which context parallelism does not "
                f"support. Use {base.__name__} on its own, with cp_size=1."
            )
        if index < position:
            raise TypeError(
                f"List `ContextParallelTrainer` first: `class {cls.__name__}(ContextParallelTrainer, {base.__name__})`."
            )
