"""`Trainer`'s evaluation, with each row predicted once."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from transformers import Trainer
from transformers.utils import ModelOutput

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.trainer import steps_counted_over
from hf_cp_trainer.distributed.batches import same_for_group
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.integrations.accelerate.loaders import dispatching_by_replica
from hf_cp_trainer.integrations.accelerate.replicas import ReplicaAccelerator
from hf_cp_trainer.weights.optimizers import optimizers_following

TOWER_STATES = ("image_hidden_states", "video_hidden_states", "audio_hidden_states")


@dataclass
class RowsOnly:
    """Empties the towers' outputs among one evaluation's predictions, and keeps their number that of the first batch.

    They have no entry for each row, and a replica without media has none, so gathering them would fail or hang.
    """

    world: Group
    count: int | None = None
    _marked: set[int] = field(default_factory=set)

    def mark(self, _: Any, __: Any, output: Any) -> None:
        """A forward hook for the model. Some give the towers' features as plain tensors."""
        named = output.items() if isinstance(output, Mapping) else ()
        self._marked = {x.data_ptr() for name, x in named if name in TOWER_STATES and type(x) is Tensor}

    def __call__(self, outputs: Any) -> Any:
        if outputs is None or self.world.size == 1:
            return outputs
        parts = outputs if isinstance(outputs, tuple) else (outputs,)
        rows = [
            x for x in parts if not (x.data_ptr() in self._marked if type(x) is Tensor else isinstance(x, ModelOutput))
        ] or list(parts)
        if self.count is None:
            self.count = max(self.world.all_gather_int(len(parts) - len(rows)))
        return (*rows, *({} for _ in range(self.count))) if len(rows) + self.count > 1 else rows[0]


class ReplicaEvaluation(Trainer):
    """Runs each `prediction_step` as a step of the engine, and counts a CP group as one replica."""

    accelerator: ReplicaAccelerator
    _cp_step: Callable[..., AbstractContextManager]

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with steps_counted_over(self.args.eval_batch_size * self.accelerator.mesh.replicas.size):
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with steps_counted_over(self.args.eval_batch_size * self.accelerator.mesh.replicas.size):
            return super().predict(*args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        mesh = self.accelerator.mesh
        prediction_step, rows_only = self.prediction_step, RowsOnly(mesh.world)

        def sharded_step(model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
            (inputs,) = same_for_group(mesh.peers, [inputs])
            with self._cp_step(training=False):
                loss, logits, labels = prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
                if loss is not None:
                    self.accelerator.engine.start_loss_check(loss)()
            return loss, rows_only(logits), labels

        with (
            patched(self, "prediction_step", sharded_step),
            self.model.register_forward_hook(rows_only.mark),
            optimizers_following(filter(None, [self.optimizer]), self.model),  # the loop may shard the model
        ):
            return super().evaluation_loop(dispatching_by_replica(dataloader, mesh), *args, **kwargs)
