"""Checking that the ranks share the output folder. Checkpoints on each node's own disk could not be resumed."""

import time
from contextlib import ExitStack
from pathlib import Path
from uuid import uuid4

from torch import nn
from transformers import Trainer

from hf_cp_trainer.distributed.agreement import together
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.errors import UnsupportedError, warn_once
from hf_cp_trainer.integrations.accelerate.replicas import ReplicaAccelerator
from hf_cp_trainer.integrations.trainer.earlier_runs import saves_checkpoints

PATIENCE_SECONDS = 60.0  # NFS may answer from its cache of a folder for this long
POLL_SECONDS = 0.1
MAX_RANKS_NAMED = 8


class SharedFolder(Trainer):
    """Refuses a run whose checkpoints would be spread over several disks."""

    accelerator: ReplicaAccelerator
    _cp_has_checked_folder = False

    def _cp_check_output_folder(self) -> None:
        """Raise on every rank if the checkpoints that the arguments ask for could not be resumed."""
        self._cp_check_savers_have_weights()
        self._cp_has_checked_folder = saves_checkpoints(self.args)
        if self._cp_has_checked_folder and (problem := self._cp_describe_unshared_folder()):
            raise ValueError(
                f"{problem} Give all ranks one `output_dir` on a shared file system, or save no checkpoints, with "
                "`save_strategy='no'`."
            )

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        """Save. If only a callback asks for that, the run has begun, and an error would lose its steps."""
        if not self._cp_has_checked_folder and (problem := self._cp_describe_unshared_folder()):
            warn_once(f"{problem} To resume one, first copy all ranks' parts of it into one shared folder.")
        self._cp_has_checked_folder = True
        super()._save_checkpoint(model, trial)

    def _cp_check_savers_have_weights(self) -> None:
        """Refuse `save_on_each_node` with sharded weights. Other nodes would overwrite an adapter with nothing."""
        world = self.accelerator.mesh.world
        if (
            self.args.save_on_each_node
            and self.is_fsdp_enabled
            and sum(world.all_gather_int(self.args.should_save)) > 1
        ):
            raise UnsupportedError(
                "`save_on_each_node` does not work with FSDP2, which gathers the weights only on the first rank. Turn "
                "it off, and give an `output_dir` that all nodes share."
            )

    def _cp_describe_unshared_folder(self) -> str | None:
        """Say which ranks do not see the folder of a rank that saves the weights, if any. Every rank must call it."""
        world = self.accelerator.mesh.world
        folder = Path(self.args.output_dir)
        # Under `save_on_each_node`, PEFT writes an adapter on each node. transformers writes a model only on the first.
        saves_weights = self.args.should_save if hasattr(self.model, "peft_config") else world.rank == 0
        ranks = _ranks_without_folder(world, folder, saves_weights) if world.size > 1 else []
        if not ranks:
            return None
        paths = world.all_gather_object(folder.absolute())
        named = ", ".join(map(str, ranks[:MAX_RANKS_NAMED])) + (", …" if len(ranks) > MAX_RANKS_NAMED else "")
        return (
            f"The ranks do not share the output folder, so its checkpoints could not be resumed: rank(s) {named} "
            f"cannot see {paths[0]} of rank 0. Rank {ranks[0]} looked in {paths[ranks[0]]}."
        )


def _ranks_without_folder(world: Group, folder: Path, saves: bool) -> list[int]:
    """Have each rank that saves write a file into its folder, and return the ranks that find none in theirs."""
    own_name = f"_hf-cp-trainer.{uuid4().hex}" if saves else None
    with ExitStack() as stack:
        with together(world):
            if own_name:
                folder.mkdir(parents=True, exist_ok=True)
                (folder / own_name).touch()
                stack.callback((folder / own_name).unlink, missing_ok=True)
        files = [folder / name for name in world.all_gather_object(own_name) if name]
        with together(world):
            is_found = _wait_for_any(files)
        return [rank for rank, has_found in enumerate(world.all_gather_int(is_found)) if not has_found]


def _wait_for_any(files: list[Path]) -> bool:
    """Return whether one of the files appears in time."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not any(file.exists() for file in files):
        if time.monotonic() >= deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True
