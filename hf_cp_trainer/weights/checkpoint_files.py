"""Reading weights and optimizer state in any of Hugging Face's formats, into a model that is sharded in any way."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim import Optimizer
from transformers import PreTrainedModel

from hf_cp_trainer.compat.fsdp import class_unsharded
from hf_cp_trainer.compat.torch import plain_name, unflatten_state_dict
from hf_cp_trainer.compat.transformers import never_saved
from hf_cp_trainer.model.introspection import trainable
from hf_cp_trainer.weights.usable import sharded_like

if TYPE_CHECKING:
    from peft import PeftModel

SHARDED_WEIGHTS = "pytorch_model_fsdp_0"
# Each is a list of glob patterns. A name without a suffix is the folder of a sharded state dict.
FSDP_WEIGHTS = ("pytorch_model_fsdp.bin", SHARDED_WEIGHTS)
MODEL_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "pytorch_model.bin", "pytorch_model-*-of-*.bin")
ADAPTER_WEIGHTS = ("adapter_model.*", "*/adapter_model.*")
OPTIMIZER_STATE = ("optimizer.pt", "optimizer.bin", "optimizer_0")


def newest_file(folder: Path, patterns: Iterable[str]) -> Path | None:
    """Return the match of the patterns that was written last, or the first of those that were written together.

    Other code may have written a checkpoint over one in another format.
    """

    def modification_time(path: Path) -> float:
        return max(file.stat().st_mtime for file in (path, *path.glob("*")))

    matches = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
    return max(matches, key=modification_time, default=None)


# Weights


def load_weights(folder: Path, model: nn.Module) -> None:
    """Load the weights of a checkpoint or a saved model. Raise if they are another model's."""
    source = newest_file(folder, (*FSDP_WEIGHTS, *MODEL_WEIGHTS, *ADAPTER_WEIGHTS))
    if source is None:
        raise ValueError(f"{folder} holds no weights. Give a checkpoint's folder, such as `output_dir/checkpoint-500`.")
    with _refusing_other_shapes(folder):
        if source.stem == "adapter_model":
            _load_adapters(folder, model)
        elif source.name in FSDP_WEIGHTS:
            _load_fsdp_weights(source, model)
        else:
            _load_by_name(folder, model, _read_pretrained(source, model))


def load_adapter_weights(folder: Path, model: nn.Module) -> None:
    """Load the adapter that PEFT has saved in a folder. A checkpoint's FSDP file would lack its frozen weights."""
    if not any(folder.glob("adapter_model.*")):
        raise ValueError(f"{folder} has no `adapter_model.safetensors`. Give a complete adapter.")
    with _refusing_other_shapes(folder):
        _load_adapters(folder, model)


def unsaved_trainable_weights(model: nn.Module, saved: Mapping[str, object]) -> dict[str, Tensor]:
    """Return the sharded trainable weights that are not in `saved` under any name.

    PEFT's state dict leaves out a second adapter's weights, for example, and a norm that a script has unfrozen.
    """

    def storage_of(weight: DTensor) -> StorageWeakRef:
        return StorageWeakRef(weight.to_local().untyped_storage())

    saved_storages = {storage_of(weight) for weight in saved.values() if isinstance(weight, DTensor)}
    weights = {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}
    return {
        name: weight
        for name, weight in weights.items()
        if isinstance(weight, DTensor) and storage_of(weight) not in saved_storages
    }


@contextmanager
def _refusing_other_shapes(folder: Path) -> Iterator[None]:
    """Turn torch's long list of mismatched shapes into a `ValueError` that names the first."""
    try:
        yield
    except RuntimeError as error:
        mismatch = re.search(r"size mismatch for .*", str(error))
        if mismatch is None:
            raise
        raise ValueError(f"{folder} is not this model's: there is a {mismatch[0]}") from None


def _load_fsdp_weights(source: Path, model: "nn.Module | PeftModel") -> None:
    """Load a full or a sharded state dict that Accelerate has saved for FSDP."""
    folder = source.parent
    current = model.state_dict(keep_vars=True)
    weights = _read_state_dict(source, "model", current)
    if weights.keys() <= current.keys() or not hasattr(model, "peft_config"):
        _load_by_name(folder, model, weights)
        return
    # A sharded checkpoint has PEFT's names for the active adapter, and the model's for `unsaved_trainable_weights`.
    other_names = [name for name in weights.keys() & current.keys() if current[name].requires_grad]
    other_weights = {name: weights.pop(name) for name in other_names}
    _load_adapter(folder, model, weights, str(model.active_adapter))
    model.load_state_dict(other_weights, strict=False)


