"""What all the calls of one step have in common."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from torch import nn

from hf_cp_trainer.distributed.randomness import RankRandomness
from hf_cp_trainer.memory.planner import MemoryPlanner
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.plan.boundaries import SegmentCache
from hf_cp_trainer.plan.scale import LossScale


@dataclass
class Step:
    """One micro-batch's forward and backward, or one batch of an evaluation. All its models are sharded throughout.

    Args:
        models: The trained model, then any others, such as a teacher. Those run unsharded if they must.
        training: Whether gradients are taken.
        randomness: This rank's own, for dropout.
        memory: The job's planner.
        segments: Those that the trainer has read already.
        exits: Closes with the step.
        loss_scale: Set by a trainer for the next call, if it cannot give the model `num_items_in_batch`.
        reads_only_loss: Set by a trainer for the next call, if it reads nothing else of the output.
        asked_for_cache: The models whose calls had `use_cache`.
        decoder_calls: How often each model's decoder has returned sharded hidden states, with a gradient and without.
    """

    models: Sequence[ModelParts]
    training: bool
    randomness: RankRandomness
    memory: MemoryPlanner
    segments: SegmentCache
    exits: ExitStack
    loss_scale: LossScale | None = None
    reads_only_loss: bool = False
    asked_for_cache: set[nn.Module] = field(default_factory=set)
    decoder_calls: Counter[tuple[nn.Module, bool]] = field(default_factory=Counter)

    @property
    def trained(self) -> nn.Module:
        return self.models[0].model

    def take_hints(self, model: nn.Module) -> tuple[LossScale | None, bool]:
        """Return `loss_scale` and `reads_only_loss`, and clear them. They are for the trainer's own call alone."""
        if model is not self.trained:
            return None, False
        hints = self.loss_scale, self.reads_only_loss
        self.loss_scale = None
        self.reads_only_loss = False
        return hints
