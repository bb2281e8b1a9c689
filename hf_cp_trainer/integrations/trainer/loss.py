"""Counting an optimizer step's labelled tokens, and scaling each micro-batch's loss by that count."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Trainer
from transformers.utils import ModelOutput

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.distributed.agreement import together
from hf_cp_trainer.integrations.trainer.engine_setup import EngineSetup
from hf_cp_trainer.integrations.trainer.fillers import FilledSteps
from hf_cp_trainer.plan.batch import Batch, Inputs, has_tokens, parse_batch, targets_of
from hf_cp_trainer.plan.scale import LossScale, count_targets
from hf_cp_trainer.tensors import on_one_thread

Loss = Tensor | tuple[Tensor, ModelOutput]


class _Labels(NamedTuple):
    """A batch's labels as `compute_loss` will get them, and the targets that its loss scores."""

    labels: Tensor | None
    targets: Tensor | None


class ScaledLoss(EngineSetup, FilledSteps):
    """Makes an optimizer step's loss the mean over the labelled tokens of all its micro-batches and replicas."""

    _cp_scale = LossScale()  # of the current optimizer step
    _cp_counted_labels: Sequence[Tensor] = ()  # from which that was counted

    def compute_loss(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, num_items_in_batch: Tensor | None = None
    ) -> Loss:
        """Return a micro-batch's loss, which is the same on all ranks of a CP group.

        Override it as for `Trainer`. The batch holds full sequences, and the logits have their full shape.

        Args:
            model: The model to call.
            inputs: The batch.
            return_outputs: Return the model's output after the loss.
            num_items_in_batch: The replicas' mean count of labelled tokens in the optimizer step. Divide a summed loss
                by it, and do not multiply by the number of processes.
        """
        compute_loss = super().compute_loss
        if compute_loss.__func__ is not Trainer.compute_loss:  # that of another trainer, such as TRL's
            return compute_loss(model, inputs, return_outputs, num_items_in_batch)
        inputs = {key: value for key, value in inputs.items() if key != "skip_logits"}  # Liger's
        step = self.accelerator.engine.open_step
        if step is not None and model in (self.model, self.model_wrapped):
            step.loss_scale = self._cp_missing_scale(inputs)
            step.reads_only_loss = self._cp_uses_models_loss() and not return_outputs
        with self._cp_smoothing_shifted_labels(inputs):
            return compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def _cp_smoothing_shifted_labels(self, inputs: Inputs) -> AbstractContextManager:
        """Return a context in which label smoothing shifts the labels if the model's own loss would.

        `Trainer` shifts them only for a list of class names, which lacks most models that take media.
        """
        label_smoother = self.label_smoother
        if label_smoother is None or not self.sharded_model.parts.conventions.shifts(inputs):
            return nullcontext()

        def smooth_shifted(*args: Any, **kwargs: Any) -> Tensor:
            return label_smoother(*args, **kwargs | {"shift_labels": True})

        return patched(self, "label_smoother", smooth_shifted)

    def _cp_missing_scale(self, inputs: Inputs) -> LossScale | None:
        """Return the step's scale if `Trainer` gives this model no token count, and would average its batch means."""
        if self.model_accepts_loss_kwargs or self.loss_is_scaled_for_ga or not self._cp_uses_models_loss():
            return None
        step = self.accelerator.engine.open_step
        if step is None or not step.training:
            return None
        parts = self.sharded_model.parts
        labels = _labels_of(inputs)
        if not parts.has_standard_loss or parts.wrappers or labels is None:
            return None
        if not any(labels.equal(counted.to(labels.device)) for counted in self._cp_counted_labels):
            return None  # a subclass has changed them since they were counted
        return self._cp_scale.for_caller_dividing_by(self.current_gradient_accumulation_steps)

    # Whose code computes the loss

    def _cp_has_stock_compute_loss(self) -> bool:
        """Whether neither a subclass nor another trainer among the bases overrides `compute_loss`."""
        is_overridden = type(self).compute_loss is not ScaledLoss.compute_loss
        return not is_overridden and super().compute_loss.__func__ is Trainer.compute_loss

    def _cp_uses_models_loss(self) -> bool:
        """Whether the stock `compute_loss` would return the loss that the model computes."""
        return self.label_smoother is None and self.compute_loss_func is None

    def _cp_runs_custom_loss(self) -> bool:
        """Whether code other than `Trainer`'s and the model's can scale the training loss."""
        is_stock = type(self).training_step is Trainer.training_step and self._cp_has_stock_compute_loss()
        return not is_stock or self.compute_loss_func is not None

    def _cp_only_own_loss_reads_logits(self) -> bool:
        return (
            not self._cp_runs_custom_loss()
            and self._cp_uses_models_loss()
            and type(self).prediction_step is Trainer.prediction_step
            and self.preprocess_logits_for_metrics is None
        )

    # Counting tokens

    def _get_num_items_in_batch(self, batch_samples: list[Inputs], device: torch.device) -> Tensor | None:
        """Count the scored tokens: in training those of the optimizer step, and in evaluation this replica's own."""
        accelerator = self.accelerator
        mesh = accelerator.mesh
        step = accelerator.engine.open_step
        is_training = step is None or step.training
        with together(mesh.world), on_one_thread(mesh.device), accelerator.engine.segments.filling():
            all_labels = [self._cp_read_labels(batch) for batch in batch_samples]

        if is_training:
            is_real = self._cp_find_real_batches(batch_samples)
            targets = [x.targets for x in compress(all_labels, is_real) if x.targets is not None]
            scale = LossScale.of_step(targets, mesh.replicas)
            self._cp_scale = scale
            self._cp_counted_labels = [x.labels for x in all_labels if x.labels is not None]
        else:
            scale = LossScale.given(sum(count_targets(x.targets) for x in all_labels))

        has_targets = any(x.targets is not None for x in all_labels)
        takes_count = self.model_accepts_loss_kwargs or self.compute_loss_func is not None
        count = scale.as_count(device) if has_targets and takes_count else None
        if count is not None and is_training and mesh.world.size > 1 and self._cp_runs_custom_loss():
            return accelerator.loss_watch.mark_token_count(count)
        return count

    def _cp_read_labels(self, inputs: object) -> _Labels:
        if not isinstance(inputs, Mapping):  # prompts, from which the trainer will make the batch
            return _Labels(None, None)
        if has_tokens(inputs):
            batch = self._cp_parse(inputs)
            labels = _labels_of(batch.labelled)
            return _Labels(labels, labels if batch.targets is None else batch.targets)
        labels = _labels_of(inputs)
        if labels is not None and self.sharded_model.parts.conventions.shifts(inputs):
            return _Labels(labels, targets_of(inputs))
        return _Labels(labels, labels)

    def _cp_parse(self, inputs: Mapping[str, Any]) -> Batch:
        return parse_batch(inputs, self.sharded_model.parts.conventions, self.accelerator.engine.segments)


def _labels_of(inputs: Mapping[str, object]) -> Tensor | None:
    labels = inputs.get("labels", inputs.get("shift_labels"))
    return labels if isinstance(labels, Tensor) else None