def _load_by_name(folder: Path, model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Load weights that have the model's own names. They must cover every trainable parameter."""
    current = model.state_dict(keep_vars=True)
    if unknown := weights.keys() - current.keys():
        raise ValueError(f"{folder} is not this model's: it has `{min(unknown)}`.")
    # A tied weight is saved under one of its names, so tensors are compared and not names.
    covered = {id(current[name]) for name in current.keys() & {*weights, *never_saved(model)}}
    for name, tensor in current.items():
        if isinstance(tensor, nn.Parameter) and tensor.requires_grad and id(tensor) not in covered:
            raise ValueError(f"{folder} is not this model's: it lacks `{name}`.")
    model.load_state_dict(weights, strict=False)


def _load_adapters(folder: Path, model: "PeftModel") -> None:
    """Load each of the model's adapters that PEFT has saved: in a subfolder of its name, or in the folder itself."""
    if not hasattr(model, "peft_config"):
        raise ValueError(f"{folder} is not this model's: it holds an adapter. Add the same one before resuming.")
    from peft import load_peft_weights

    for name in model.peft_config:
        if (folder / name).is_dir():
            adapter_folder = folder / name
        elif name == "default" or len(model.peft_config) == 1:
            adapter_folder = folder
        else:
            continue
        if any(adapter_folder.glob("adapter_model.*")):
            _load_adapter(folder, model, load_peft_weights(str(adapter_folder), device="cpu"), name)


def _load_adapter(folder: Path, model: "PeftModel", weights: dict[str, Tensor], name: str) -> None:
    """Load weights that have PEFT's names into the adapter called `name`."""
    from peft import set_peft_model_state_dict

    if unknown := set_peft_model_state_dict(model, weights, name).unexpected_keys:
        raise ValueError(f"{folder} is not this model's: it has `{unknown[0]}`.")


def _read_pretrained(source: Path, model: nn.Module) -> dict[str, Tensor]:
    """Read what `save_pretrained` wrote. It may have renamed or split the weights, which `from_pretrained` undoes."""
    current = model.state_dict(keep_vars=True)
    weights: dict[str, Tensor] = {}
    for file in source.parent.glob(re.sub(r"-\d+-of-", "-*-of-", source.name)):
        if file.suffix == ".safetensors":
            weights |= load_file(file)
        else:
            weights |= _read_state_dict(file, "model", current)
    if weights.keys() <= current.keys() or not isinstance(model, PreTrainedModel):
        return weights
    model_class: type[PreTrainedModel] = class_unsharded(model)
    loaded, report = model_class.from_pretrained(
        source.parent, config=copy.deepcopy(model.config), dtype=trainable(model)[0].dtype, output_loading_info=True
    )
    return {name: weight for name, weight in loaded.state_dict().items() if name not in report["missing_keys"]}


# Optimizer state


def load_optimizer(folder: Path, model: nn.Module, optimizer: Optimizer, index: int = 0) -> None:
    """Load an optimizer's state, and shard each tensor of it like its parameter.

    Args:
        folder: A checkpoint, or what `Accelerator.save_state` wrote.
        model: The model whose parameters the optimizer trains.
        optimizer: A plain one, or Accelerate's wrapper.
        index: Which of the folder's optimizers it is.
    """
    optimizer = getattr(optimizer, "optimizer", optimizer)
    patterns = (f"optimizer_{index}.bin", f"optimizer_{index}") if index else OPTIMIZER_STATE
    source = newest_file(folder, patterns)
    if source is None:
        raise ValueError(f"{folder} holds no optimizer state. Give a folder that `save_state` wrote.")
    by_name = {plain_name(name): parameter for name, parameter in model.named_parameters()}
    saved = _read_state_dict(source, "optimizer", by_name)

    # The saved keys are the parameters' names under FSDP, and otherwise their indices.
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    by_key = dict(zip(keys, parameters, strict=False))
    names_match = all(by_name.get(key, parameter) is parameter for key, parameter in by_key.items())
    if len(keys) != len(parameters) or not names_match:
        raise ValueError(f"The optimizer in {folder} trained other parameters. Freeze and adapt the same ones.")
    saved["state"] = {
        key: {name: sharded_like(by_key[key], value) for name, value in state.items()}
        for key, state in saved.get("state", {}).items()
    }
    optimizer.load_state_dict(saved)


# Files


def _read_state_dict(
    source: Path, kind: Literal["model", "optimizer"], parameters: Mapping[str, Tensor]
) -> dict[str, Any]:
    """Read a full or a sharded state dict. Of a sharded one, a rank reads only its own shards.

    Args:
        source: A file, or the folder of a sharded state dict.
        kind: Whose state it is.
        parameters: The model's, by name. A stored tensor of a parameter's shape is sharded like that parameter.
    """
    if source.is_file():
        return torch.load(source, map_location="cpu", weights_only=True, mmap=True)
    # The path to a tensor is ("model", NAME) or, for example, ("optimizer", "state", NAME, "exp_avg").
    name_index = -1 if kind == "model" else -2
    reader = dcp.FileSystemReader(source)
    metadata = reader.read_metadata()
    flat: dict[str, Tensor | None] = {}
    for key, stored in metadata.state_dict_metadata.items():
        parameter = parameters.get(metadata.planner_data[key][name_index])
        if not isinstance(stored, dcp.TensorStorageMetadata):
            flat[key] = None
        elif isinstance(parameter, DTensor) and parameter.shape == stored.size:
            flat[key] = torch.empty_like(parameter, dtype=stored.properties.dtype)
        else:
            flat[key] = torch.empty(stored.size, dtype=stored.properties.dtype)
    dcp.load(flat, storage_reader=reader)
    return unflatten_state_dict(flat, metadata.planner_data)[kind]
