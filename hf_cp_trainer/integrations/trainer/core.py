"""`ContextParallelTrainer`: how it is put together, and how it opens a step of the engine.

Each concern is a subclass of `Trainer` in a file of its own. Every override calls `super()`, so the class combines with
other trainers, such as TRL's.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from transformers.trainer_utils import TrainOutput

from hf_cp_trainer.compat.accelerate import state_with_num_processes
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.trainer import log_to_output_dir
from hf_cp_trainer.config import ContextParallelConfig, config_or_default
from hf_cp_trainer.data.sampler import PackingSampler
from hf_cp_trainer.distributed.batches import like
from hf_cp_trainer.integrations.accelerate.replicas import without_compilation
from hf_cp_trainer.integrations.trainer.checkpoints import PortableCheckpoints
from hf_cp_trainer.integrations.trainer.control import AgreedControl
from hf_cp_trainer.integrations.trainer.evaluation import ReplicaEvaluation
from hf_cp_trainer.integrations.trainer.finite import FiniteTraining
from hf_cp_trainer.integrations.trainer.loss import ScaledLoss
from hf_cp_trainer.integrations.trainer.resuming import ExactResume
from hf_cp_trainer.integrations.trainer.stopping import StopTokens
from hf_cp_trainer.integrations.trl import with_trl_support
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.plan.batch import Inputs, has_tokens

MAX_CONTAINER_SIZE = 64  # a longer list or dict among a trainer's attributes is data, and is not searched for models


class ContextParallelTrainer(
    ReplicaEvaluation, ScaledLoss, AgreedControl, FiniteTraining, StopTokens, PortableCheckpoints, ExactResume
):
    """A `Trainer` that splits each sequence over the `cp_size` ranks of Accelerate's `ParallelismConfig`.

    The model, the batches and the loss are written as for one process, and the update is that of one process.
    The other ranks become data-parallel replicas, and FSDP2 shards the weights over all of them.

    ```python
    args = TrainingArguments(parallelism_config=ParallelismConfig(cp_size=2))
    ContextParallelTrainer(model, args, train_dataset=dataset).train()
    ```

    To combine it with another trainer, list it first: `class LongSFTTrainer(ContextParallelTrainer, SFTTrainer)`.

    Args:
        *args: The positional arguments of `Trainer`, or of the trainer that follows this class among the bases.
        cp_config: How the sequences are split. The defaults are the fast path.
        packs: Groups the rows of `train_dataset` into packs. Each training batch is then one pack, whatever
            `per_device_train_batch_size` says.
        **kwargs: The keyword arguments of that trainer. Unlike `Trainer` under FSDP, it accepts `optimizers`.

    Raises:
        ValueError: If the model or the job cannot be trained exactly. The message names the cause and the remedy.
    """

    model: nn.Module

    def __new__(
        cls,
        *args: Any,
        cp_config: ContextParallelConfig | None = None,
        packs: PackingSampler | None = None,
        **kwargs: Any,
    ) -> "ContextParallelTrainer":
        return super().__new__(with_trl_support(cls, ContextParallelTrainer))

    def __init__(
        self,
        *args: Any,
        cp_config: ContextParallelConfig | None = None,
        packs: PackingSampler | None = None,
        **kwargs: Any,
    ) -> None:
        self.cp_config = config_or_default(cp_config)
        self._cp_packs = packs
        # `Trainer` refuses optimizers under FSDP, but FSDP2 can take them.
        optimizers = kwargs.pop("optimizers", (None, None))
        if any(optimizers) and (kwargs.get("model_init") or kwargs.get("optimizer_cls_and_kwargs")):
            kwargs["optimizers"] = optimizers  # so that `Trainer` reports the conflict
        self._cp_given_optimizer: Optimizer | None = optimizers[0]
        super().__init__(*args, **kwargs)
        if any(optimizers):
            self.optimizer, self.lr_scheduler = optimizers

        uncompiled_model = without_compilation(self.model)
        if uncompiled_model is not self.model:
            self.model = uncompiled_model
            self.model_wrapped = uncompiled_model
            self.callback_handler.model = uncompiled_model
        self._cp_register_model()
        log_to_output_dir(self.callback_handler.callbacks, self.args.output_dir)

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train the model. Every rank must call it.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or `True` for the latest complete one in `output_dir`.
                It may have been saved with a different `cp_size` or number of replicas.
            *args: As for `Trainer.train`.
            **kwargs: As for `Trainer.train`.

        Raises:
            ValueError: If the gradients are NaN or infinite, or the checkpoint is from a run with different settings.
        """
        training_step = self.training_step

        def training_step_in_engine(*args: Any, **kwargs: Any) -> Tensor:
            """Open the step here too: a subclass may never call `_prepare_context_parallel_inputs`."""
            with self._cp_step():
                return training_step(*args, **kwargs)

        with ExitStack() as stack:
            stack.enter_context(patched(self, "training_step", training_step_in_engine))
            if self.args.use_liger_kernel:  # its fused loss would need the full sequence, and ours is chunked too
                liger_config = {**(self.args.liger_kernel_config or {}), "fused_linear_cross_entropy": False}
                stack.enter_context(patched(self.args, "liger_kernel_config", liger_config))
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def _prepare_context_parallel_inputs(
        self, model: nn.Module, inputs: Inputs | list
    ) -> tuple[Callable[[], AbstractContextManager], Inputs | list]:
        """Return the context that opens a step of the engine, and a copy of the batch. The batch is not yet sharded."""
        if not isinstance(inputs, Mapping):  # prompts, from which the trainer will make the batch
            return self._cp_step, inputs
        batch = self._prepare_input(dict(inputs))
        if has_tokens(batch):
            with suppress(ValueError):  # the model's call raises it again, on every rank
                batch = self._cp_parse(batch).labelled
        return self._cp_step, like(inputs, batch)

    @contextmanager
    def _cp_step(self, training: bool = True) -> Iterator[None]:
        """Open a step of the engine, or join the open one. Inside it, `args` too counts a CP group as one process."""
        args = self.args
        accelerator = self.accelerator
        models = [self.model, *_modules_among(vars(self).values())]
        name = (args.seed, self.state.global_step)
        loss_owners = [self, self.compute_loss_func] if self._cp_runs_custom_loss() else None
        with ExitStack() as stack:
            stack.enter_context(accelerator.engine_step(models, training, name, loss_owners))
            stack.enter_context(patched(args, "average_tokens_across_devices", False))  # see `LossScale`
            if accelerator.mesh.world.size > 1:  # `args.world_size` reads this state
                state = state_with_num_processes(args.distributed_state, accelerator.num_processes)
                stack.enter_context(patched(args, "distributed_state", state))
            yield

    def floating_point_ops(self, inputs: Inputs) -> float:
        """Estimate this rank's share of a batch's floating-point operations.

        Args:
            inputs: The batch, before it is sharded.
        """
        parts = self.sharded_model.parts
        count = parts.find(_count_non_embedding_parameters)  # `Trainer` would count them again, while the device waits
        with patched(parts.outer, "num_parameters", lambda **_: count):
            return super().floating_point_ops(inputs) / self.accelerator.mesh.peers.size


def _modules_among(attributes: Iterable[object]) -> Iterator[nn.Module]:
    """Yield the modules among a trainer's attributes, and in its short lists and dicts.

    A subclass may keep a teacher, a reference model or a reward model under any name.
    """
    for attribute in attributes:
        candidates: Collection[object] = [attribute]
        if type(attribute) is dict:
            candidates = attribute.values()
        elif type(attribute) is list or type(attribute) is tuple:
            candidates = attribute
        if len(candidates) <= MAX_CONTAINER_SIZE:
            yield from (x for x in candidates if isinstance(x, nn.Module))


def _count_non_embedding_parameters(parts: ModelParts) -> int:
    return parts.outer.num_parameters(exclude_embeddings=True)
