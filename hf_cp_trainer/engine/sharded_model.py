"""A user's model as the engine holds it: its parts, what is known of it, and the patches that are applied to it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.fsdp import FSDPModule

from hf_cp_trainer.compat.bitsandbytes import keep_4_bit_layout
from hf_cp_trainer.compat.fsdp import recover_fsdp
from hf_cp_trainer.compat.hub_kernels import turn_hub_kernels_off
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.distributed.agreement import can_tell_other_ranks
from hf_cp_trainer.distributed.mesh import Splits
from hf_cp_trainer.engine.job import Job
from hf_cp_trainer.engine.step import Step
from hf_cp_trainer.layers.patch import Function, Patch, apply_patches
from hf_cp_trainer.loss.logits.forecast import Usage
from hf_cp_trainer.media.towers import TowerFindings
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.model.probe import check_model
from hf_cp_trainer.plan.segments import Segments
from hf_cp_trainer.weights.checkpointing import Checkpointing
from hf_cp_trainer.weights.parallelize import parallelized
from hf_cp_trainer.weights.quantized import check_not_cast
from hf_cp_trainer.weights.units import check_units
from hf_cp_trainer.weights.usable import keep_until_unsharded, kept_gathered, splits_of, unshard_weights


class PatchTables(NamedTuple):
    """The engine's patches, by how long they last. `engine.patches` has the one instance."""

    own_units: Sequence[Patch[Any]]  # while FSDP2 holds the weights, in units that we chose
    fsdp: Sequence[Patch[Any]]  # while FSDP2 holds the weights, also if other code has sharded them
    step: Sequence[Patch[Any]]  # through forward and backward, so that a recomputation runs the same code
    media: Sequence[Patch[Any]]  # during a call, from before its media are merged
    call: Sequence[Patch[Any]]  # during a call, once it has a plan
    decoder: Sequence[Patch[Any]]  # during each call of the decoder


class CallPlace(NamedTuple):
    """Tells apart a step's calls of one decoder, and is the same for their counterparts in the next step."""

    in_training_step: bool
    has_gradient: bool
    number: int  # among the step's calls with a gradient, or among those without


@dataclass
class Findings:
    """What running a model has shown.

    Args:
        positions_skip_padding: Whether the model's own default positions skip padding. Known once the probe has passed.
        looks_ahead: A mask that the decoder makes itself lets a token see later ones. The probe shows that too.
        towers: How its towers can be divided.
        users_code_sees_shards: Some rank has had code of the user's inside a decoder or a tower of this model's steps.
        kernels: Names those that each kind of layer has run.
        reads_only_targets: For its own loss, the model reads no token that has no target.
        saved_fraction: The fraction of its tokens that the first call with a prefix tree has saved.
        logit_usages: How the logits of each call were last read.
    """

    positions_skip_padding: bool | None = None
    looks_ahead: bool = False
    towers: TowerFindings = field(default_factory=TowerFindings)
    users_code_sees_shards: bool = False
    kernels: str = ""
    reads_only_targets: bool = False
    saved_fraction: float = 0.0
    logit_usages: dict[CallPlace, Usage] = field(default_factory=dict)


