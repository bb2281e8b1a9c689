"""Reading weights and optimizer state in any of Hugging Face's formats, into a model that is sharded in any way."""

import copy
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import PreTrainedModel

from hf_cp_trainer.compat.fsdp import class_unsharded
from hf_cp_trainer.compat.torch import plain_name, unflatten_state_dict
from hf_cp_trainer.compat.transformers import never_saved
from hf_cp_trainer.model.introspection import trainable
from hf_cp_trainer.weights.usable import sharded_like

FSDP_WEIGHTS = ("pytorch_model_fsdp.bin", "pytorch_model_fsdp_0")
MODEL_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "pytorch_model.bin", "pytorch_model-*-of-*.bin")
ADAPTER_WEIGHTS = ("adapter_model.*", "*/adapter_model.*")
OPTIMIZER_STATE = ("optimizer.pt", "optimizer.bin", "optimizer_0")


def newest(folder: Path, patterns: Iterable[str]) -> Path | None:
    """Other code may have written a checkpoint over one in another format. Of files of one age, the first counts."""

    def age(path: Path) -> float:
        return max(x.stat().st_mtime for x in (path, *path.glob("*")))

    return max((path for pattern in patterns for path in sorted(folder.glob(pattern))), key=age, default=None)


def load_weights(folder: Path, model: Any) -> None:
    source = newest(folder, (*FSDP_WEIGHTS, *MODEL_WEIGHTS, *ADAPTER_WEIGHTS))
    if source is None:
        raise ValueError(f"{folder} holds no weights. Give a checkpoint's folder, such as `output_dir/checkpoint-500`.")
    own = model.state_dict(keep_vars=True)
    if source.stem == "adapter_model":
        _load_adapters(folder, model)
    elif source.name not in FSDP_WEIGHTS:
        _load_by_name(folder, model, _read_pretrained(source, model, own))
    elif (weights := _read(source, "model", own, -1)).keys() <= own.keys() or not hasattr(model, "peft_config"):
        _load_by_name(folder, model, weights)
    else:  # a sharded checkpoint has PEFT's names for the active adapter, and the model's for `other_trained_weights`
        others = {name: weights.pop(name) for name in weights.keys() & own.keys() if own[name].requires_grad}
        _load_adapter(folder, model, weights, model.active_adapter)
        model.load_state_dict(others, strict=False)


def other_trained_weights(model: nn.Module, saved: Mapping[str, Any]) -> dict[str, Tensor]:
    """Those that are not among the `saved` shards under any name, such as a second adapter's or an unfrozen norm's."""
    known = {StorageWeakRef(x.to_local().untyped_storage()) for x in saved.values() if isinstance(x, DTensor)}
    learning = {name: x.detach() for name, x in model.named_parameters() if x.requires_grad}
    return {
        name: x
        for name, x in learning.items()
        if isinstance(x, DTensor) and StorageWeakRef(x.to_local().untyped_storage()) not in known
    }


def load_optimizer(folder: Path, model: nn.Module, optimizer: Any, index: int = 0) -> None:
    """Load the state of a folder's `index`th optimizer."""
    optimizer = getattr(optimizer, "optimizer", optimizer)
    source = newest(folder, (f"optimizer_{index}.bin", f"optimizer_{index}") if index else OPTIMIZER_STATE)
    if source is None:
        raise ValueError(f"{folder} holds no optimizer state. Give a folder that `save_state` wrote.")
    by_name = {plain_name(name): parameter for name, parameter in model.named_parameters()}
    saved = _read(source, "optimizer", by_name, -2)
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if len(keys) != len(parameters) or any(by_name.get(k, p) is not p for k, p in zip(keys, parameters, strict=True)):
        raise ValueError(f"The optimizer in {folder} trained other parameters. Freeze and adapt the same ones.")
    owners = dict(zip(keys, parameters, strict=True))
    saved["state"] = {
        key: {name: sharded_like(owners[key], value) for name, value in state.items()}
        for key, state in saved.get("state", {}).items()
    }
    optimizer.load_state_dict(saved)


def _load_by_name(folder: Path, model: nn.Module, weights: dict[str, Tensor]) -> None:
    own = model.state_dict(keep_vars=True)
    if unknown := weights.keys() - own.keys():
        raise ValueError(f"{folder} is not this model's: it has `{min(unknown)}`.")
    covered = {id(own[name]) for name in own.keys() & {*weights, *never_saved(model)}}
    for name, x in own.items():
        if isinstance(x, nn.Parameter) and x.requires_grad and id(x) not in covered:  # a tied weight has one name
            raise ValueError(f"{folder} is not this model's: it lacks `{name}`.")
    model.load_state_dict(weights, strict=False)


def _load_adapters(folder: Path, model: Any) -> None:
    if not hasattr(model, "peft_config"):
        raise ValueError(f"{folder} is not this model's: it holds an adapter. Add the same one before resuming.")
    from peft import load_peft_weights

    for name in model.peft_config:
        home = folder / name if (folder / name).is_dir() else folder
        if any(home.glob("adapter_model.*")) and (home != folder or name == "default" or len(model.peft_config) == 1):
            _load_adapter(folder, model, load_peft_weights(str(home), device="cpu"), name)


def _load_adapter(folder: Path, model: Any, weights: dict[str, Tensor], name: str) -> None:
    from peft import set_peft_model_state_dict

    if unknown := set_peft_model_state_dict(model, weights, name).unexpected_keys:
        raise ValueError(f"{folder} is not this model's: it has `{unknown[0]}`.")


def _read_pretrained(source: Path, model: nn.Module, own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Read what `save_pretrained` wrote. It may have renamed or split the weights, which `from_pretrained` undoes."""
    weights: dict[str, Tensor] = {}
    for file in source.parent.glob(re.sub(r"-\d+-of-", "-*-of-", source.name)):
        weights |= load_file(file) if file.suffix == ".safetensors" else _read(file, "model", own, -1)
    if weights.keys() <= own.keys() or not isinstance(model, PreTrainedModel):
        return weights
    kind: Any = class_unsharded(model)
    config, dtype = copy.deepcopy(model.config), next(x.dtype for x in trainable(model))
    loaded, report = kind.from_pretrained(source.parent, config=config, dtype=dtype, output_loading_info=True)
    return {name: x for name, x in loaded.state_dict().items() if name not in report["missing_keys"]}


def _read(source: Path, root: str, owners: Mapping[str, Tensor], name_at: int) -> dict[str, Any]:
    """Read a whole or a sharded state dict. Of a sharded one, a rank reads only its part of what `owners` shard.

    `name_at` is the place of an owner's name in the path to a tensor.
    """
    if source.is_file():
        return torch.load(source, map_location="cpu", weights_only=True, mmap=True)
    reader = dcp.FileSystemReader(source)
    metadata, flat = reader.read_metadata(), dict[str, Any]()
    for key, stored in metadata.state_dict_metadata.items():
        owner, flat[key] = owners.get(metadata.planner_data[key][name_at]), None
        if isinstance(stored, dcp.TensorStorageMetadata):
            like = owner if isinstance(owner, DTensor) and owner.shape == stored.size else torch.empty(stored.size)
            flat[key] = torch.empty_like(like, dtype=stored.properties.dtype)
    dcp.load(flat, storage_reader=reader)
    return unflatten_state_dict(flat, metadata.planner_data)[root]
