"""Checkpoints in which each rank writes its own shards, so that no host holds a large model and its optimizer."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import nn
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.fsdp import StateDictType
from transformers import Trainer

from hf_cp_trainer.compat.accelerate import state_dicts_sharded
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.integrations.accelerate.launch import DefaultFsdpPlugin
from hf_cp_trainer.integrations.accelerate.replicas import ReplicaAccelerator
from hf_cp_trainer.integrations.trainer.output_folder import full_weight_files
from hf_cp_trainer.memory.estimate import training_state_bytes


class ShardedCheckpoints(Trainer):
    """Shards a large model's checkpoints, and saves the model's config and processor beside sharded weights."""

    accelerator: ReplicaAccelerator
    cp_config: ContextParallelConfig
    _cp_shards_checkpoint = False  # during the save of a sharded checkpoint
    _cp_omits_full_weights = False  # during the save of one that has no weights for `from_pretrained`

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        is_large = self._cp_is_too_large_to_gather()
        is_sharded = is_large or self._cp_is_told_to_shard()
        is_uploaded = self.args.push_to_hub and self.args.hub_strategy != "end"  # the hub gets its full weights
        omits_full_weights = is_sharded and not (is_large and is_uploaded) and not hasattr(self.model, "peft_config")
        with (
            patched(self, "_cp_shards_checkpoint", is_sharded),
            patched(self, "_cp_omits_full_weights", omits_full_weights),
        ):
            super()._save_checkpoint(model, trial)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not (self._cp_omits_full_weights and _internal_call and output_dir):
            super().save_model(output_dir, _internal_call)
        elif self.args.should_save:
            self._save(output_dir, state_dict={})
            for empty_file in full_weight_files(Path(output_dir)):
                empty_file.unlink()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """Save those, and under FSDP2 the weights for resuming too."""
        if not self._cp_shards_checkpoint:
            super()._save_optimizer_and_scheduler(output_dir)
            return
        with state_dicts_sharded(self.accelerator.state.fsdp_plugin), _raising_first_failure():
            super()._save_optimizer_and_scheduler(output_dir)

    def _cp_is_told_to_shard(self) -> bool:
        """Whether the user's FSDP settings ask for sharded state dicts."""
        if not self.is_fsdp_enabled:
            return False
        return self.accelerator.state.fsdp_plugin.state_dict_type == StateDictType.SHARDED_STATE_DICT

    def _cp_is_too_large_to_gather(self) -> bool:
        """Whether the choice is ours, and the checkpoint is to be sharded for its size. Every rank must call it."""
        is_our_choice = self.is_fsdp_enabled and isinstance(self.accelerator.state.fsdp_plugin, DefaultFsdpPlugin)
        if not is_our_choice or self.args.save_only_model or hasattr(self.model, "peft_config"):
            return False
        fits = training_state_bytes(self.model, self.optimizer) <= self.cp_config.thresholds.full_checkpoint_bytes
        return not self.accelerator.mesh.world.all_true(fits)


@contextmanager
def _raising_first_failure() -> Iterator[None]:
    """Raise the first rank's own error, such as a full disk's. torch wraps them in one that is no `Exception`."""
    try:
        yield
    except CheckpointException as error:
        failure, _ = error.failures[min(error.failures)]
        raise failure from error
