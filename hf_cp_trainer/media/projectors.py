"""Sharing the work of a projector that the model calls itself, after the tower.

Qwen2-Audio, for example, runs `multi_modal_projector(audio_tower(clips).last_hidden_state)`. If a projector is given a
shared tower's output unchanged, and a trial shows that it treats each item alone, each rank projects its own items.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from hf_cp_trainer.distributed.mesh import is_sharded
from hf_cp_trainer.media.assembly import AssembledTensor
from hf_cp_trainer.media.batch_norm import training_batch_norms
from hf_cp_trainer.media.findings import TowerFindings
from hf_cp_trainer.media.outputs import TowerOutput
from hf_cp_trainer.media.sharing import WorkSharing
from hf_cp_trainer.media.trials import NUM_TRIED_ITEMS, try_splitter
from hf_cp_trainer.model.families.splitters import stacked
from hf_cp_trainer.model.users_code import UsersCode


@dataclass(frozen=True)
class SharedProjector:
    """One projector, for one call of the model.

    Args:
        module: The projector.
        sharing: What has run the towers in this call.
        users: Where any rank has code of the user's.
        findings: The results of earlier trials.
    """

    module: nn.Module
    sharing: WorkSharing
    users: UsersCode
    findings: TowerFindings

    def forward(self, original: Callable[..., TowerOutput], /, *args: object, **kwargs: object) -> TowerOutput:
        """Return what the projector's `original` forward would, computing only this rank's items if that is exact."""
        tower_output = self._find_tower_output(args[0]) if len(args) == 1 and not kwargs else None
        if tower_output is not None and self._can_share(original, tower_output.local):
            assembler = self.sharing.assembler
            assembler.assembled.clear()
            watched = [module for module in self.module.modules() if module is not self.module]
            projected = self.sharing.run_locally(self.module, watched, partial(original, tower_output.local))
            if projected is not None:
                return assembler.assemble(projected, tower_output.lengths, tower_output.items)
        return original(*args, **kwargs)

    def _find_tower_output(self, x: object) -> AssembledTensor | None:
        """Return the record of `x`, if it is a shared tower's output as that was returned."""
        return next((output for output in self.sharing.assembler.assembled if output.is_unchanged(x)), None)

    def _can_share(self, original: Callable[..., TowerOutput], local_input: Tensor) -> bool:
        """Whether the projector is known to treat each item alone. Its trial runs in the first call."""
        modules = list(self.module.modules())
        key = id(self.module)
        has_users_code = key in self.findings.changed_by_hooks or self.users.replaces_any(modules)
        if has_users_code or is_sharded(self.module) or training_batch_norms(modules):
            return False
        results = self.findings.trial_results
        if key not in results:
            generator = torch.Generator().manual_seed(0)
            arguments = {"x": torch.randn(NUM_TRIED_ITEMS, *local_input.shape[1:], generator=generator).to(local_input)}
            splitter = try_splitter(stacked("x"), lambda x: original(x), arguments, "x", modules)
            passes = splitter is not None and not splitter(arguments).outputs  # it must return a plain tensor
            results[key] = splitter if self.sharing.cp.all_true(passes) else None
        return results[key] is not None