class ShardedModel:
    """A user's model with its parts and patches. `print()` shows them.

    Attributes:
        step: The open step, while its patches are applied.
        forwards: During a step, the `forward` that each module from the model down to the decoder has outside one.
        observers: Each is called with the segments that every call of the decoder has run.
    """

    def __init__(self, model: nn.Module, job: Job, patches: PatchTables) -> None:
        self.parts = ModelParts.of(model)
        self.job = job
        self.patches = patches
        self.findings = Findings()
        self.checkpointing = Checkpointing()
        self.step: Step | None = None
        self.forwards: dict[nn.Module, Function] = {}
        self.observers: list[Callable[[Segments], None]] = []
        self._step_patches = ExitStack()
        check_model(self.parts)
        turn_hub_kernels_off(model)  # the fused layers and the exchanges stand on transformers' own code
        keep_4_bit_layout(model)
        if splits_of(model) not in (None, job.mesh.splits):  # by an earlier trainer
            unshard_weights(model, "A trainer with another `tp_size` or `ep_size`")
        if isinstance(model, FSDPModule):
            check_units(self.parts)
            keep_until_unsharded(model, job.mesh.world, None, self.applying(patches.fsdp, self))

    def __str__(self) -> str:
        parts, patches = self.parts, self.patches
        if self.step is None:
            parts.notice_changes()
        names = {module: name for name, module in parts.model.named_modules()}

        def describe(module: nn.Module) -> str:
            return f"{names[module] or 'the model'} ({type(module).__name__})"

        lines = [
            f"{type(parts.outer).__name__}, with each sequence split over {self.job.mesh.cp.size} rank(s)",
            f"  decoder:  {describe(parts.decoder)}, {len(list(parts.layers.children()))} layers",
            f"  towers:   {', '.join(map(describe, parts.towers().values())) or 'none'}",
            f"  strategy: {self.job.strategy(parts)}",
        ]
        lifetimes = {
            "while FSDP2 holds the weights": [*patches.own_units, *patches.fsdp] if self.job.fsdp else [],
            "during a step": patches.step,
            "during a call": [*patches.media, *patches.call, *patches.decoder],
        }
        for lifetime, table in lifetimes.items():
            if needed := [patch for patch in self._enabled(table) if parts.find(patch.targets)]:
                lines.append(f"  patches, {lifetime}:")
                lines += [f"    {patch.name:20}{patch.description}" for patch in needed]
        return "\n".join(lines)

    @contextmanager
    def applying(self, patches: Sequence[Patch[Any]], scope: object) -> Iterator[None]:
        """Apply those of the patches that the options allow, until the block ends."""
        with apply_patches(self._enabled(patches), self.parts, scope):
            yield

    def _enabled(self, patches: Sequence[Patch[Any]]) -> list[Patch[Any]]:
        splits = splits_of(self.parts.model) or Splits()
        is_on = {None: True, "tp": splits.tp > 1, "ep": splits.ep > 1, "sequence_parallel": splits.sequence_parallel}
        is_on["fp8"] = self.job.fp8 is not None
        allowed = [patch for patch in patches if self.job.config.fused_kernels or not patch.is_fused_kernel]
        return [patch for patch in allowed if is_on[patch.needs]]

    @contextmanager
    def sharding_weights(self, head_is_called: bool, checkpointing: Checkpointing | None = None) -> Iterator[None]:
        """Wrap the code that calls `fully_shard` on the model, so that no batch can hang its units.

        Args:
            head_is_called: The head runs only inside the model's own call, and so can be a unit.
            checkpointing: The activation checkpointing that the FSDP config asks for.
        """
        self.checkpointing = checkpointing or Checkpointing()
        mesh = self.job.mesh
        check_not_cast(self.parts, self.job.dtype)
        with parallelized(self.parts, mesh, in_fp32=self.job.dtype is not None, head_is_called=head_is_called):
            yield
        self.parts.notice_changes()
        patches = self.applying([*self.patches.own_units, *self.patches.fsdp], self)
        keep_until_unsharded(self.parts.model, mesh.world, mesh.splits, patches)

    @contextmanager
    def during(self, step: Step) -> Iterator[None]:
        """Apply the step's patches, and undo them on the way out."""
        self.parts.notice_changes()
        with kept_gathered(self.parts.model), self._step_patches:
            self._apply_step_patches(step)
            try:
                yield
            except Exception as error:
                if can_tell_other_ranks(error):
                    recover_fsdp(self.parts.model)
                raise

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Make it the ordinary model for a while."""
        step = self.step
        self._step_patches.close()
        try:
            yield
        finally:
            if step is not None:
                self._apply_step_patches(step)

    def _apply_step_patches(self, step: Step) -> None:
        self._step_patches.enter_context(patched(self, "step", step))
        self._step_patches.enter_context(self.applying(self.patches.step, self))
