"""Resuming at any `cp_size`, 1 included. `Trainer` reads only the kind of checkpoint that it would write."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.fsdp import StateDictType
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import Trainer

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import plain_name, unflatten_state_dict

FSDP_WEIGHTS = "pytorch_model_fsdp"


class PortableCheckpoints(Trainer):
    """Writes what `Trainer` writes, and reads checkpoints written with or without FSDP2."""

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """With sharded state dicts, `Trainer` would write nothing here."""
        plugin = self.accelerator.state.fsdp_plugin if self.is_fsdp_enabled and not _internal_call else None
        with patched(plugin, "state_dict_type", StateDictType.FULL_STATE_DICT) if plugin else nullcontext():
            super().save_model(output_dir, _internal_call)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        if self.is_fsdp_enabled and self._cp_is_other_kind(resume_from_checkpoint):
            with patched(self, "is_fsdp_enabled", False), self.model.register_load_state_dict_pre_hook(_place_weights):
                super()._load_from_checkpoint(resume_from_checkpoint)
        return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not self._cp_is_other_kind(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        elif not self.is_fsdp_enabled:
            weights = _read(Path(resume_from_checkpoint), FSDP_WEIGHTS, "model", {})
            if hasattr(self.model, "peft_config") and not weights.keys() <= self.model.state_dict().keys():
                from peft import set_peft_model_state_dict

                result = set_peft_model_state_dict(self.model, weights, self.model.active_adapter)
            else:
                result = self.model.load_state_dict(weights, strict=not hasattr(self.model, "peft_config"))
            if result.unexpected_keys:
                raise ValueError(f"{resume_from_checkpoint} is not this model's: it has `{result.unexpected_keys[0]}`.")

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        optimizer: Any = getattr(self.optimizer, "optimizer", self.optimizer)
        # FSDP2's own loader fails on a parameter that has no state yet, such as a tower that has met no media.
        elementwise = self.is_fsdp_enabled and isinstance(optimizer, torch.optim.Adam | torch.optim.SGD)
        folder = Path(checkpoint or "")
        if not (checkpoint and any(folder.glob("optimizer*")) and (elementwise or self._cp_is_other_kind(checkpoint))):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        load_optimizer(folder, self.model, optimizer)
        self.lr_scheduler.load_state_dict(torch.load(folder / "scheduler.pt", weights_only=True))

    def _cp_is_other_kind(self, checkpoint: str | None) -> bool:
        return checkpoint is not None and any(Path(checkpoint).glob(f"{FSDP_WEIGHTS}*")) != self.is_fsdp_enabled


def load_optimizer(folder: Path, model: nn.Module, optimizer: Any, index: int = 0) -> None:
    """Load the state of a folder's `index`th optimizer, whole or sharded, into one for any sharding of the model."""
    optimizer = getattr(optimizer, "optimizer", optimizer)
    by_name = {plain_name(name): parameter for name, parameter in model.named_parameters()}
    saved = _read(folder, "optimizer", "optimizer", by_name, index)
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if len(keys) != len(parameters) or any(by_name.get(k, p) is not p for k, p in zip(keys, parameters, strict=True)):
        raise ValueError(f"The optimizer in {folder} trained other parameters. Freeze and adapt the same ones.")
    owners = dict(zip(keys, parameters, strict=True))
    saved["state"] = {
        key: {name: _placed(value, owners[key]) for name, value in state.items()}
        for key, state in saved.get("state", {}).items()
    }
    optimizer.load_state_dict(saved)


def _place_weights(model: nn.Module, weights: dict[str, Any], *_: Any) -> None:
    """For a model that an evaluation has sharded already."""
    for name, own in model.state_dict().items():
        if name in weights and isinstance(own, DTensor):
            weights[name] = _placed(weights[name], own)


def _placed(value: Any, parameter: Tensor) -> Any:
    """Shard a whole tensor as its parameter is, without communication."""
    if type(value) is not Tensor:
        return value
    if isinstance(parameter, DTensor) and value.shape == parameter.shape:
        return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None).clone()
    return value.clone()  # not a view of the file


def _read(folder: Path, stem: str, root: str, parameters: Mapping[str, Tensor], index: int = 0) -> dict[str, Any]:
    """Read a whole or a sharded state dict. Of a sharded one, each rank reads only its part of `parameters`' state."""
    whole = f"{stem}_{index}" if index else stem
    for file in (folder / f"{whole}.bin", folder / f"{whole}.pt"):
        if file.exists():
            return torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    reader = dcp.FileSystemReader(folder / f"{stem}_{index}")
    metadata, flat = reader.read_metadata(), dict[str, Any]()
    for key, stored in metadata.state_dict_metadata.items():
        owner, flat[key] = parameters.get(metadata.planner_data[key][-2]), None
        if isinstance(stored, dcp.TensorStorageMetadata):
            like = owner if isinstance(owner, DTensor) and owner.shape == stored.size else torch.empty(stored.size)
            flat[key] = torch.empty_like(like, dtype=stored.properties.dtype)
    dcp.load(flat, storage_reader=reader)
    return unflatten_state_dict(flat, metadata.planner_data)[root]
