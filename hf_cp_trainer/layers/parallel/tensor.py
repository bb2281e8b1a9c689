"""Tensor parallelism: each rank of a TP group holds some heads of an attention layer, and some channels of an MLP.

transformers' `tp_plan` names the projections. A *block* is a module with column-wise ones, whose outputs are split,
and a row-wise one, whose outputs are the terms of a sum over the ranks.

Every collective's backward is its adjoint, and every weight's gradient is averaged over all ranks. So a weight inside
a block that is not split, such as the norm of the queries, needs no style of its own.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_cp_trainer.compat.fsdp import class_unsharded
from hf_cp_trainer.compat.python import defining_module, patched
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.model.introspection import parameters
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.model.probe import AT_FULL_WIDTH

_SPLIT_STYLES = ("colwise", "rowwise")
_UNSPLIT_STYLES = ("replicated_with_grad_allreduce", "mla_kv_a_proj", "replicate")
_LAYER_NUMBER = re.compile(r"\.\d+(?=\.|$)")
# What a row-wise projection does with its term of the sum, if that is not an all-reduce.
_REDUCE: ContextVar[Callable[[Tensor], Tensor] | None] = ContextVar("reduce", default=None)

Place = tuple[nn.Module, str]  # a module, and the name of one of its parameters


class Block(NamedTuple):
    """An attention layer or an MLP that can be split.

    Args:
        name: That of `module` in the model.
        module: The parent of the projections.
        columns: The column-wise projections. Each is an `nn.Linear`, or PEFT's LoRA around one.
        row: The row-wise projection, which gives the block's output.
    """

    name: str
    module: nn.Module
    columns: list[nn.Module]
    row: nn.Module

    @property
    def is_tokenwise(self) -> bool:
        """Whether it takes nothing but the hidden states, as an MLP does."""
        return len(parameters(class_unsharded(self.module).forward)) == 2

    @property
    def width(self) -> int:
        """The channels that the ranks share out."""
        return vars(_base_of(self.row))["in_features"]

    def split_weights(self) -> dict[Place, int]:
        """Return the axis along which each split weight is cut."""
        axes: dict[Place, int] = {}
        for column in self.columns:
            for linear in (_base_of(column), *getattr(column, "lora_B", {}).values()):
                axes |= {(linear, name): 0 for name, _ in linear.named_parameters()}
        for linear in (_base_of(self.row), *getattr(self.row, "lora_A", {}).values()):
            axes[linear, "weight"] = 1
        return axes


def splittable_blocks(parts: ModelParts) -> list[Block]:
    """Return the decoder's blocks that the model's plan splits in the usual way. Any others stay whole."""
    plan = getattr(parts.outer, "tp_plan", None) or {}
    in_layers = set(parts.layers.modules())
    styled: dict[str, dict[nn.Module | None, str]] = defaultdict(dict)  # by the name of their parent
    modules = dict(parts.outer.named_modules())
    for name in (*modules, *dict(parts.outer.named_parameters())):
        if style := plan.get(_LAYER_NUMBER.sub(".*", name)) or plan.get(name):
            styled[name.rpartition(".")[0]][modules.get(name)] = style
    blocks = []
    for name, styles in styled.items():
        columns = [module for module, style in styles.items() if module and style == "colwise"]
        rows = [module for module, style in styles.items() if module and style == "rowwise"]
        is_usual = None not in styles and set(styles.values()) <= {*_SPLIT_STYLES, *_UNSPLIT_STYLES}
        is_sparse = hasattr(modules[name], "indexer")  # its attention reads the weights of all heads
        if modules[name] in in_layers and is_usual and not is_sparse and columns and len(rows) == 1:
            if all(map(_can_be_split, (*columns, *rows))):
                blocks.append(Block(name, modules[name], columns, rows[0]))
    return blocks


def _base_of(projection: nn.Module) -> nn.Module:
    return getattr(projection, "base_layer", projection)


def _can_be_split(projection: nn.Module) -> bool:
    """Whether it is an unquantized linear layer, with at most plain LoRA. DoRA's norm needs a weight's full rows."""
    if class_unsharded(_base_of(projection)) is not nn.Linear:
        return False
    if _base_of(projection) is projection:
        return True
    is_lora = defining_module(class_unsharded(projection).forward) == "peft.tuners.lora.layer"
    return is_lora and not projection.lora_variant and not any(vars(projection)["lora_bias"].values())


@contextmanager
def sum_over_ranks(block: Block, tp: Group) -> Iterator[None]:
    """Make a block's row-wise projection add up the ranks' outputs, and let the probe test the split."""

    @torch.compiler.disable
    def reduce(projection: nn.Module, _: object, term: Tensor) -> Tensor:
        total = (_REDUCE.get() or tp.all_reduce)(term)
        bias: Tensor | None = getattr(_base_of(projection), "bias", None)
        return total if bias is None else total - (tp.size - 1) * bias.to(total.dtype)  # each term has it

    with (
        block.row.register_forward_hook(reduce, prepend=True),
        patched(block.module, AT_FULL_WIDTH, partial(_at_full_width, block, tp)),
    ):
        yield


@contextmanager
def _at_full_width(block: Block, tp: Group, failed: list[str]) -> Iterator[None]:
    """Make a block run with the shapes that it has on one process, and with NaN in the other ranks' channels.

    Its name is added to `failed` if a NaN gets into this rank's channels.
    """

    def widen(_: nn.Module, args: tuple, own: Tensor) -> Tensor:
        width = own.shape[-1]
        return F.pad(own, (tp.rank * width, (tp.size - 1 - tp.rank) * width), value=torch.nan)

    def narrow(_: nn.Module, args: tuple) -> Tensor:
        own: Tensor = args[0].chunk(tp.size, -1)[tp.rank].contiguous()
        if own.isnan().any():
            failed.append(block.name)
        return own

    with ExitStack() as stack:
        for column in block.columns:
            stack.enter_context(column.register_forward_hook(widen, prepend=True))
        stack.enter_context(block.row.register_forward_pre_hook(narrow))
        yield


@contextmanager
def reduced_by(reduce: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Make the row-wise projection that this thread calls next use `reduce`, and not an all-reduce."""
    token = _REDUCE.set(reduce)
    try:
        yield
    finally:
        _REDUCE.reset(token)
