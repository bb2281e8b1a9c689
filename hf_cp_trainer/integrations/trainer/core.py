"""The engine as a `Trainer`. Each override calls `super()`, so the class combines with other trainers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from hf_cp_trainer.compat.accelerate import show_processes_as
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.trainer import (
    accelerator_built_by,
    log_to_output_dir,
    use_cpu_ranks,
)
from hf_cp_trainer.compat.transformers import unsum_replicated_gradients
from hf_cp_trainer.config import ContextParallelConfig, config_or_default
from hf_cp_trainer.distributed.agreement import together
from hf_cp_trainer.distributed.batches import like
from hf_cp_trainer.engine.sharded_model import ShardedModel
from hf_cp_trainer.integrations.accelerate.ddp_losses import Count, DdpWatch, Ranks, Replicas
from hf_cp_trainer.integrations.accelerate.launch import (
    as_parallelism_config,
    check_backend,
    check_training_arguments,
    is_launched_on_cpu,
    job_parallelism,
    sharded_at_load,
)
from hf_cp_trainer.integrations.accelerate.replicas import ReplicaAccelerator, without_compilation
from hf_cp_trainer.integrations.trainer.checkpoints import PortableCheckpoints
from hf_cp_trainer.integrations.trainer.control import AgreedControl
from hf_cp_trainer.integrations.trainer.evaluation import ReplicaEvaluation
from hf_cp_trainer.integrations.trainer.fillers import FilledSteps
from hf_cp_trainer.integrations.trainer.finite import FiniteTraining
from hf_cp_trainer.integrations.trainer.resuming import ExactResume
from hf_cp_trainer.integrations.trainer.stopping import StopTokens
from hf_cp_trainer.integrations.trl import with_trl_support
from hf_cp_trainer.media.merge_hook import MERGE_HOOK
from hf_cp_trainer.model.introspection import parameters
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.plan.batch import OWN_KEYS, Batch, Inputs, has_tokens, parse_batch, targets_of
from hf_cp_trainer.plan.scale import COUNT, LossScale, count_targets
from hf_cp_trainer.tensors import on_one_thread


class ContextParallelTrainer(
    ReplicaEvaluation, FilledSteps, AgreedControl, FiniteTraining, StopTokens, PortableCheckpoints, ExactResume
):
    """A `Trainer` that splits each row over the `cp_size` ranks of Accelerate's `ParallelismConfig`.

    It takes the arguments of `Trainer`, or of the trainer that follows it in a class's bases, and `cp_config`.
    With `packs`, a `PackingSampler`, each training batch is one of its packs.
    """

    model: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(with_trl_support(cls, ContextParallelTrainer))

    def __init__(self, *args: Any, cp_config: ContextParallelConfig | None = None, **kwargs: Any) -> None:
        self.cp_config = config_or_default(cp_config)
        self._cp_scale = LossScale()  # of the optimizer step
        self._cp_counted: list[Tensor] = []  # the labels that it counts
        optimizers = kwargs.pop("optimizers", (None, None))  # `Trainer` refuses them under FSDP; FSDP2 can take them
        if any(optimizers) and (kwargs.get("model_init") or kwargs.get("optimizer_cls_and_kwargs")):
            kwargs["optimizers"] = optimizers  # for `Trainer` to name the conflict
        self._cp_own_optimizer = optimizers[0]
        super().__init__(*args, **kwargs)
        if any(optimizers):
            self.optimizer, self.lr_scheduler = optimizers
        if self.model is not (plain := without_compilation(self.model)):
            self.model = self.model_wrapped = self.callback_handler.model = plain
        self.accelerator.sharded(self.model)
        log_to_output_dir(self.callback_handler.callbacks, self.args.output_dir)

    @property
    def sharded_model(self) -> ShardedModel:
        """The model with its parts and adapters. `print()` shows them."""
        return self.accelerator.sharded(self.model)

    # Set-up

    def create_accelerator_and_postprocess(self) -> None:
        args, loaded = self.args, sharded_at_load(self.model)
        check_backend(bool(args.deepspeed), (args.fsdp_plugin_args or {}).get("fsdp_version"))
        if is_launched_on_cpu(args.device, args.world_size):
            use_cpu_ranks(args)
        args.parallelism_config = as_parallelism_config(args.parallelism_config)
        parallelism = job_parallelism(args.parallelism_config, args.world_size, loaded)
        check_training_arguments(args, parallelism)

        def build(parallelism_config: Any = None, **arguments: Any) -> ReplicaAccelerator:
            return ReplicaAccelerator(
                parallelism,
                self.cp_config,
                weights_are_sharded=bool(loaded),
                head_is_called=self._cp_head_is_called,
                timeout=timedelta(seconds=args.ddp_timeout),
                **arguments,
            )

        # `Trainer` would overwrite the sizes of the config that it is shown.
        with accelerator_built_by(build), patched(args, "parallelism_config", None):
            super().create_accelerator_and_postprocess()
        if args.world_size > 1:  # a subclass may store this number for its loss
            show_processes_as(Ranks(args.world_size))

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = without_compilation(super().call_model_init(trial))
        if hasattr(self, "accelerator"):
            self.accelerator.engine.forget()
            self.accelerator.sharded(model)
        return model

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        self.accelerator.compile_layers(self.model)
        return super()._prepare_for_training(*args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        training_step, mesh = self.training_step, self.accelerator.mesh

        def sharded_step(*args: Any, **kwargs: Any) -> Tensor:  # also for a subclass that replaces the whole method
            if mesh.tp_size > 1:
                unsum_replicated_gradients(self.model, mesh.tp_size)
            with self._cp_step():
                return training_step(*args, **kwargs)

        watched_loss = partial(self._cp_watched_loss, self.compute_loss)
        is_watched = mesh.world.size > 1 and (self.compute_loss_func or not self._cp_has_stock_loss())
        # Liger's fused loss would need the whole row. Ours is chunked too.
        liger = {**(self.args.liger_kernel_config or {}), "fused_linear_cross_entropy": False}
        with (
            patched(self, "training_step", sharded_step),
            patched(self, "compute_loss", watched_loss) if is_watched else nullcontext(),
            patched(self.args, "liger_kernel_config", liger) if self.args.use_liger_kernel else nullcontext(),
        ):
            return super().train(*args, **kwargs)

    # The step

    def _prepare_context_parallel_inputs(self, model: nn.Module, inputs: Any) -> tuple[Callable[[], Any], Any]:
        """Return the context in which the model is sharded, and a copy of the batch, at its own length."""
        if not isinstance(inputs, Mapping):  # prompts, from which the trainer will make the batch
            return self._cp_step, inputs
        batch = self._prepare_input(dict(inputs))
        with suppress(ValueError):  # the model's call raises that on every rank
            batch = self._cp_parse(batch).labelled if has_tokens(batch) else batch
        return self._cp_step, like(inputs, batch)

    @contextmanager
    def _cp_step(self, training: bool = True) -> Iterator[None]:
        args, accelerator = self.args, self.accelerator
        models = [self.model, *_modules_in(vars(self))]
        with (
            accelerator.step_of_engine(models, training, (args.seed, self.state.global_step)),
            patched(args, "average_tokens_across_devices", False),  # see `LossScale`
            patched(type(args), "world_size", property(lambda _: accelerator.num_processes)),
        ):
            yield

    def _cp_watched_loss(self, compute_loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if isinstance(kwargs.get(COUNT), Tensor):
            kwargs[COUNT] = kwargs[COUNT].as_subclass(Count)
        mesh, watch = self.accelerator.mesh, DdpWatch()
        with watch.watching(), self.accelerator.counting_replicas(Replicas):
            loss = compute_loss(*args, **kwargs)
        watch.check(mesh.replicas.size, mesh.replicas.size * mesh.cp.size)
        return loss

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        compute_loss = super().compute_loss
        if compute_loss.__func__ is not Trainer.compute_loss:
            return compute_loss(model, inputs, return_outputs, num_items_in_batch)
        inputs = {key: value for key, value in inputs.items() if key != "skip_logits"}  # Liger's
        if (step := self.accelerator.engine.open_step) and model in (self.model, self.model_wrapped):
            step.loss_scale = self._cp_missing_scale(inputs)
            step.reads_only_loss = self._cp_uses_models_loss() and not return_outputs
        with self._cp_smoothing_next_tokens(inputs):
            return compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def _cp_smoothing_next_tokens(self, inputs: Inputs) -> AbstractContextManager:
        """`Trainer` shifts the labels that it smooths only for a list of class names, which lacks most media models."""
        smooth = self.label_smoother
        if smooth is None or not self.sharded_model.parts.conventions.shifts(inputs):
            return nullcontext()
        return patched(self, "label_smoother", lambda *args, **kwargs: smooth(*args, **kwargs | {"shift_labels": True}))

    def _cp_has_stock_loss(self) -> bool:
        is_overridden = type(self).compute_loss is not ContextParallelTrainer.compute_loss
        return not is_overridden and super().compute_loss.__func__ is Trainer.compute_loss

    def _cp_head_is_called(self) -> bool:
        """Whether nothing but the model's own loss reads the logits."""
        steps = (type(self).training_step, type(self).prediction_step)
        is_stock = steps == (Trainer.training_step, Trainer.prediction_step) and self._cp_has_stock_loss()
        return is_stock and self._cp_uses_models_loss() and self.preprocess_logits_for_metrics is None

    def _cp_uses_models_loss(self) -> bool:
        return self.label_smoother is None and self.compute_loss_func is None

    def _cp_missing_scale(self, inputs: Mapping[str, Any]) -> LossScale | None:
        """The step's scale, if `Trainer` gives this model no token count, and would average its batch means."""
        step, parts, labels = self.accelerator.engine.open_step, self.sharded_model.parts, _labels(inputs)
        if self.model_accepts_loss_kwargs or self.loss_is_scaled_for_ga or not self._cp_uses_models_loss():
            return None
        if not (step and step.training and parts.has_standard_loss) or parts.wrappers or labels is None:
            return None
        if not any(labels.equal(counted.to(labels.device)) for counted in self._cp_counted):  # a subclass changed them
            return None
        return self._cp_scale.for_caller_dividing_by(self.current_gradient_accumulation_steps)

    # Batches and counters

    def _get_num_items_in_batch(self, batch_samples: list[Inputs], device: torch.device) -> Any:
        """Count the scored tokens: in training those of the optimizer step, and in evaluation this replica's own."""
        mesh, step = self.accelerator.mesh, self.accelerator.engine.open_step
        batches = [batch for batch in batch_samples if isinstance(batch, Mapping)]
        with together(mesh.world), on_one_thread(mesh.device), self.accelerator.engine.segments.filling():
            read = list(map(self._cp_read_labels, batches))
        has_targets = any(targets is not None for _, targets in read)
        counted = [
            targets
            for batch, (_, targets) in zip(batches, read, strict=True)
            if targets is not None and not self._cp_is_filler(batch)
        ]
        if step is None or step.training:
            scale = self._cp_scale = LossScale.of_step(counted, mesh.replicas)
            self._cp_counted = [labels for labels, _ in read if labels is not None]
        else:
            scale = LossScale.given(sum(map(count_targets, counted)))
        is_wanted = self.model_accepts_loss_kwargs or self.compute_loss_func is not None
        return scale.as_count(device) if has_targets and is_wanted else None

    def _cp_parse(self, inputs: Mapping[str, Any]) -> Batch:
        return parse_batch(inputs, self.sharded_model.parts.conventions, self.accelerator.engine.segments)

    def _cp_read_labels(self, inputs: Mapping[str, Any]) -> tuple[Tensor | None, Tensor | None]:
        """Return a batch's labels as `compute_loss` will get them, and those that are scored."""
        if not has_tokens(inputs):
            labels = _labels(inputs)
            is_shifted = labels is not None and self.sharded_model.parts.conventions.shifts(inputs)
            return labels, targets_of(inputs) if is_shifted else labels
        batch = self._cp_parse(inputs)
        labels = _labels(batch.labelled)
        return labels, labels if batch.targets is None else batch.targets

    def floating_point_ops(self, inputs: Any) -> Any:
        parts = self.sharded_model.parts
        count = parts.find(_parameters_beyond_embeddings)  # `Trainer` would count them anew, while the device waits
        with patched(parts.outer, "num_parameters", lambda **_: count):
            return super().floating_point_ops(inputs) / self.accelerator.mesh.peers.size

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        hook = getattr(self.model, MERGE_HOOK, None)
        wanted = ["shift_labels", *OWN_KEYS, *(parameters(hook) if hook else ())]
        self._signature_columns: list[str] = list(dict.fromkeys([*(self._signature_columns or ()), *wanted]))


def _modules_in(value: Any, depth: int = 2) -> Iterator[nn.Module]:
    """A subclass may keep a teacher, a reference or a reward model under any name, or in a short list or dict."""
    if isinstance(value, nn.Module):
        yield value
    elif depth and type(value) in (list, tuple, dict) and (depth == 2 or len(value) <= 64):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _modules_in(item, depth - 1)


def _parameters_beyond_embeddings(parts: ModelParts) -> int:
    return parts.outer.num_parameters(exclude_embeddings=True)


def _labels(inputs: Mapping[str, Any]) -> Tensor | None:
    labels = inputs.get("labels", inputs.get("shift_labels"))
    return labels if isinstance(labels, Tensor) else None
