"""The engine's front: preparing models and opening steps."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch.distributed as dist
from torch import nn

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import wait_for_gloo_at_exit
from hf_cp_trainer.distributed.randomness import RankRandomness
from hf_cp_trainer.engine.fsdp.gradients import average_gradients
from hf_cp_trainer.engine.sharded_model import ShardedModel
from hf_cp_trainer.engine.step import Job, Step
from hf_cp_trainer.layers.attention.transformer_engine import check_transformer_engine


class Engine:
    """Context parallelism for the models of one job.

    ```python
    engine = Engine(Job(Mesh.of(device_mesh, device, world_size)))
    with engine.step(model):
        model(**batch).loss.backward()
    ```
    """

    def __init__(self, job: Job) -> None:
        if job.config.strategy == "transformer_engine":
            check_transformer_engine(job.mesh.device)
        if job.mesh.world.size > 1 and "gloo" in dist.get_backend_config():
            wait_for_gloo_at_exit()
        self.job = job
        self.open_step: Step | None = None
        self._models: dict[nn.Module, ShardedModel] = {}
        self._randomness = RankRandomness(job.mesh)

    def prepare(self, model: nn.Module) -> ShardedModel:
        """Find the model's parts, and refuse it if it cannot be exact. It changes only during a step."""
        if model not in self._models:
            self._models[model] = ShardedModel(model, self.job)
        return self._models[model]

    def knows(self, model: nn.Module) -> bool:
        return model in self._models

    def forget(self, *models: nn.Module) -> None:
        """Forget these models, or else all."""
        for model in models or list(self._models):
            del self._models[model]

    @contextmanager
    def step(
        self, *models: nn.Module, training: bool = True, name: tuple[int, ...] = (), reserved_bytes: int = 0
    ) -> Iterator[Step]:
        """Shard the rows in every call of the models, forward and backward. Inside an open step, it joins that one.

        Args:
            models: The trained model, then any others.
            training: Whether gradients are taken.
            name: Seeds each rank's own dropout. Steps of one name go on drawing new masks.
            reserved_bytes: The device memory to leave for the optimizer.
        """
        if self.open_step is not None:
            yield self.open_step
            return
        if name != self._randomness.name:
            self._randomness = RankRandomness(self.job.mesh, name)
        with ExitStack() as exits:
            step = Step(self.job, training, self._randomness, reserved_bytes, exits)
            exits.enter_context(patched(self, "open_step", step))
            for model in dict.fromkeys(models):
                exits.enter_context(self.prepare(model).during(step))
            yield step
        for model in models if training else ():
            average_gradients(model, self.job.mesh.cp)
