"""Making sure that all ranks hold the same model before it is sharded. Any difference would hang FSDP2."""

import zlib
from typing import NamedTuple

from torch import Tensor, nn

from hf_cp_trainer.distributed.agreement import together
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.errors import UnsupportedError


class TensorEntry(NamedTuple):
    """A parameter or a buffer, without its values."""

    shape: tuple[int, ...]
    dtype: str
    requires_grad: bool
    tied_to: str | None  # the first name of the same parameter, if this is a later one

    def __str__(self) -> str:
        kind = "trainable" if self.requires_grad else "frozen"
        tie = f", tied to `{self.tied_to}`" if self.tied_to else ""
        return f"{kind} {self.dtype} of shape {self.shape}{tie}"


def match_first_rank(model: nn.Module, world: Group) -> None:
    """Tie the weights that the first rank has tied, and raise on every rank if anything else differs.

    A checkpoint may store a tied weight twice. A rank that reads both copies ties them, and one on `meta` cannot.
    """
    if world.all_equal(zlib.crc32(repr(_structure(model)).encode())):
        return
    first_structure = world.broadcast_object(_structure(model))
    with together(world):
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for name, entry in first_structure.items():
            if name in parameters and entry.tied_to in parameters:
                owner, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(owner), attribute, parameters[entry.tied_to])
        if difference := _first_difference(first_structure, _structure(model)):
            raise UnsupportedError(
                f"The models of ranks 0 and {world.rank} differ: {difference}. Build, adapt and freeze the model in "
                "the same way on every rank."
            )


def _structure(model: nn.Module) -> dict[str, TensorEntry]:
    """Describe the model's parameters and buffers, under all their names."""
    first_names: dict[Tensor, str] = {x: name for name, x in model.named_parameters()}
    entries = {}
    for name, x in (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)):
        first_name = first_names.get(x, name)
        tied_to = None if first_name == name else first_name
        entries[name] = TensorEntry(tuple(x.shape), str(x.dtype), x.requires_grad, tied_to)
    return entries


def _first_difference(first: dict[str, TensorEntry], own: dict[str, TensorEntry]) -> str | None:
    """Say how this rank's structure differs from the first rank's, or return `None` if it does not."""
    for name in first | own:
        if first.get(name) != own.get(name):
            return f"`{name}` is {first.get(name, 'missing')} on the first, and {own.get(name, 'missing')} on the other"
    if list(first) != list(own):
        return "their modules are in a different order"
    return None
