"""`Trainer`'s evaluation, with each example predicted once."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput, PredictionOutput
from transformers.utils import ModelOutput

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.trainer import steps_counted_over
from hf_cp_trainer.distributed.batches import same_for_group
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.integrations.accelerate.loaders import Loader, dispatch_by_replica
from hf_cp_trainer.integrations.accelerate.replicas import ReplicaAccelerator
from hf_cp_trainer.plan.batch import Inputs
from hf_cp_trainer.weights.optimizers import optimizers_updated

TOWER_OUTPUTS = ("image_hidden_states", "video_hidden_states", "audio_hidden_states")


class ReplicaEvaluation(Trainer):
    """Runs each `prediction_step` as a step of the engine, and counts a CP group as one replica."""

    # What `ContextParallelTrainer` gives this class.
    accelerator: ReplicaAccelerator
    _cp_step: Callable[..., AbstractContextManager]

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Evaluate with the sequences split, and return the metrics. Every rank must call it.

        Args:
            *args: As for `Trainer.evaluate`, beginning with `eval_dataset`.
            **kwargs: As for `Trainer.evaluate`.
        """
        with self._cp_steps_counted_by_replica():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> PredictionOutput:
        """Return one prediction for each example, with the labels and the metrics. Every rank must call it.

        Args:
            *args: As for `Trainer.predict`, beginning with `test_dataset`.
            **kwargs: As for `Trainer.predict`.
        """
        with self._cp_steps_counted_by_replica():
            return super().predict(*args, **kwargs)

    def _cp_steps_counted_by_replica(self) -> AbstractContextManager:
        return steps_counted_over(self.args.eval_batch_size * self.accelerator.mesh.replicas.size)

    def evaluation_loop(self, dataloader: Loader, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        """Run the loop behind `evaluate` and `predict`, with each batch in a step of the engine.

        Args:
            dataloader: A prepared loader.
            *args: As for `Trainer.evaluation_loop`.
            **kwargs: As for `Trainer.evaluation_loop`.
        """
        mesh = self.accelerator.mesh
        stock_prediction_step = self.prediction_step  # a subclass may have replaced the method
        tower_filter = _TowerOutputFilter(mesh.world)

        def prediction_step(model: nn.Module, inputs: Inputs, *args: Any, **kwargs: Any) -> tuple:
            (inputs,) = same_for_group(mesh.peers, [inputs])
            with self._cp_step(training=False):
                loss, predictions, labels = stock_prediction_step(model, inputs, *args, **kwargs)
                if loss is not None:
                    finish_check = self.accelerator.engine.start_loss_check(loss)
                    finish_check()
            return loss, tower_filter.apply(predictions), labels

        with (
            patched(self, "prediction_step", prediction_step),
            self.model.register_forward_hook(tower_filter.record_output),
            optimizers_updated([self.optimizer], self.model),  # the loop may shard the model
        ):
            return super().evaluation_loop(dispatch_by_replica(dataloader, mesh), *args, **kwargs)


@dataclass
class _TowerOutputFilter:
    """Replaces the towers' outputs among one evaluation's predictions by empty dicts.

    They have no entry for each example, and a replica without media lacks them, so gathering them would fail or hang.

    Args:
        world: All ranks.
        num_placeholders: How many empty dicts every batch gets: the most tower outputs that any rank's first one has.
        tower_pointers: The addresses of the latest output's tower features, where those are plain tensors.
    """

    world: Group
    num_placeholders: int | None = None
    tower_pointers: set[int] = field(default_factory=set)

    def record_output(self, model: nn.Module, args: tuple, output: object) -> None:
        """Remember the tower features by address, since `Trainer` drops their names. This is a forward hook."""
        features = [output.get(name) for name in TOWER_OUTPUTS] if isinstance(output, Mapping) else []
        self.tower_pointers = {x.data_ptr() for x in features if type(x) is Tensor}

    def apply(self, predictions: object) -> object:
        """Return what `prediction_step` gave as its logits, with the placeholders last."""
        if predictions is None or self.world.size == 1:
            return predictions
        outputs = predictions if isinstance(predictions, tuple) else (predictions,)
        kept = [x for x in outputs if not self._is_from_tower(x)] or list(outputs)
        if self.num_placeholders is None:
            self.num_placeholders = max(self.world.all_gather_int(len(outputs) - len(kept)))
        kept += [{} for _ in range(self.num_placeholders)]
        return kept[0] if len(kept) == 1 else tuple(kept)

    def _is_from_tower(self, output: object) -> bool:
        if type(output) is Tensor:
            return output.data_ptr() in self.tower_pointers
        return isinstance(output, ModelOutput)
