"""The engine's front: preparing models and opening steps."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from weakref import WeakSet

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from hf_cp_trainer.compat.gloo import wait_for_gloo_at_exit
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import gradient_hooks
from hf_cp_trainer.distributed.attendance import begin_stage
from hf_cp_trainer.distributed.randomness import RankRandomness
from hf_cp_trainer.engine.checks import start_loss_check
from hf_cp_trainer.engine.job import Job
from hf_cp_trainer.engine.patches import PATCHES
from hf_cp_trainer.engine.sharded_model import ShardedModel
from hf_cp_trainer.engine.step import Step
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.layers.attention.transformer_engine import check_transformer_engine
from hf_cp_trainer.memory.planner import MemoryPlanner, TrainableStats
from hf_cp_trainer.model.introspection import trainable
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.model.probe import check_model
from hf_cp_trainer.plan.boundaries import SegmentCache
from hf_cp_trainer.tensors import on_one_thread
from hf_cp_trainer.weights.gradients import average_gradients


class Engine:
    """Context parallelism for the models of one job.

    ```python
    engine = Engine(Job(Mesh.of(device_mesh, device, world_size)))
    with engine.step(model):
        model(**batch).loss.backward()
    ```

    Attributes:
        open_step: The step that is running, if any.
        segments: A trainer that reads its batches ahead puts their segments here, so that no call reads them again.
    """

    def __init__(self, job: Job) -> None:
        if job.config.strategy == "transformer_engine":
            check_transformer_engine(job.mesh.device)
        if job.mesh.world.size > 1 and "gloo" in dist.get_backend_config():
            wait_for_gloo_at_exit()
        self.job = job
        self.memory = MemoryPlanner(job.config, job.mesh, job.dtype)
        self.segments = SegmentCache()
        self.open_step: Step | None = None
        self._models: dict[nn.Module, ShardedModel] = {}
        self._examined: WeakSet[nn.Module] = WeakSet()
        self._randomness = RankRandomness(job.mesh)
        self._is_connected = False

    # Models

    def prepare(self, model: nn.Module) -> ShardedModel:
        """Find the model's parts, and refuse it if it cannot be exact. It changes only during a step."""
        if model not in self._models:
            self._models[model] = ShardedModel(model, self.job, PATCHES)
        return self._models[model]

    @property
    def has_towers(self) -> bool:
        return any(model.parts.towers() for model in self._models.values())

    def knows(self, model: nn.Module) -> bool:
        return model in self._models

    def forget(self, *models: nn.Module) -> None:
        """Forget these models, or else all."""
        for model in models or list(self._models):
            del self._models[model]
            self._examined.discard(model)

    def can_split(self, model: nn.Module) -> bool:
        """Whether a model beside the trained one, such as a teacher, is a decoder that a step can take."""
        if model not in self._models and model not in self._examined:
            try:
                parts = ModelParts.of(model)
                check_model(parts)
                is_causal = any(getattr(module, "is_causal", False) for module in parts.layers.modules())
                if is_causal or parts.outer.can_generate():
                    self.prepare(model)
            except UnsupportedError:
                pass
            self._examined.add(model)
        return model in self._models and next(model.parameters()).device.type == self.job.mesh.device.type

    # Steps

    @contextmanager
    def step(self, *models: nn.Module, training: bool = True, name: tuple[int, ...] = ()) -> Iterator[Step]:
        """Shard the sequences in every call of the models, forward and backward.

        Inside an open step, it joins that one.

        Args:
            models: The trained model, then any others.
            training: Whether gradients are taken.
            name: Seeds each rank's own dropout. Steps of one name keep drawing new masks.
        """
        if self.open_step is not None:
            yield self.open_step
            return
        mesh = self.job.mesh
        if training and not self._is_connected:
            mesh.connect()
            self._is_connected = True
        if name != self._randomness.name:
            self._randomness = RankRandomness(mesh, name)
        trained = models[0]
        sharded_models = [self.prepare(model) for model in dict.fromkeys(models)]
        if training and self.job.fp8:
            self.job.fp8.check(sharded_models[0].parts)
        weights = trainable(trained) if training else []
        with ExitStack() as exits:
            exits.enter_context(on_one_thread(mesh.device))
            exits.enter_context(self.memory.step(TrainableStats.of(weights)))
            parts = [model.parts for model in sharded_models]
            step = Step(parts, training, self._randomness, self.memory, self.segments, exits)
            exits.enter_context(patched(self, "open_step", step))
            for model in sharded_models:
                exits.enter_context(model.during(step))
            may_stay_unsharded = self.memory.holds_unsharded_gradients and not any(map(gradient_hooks, weights))
            if weights and isinstance(trained, FSDPModule) and not may_stay_unsharded:
                trained.set_requires_gradient_sync(True)
            exits.callback(begin_stage, mesh.cp)
            yield step
        for module in models if training else ():
            average_gradients(module, mesh.cp)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Make the open step's models ordinary ones for a while."""
        with ExitStack() as stack:
            for parts in reversed(self.open_step.models if self.open_step else []):
                stack.enter_context(self._models[parts.model].paused())
            yield

    def start_loss_check(self, loss: Tensor) -> Callable[[], None]:
        """Begin to check that a loss is the full batch's. The function that is returned raises if it is not."""
        step = self.open_step
        if step is None or not self._models[step.trained].findings.users_code_sees_shards:
            return lambda: None
        mesh = self.job.mesh
        return start_loss_check(loss, mesh.lockstep(step.trained), mesh.peers.size)
