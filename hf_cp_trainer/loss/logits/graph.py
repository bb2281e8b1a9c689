"""What has been done to the decoder's output so far. Each node stands for a `[tokens, width]` matrix."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from hf_cp_trainer.compat.torch import tensor_version, tree_map_only
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.layers.context import ShardContext


class Node:
    context: ShardContext | None = None  # of a shard that it depends on
    sample: Tensor  # it has the node's width and type, and requires a gradient if the node does
    has_readers = False


class Shard(Node):
    """The hidden states of one call of the decoder, of which this rank has its own tokens'."""

    context: ShardContext

    def __init__(self, context: ShardContext, local: Tensor, vocabulary: int, on_read: Callable[[], None]) -> None:
        self.context, self.local, self.vocabulary = context, local, vocabulary  # `local` is [rows, local tokens, width]
        self.on_read = on_read  # for any use but the standard loss
        self.sample = local.new_empty(0, local.shape[-1], requires_grad=local.requires_grad)

    def holding(self, local: Tensor) -> "Shard":
        return Shard(self.context, local, self.vocabulary, self.on_read)

    def slots(self, tokens: Tensor) -> Tensor:
        """Return the slot of each of these flat indices."""
        return self.context.plan.layout.slots[tokens]

    def holders(self, tokens: Tensor) -> Tensor:
        """Return the rank that holds each token."""
        return self.context.plan.layout.rank_of(self.slots(tokens))


class Values(Node):
    """An ordinary tensor that every rank has, with a row for each token."""

    def __init__(self, tensor: Tensor, axis: int) -> None:
        self.tensor, self.axis = tensor, axis
        self.version = None if tensor.is_inference() else tensor_version(tensor)
        self.sample = tensor.new_empty(0, tensor.shape[axis], requires_grad=tensor.requires_grad)

    def matrix(self) -> Tensor:
        if self.version is not None and self.version != tensor_version(self.tensor):
            raise UnsupportedError(
                "A tensor was combined with the logits, and then changed in place before the loss was computed. "
                "Change a copy of it instead."
            )
        return self.tensor.movedim(self.axis, -1).reshape(-1, self.sample.shape[1])


class Constant(Node):
    """A tensor that is the same for every token."""

    def __init__(self, tensor: Tensor) -> None:
        self.sample = self.tensor = tensor.clone()  # FSDP2 may free a weight before it is needed


@dataclass(frozen=True, eq=False)
class Rows:
    """Some tokens of a node, in some order."""

    node: Node
    tokens: Tensor  # their numbers, on the host; a `Constant` has none


class Map(Node):
    """A function of each token's own rows. It will run with the autograd and autocast settings of now."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Rows], sample: Any = None) -> None:
        self.function, self.inputs = function, inputs
        for rows in inputs:
            rows.node.has_readers = True
        self.context = next((rows.node.context for rows in inputs if rows.node.context), None)
        kind = inputs[0].node.sample.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._learns = torch.is_grad_enabled()
        sample = function(*(rows.node.sample for rows in inputs)) if sample is None else sample
        self.sample = tree_map_only(Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), sample)

    def __call__(self, *values: Tensor) -> Any:
        with torch.set_grad_enabled(self._learns and torch.is_grad_enabled()), torch.autocast(*self._autocast):
            return self.function(*values)


class Projection(Map):
    """The map from hidden states to logits. Its inputs are shards and constants."""


@dataclass(frozen=True, eq=False)
class Instruction:
    """A node, on the tokens that the result needs of it. `inputs` are the numbers of earlier instructions."""

    node: Node
    tokens: Tensor
    inputs: tuple[int, ...] = ()


def linearize(results: Sequence[Rows]) -> tuple[list[Instruction], list[int]]:
    """Return the instructions in an order in which they can run, each once, and the number of each result's."""
    program: list[Instruction] = []
    return program, [_visit(program, rows.node, rows.tokens) for rows in results]


def _visit(program: list[Instruction], node: Node, tokens: Tensor) -> int:
    for number, earlier in enumerate(program):
        if earlier.node is node and (isinstance(node, Constant) or earlier.tokens.equal(tokens)):
            return number
    inputs = [
        _visit(program, rows.node, tokens if isinstance(rows.node, Constant) else rows.tokens[tokens])
        for rows in (node.inputs if isinstance(node, Map) else ())
    ]
    program.append(Instruction(node, tokens, tuple(inputs)))
    return len(program) - 1


@dataclass(eq=False)
class Storage:
    """What a tensor and its views share, so that a change in place reaches them all."""

    node: Node
    tokens: Tensor  # of the tensor that owns it: 0, 1, 2, ... in its shape
    axis: int
    copies: list[tuple[Tensor, int]] = field(default_factory=list)  # that stand for views, with their versions

    def watch(self, copy: Tensor) -> Tensor:
        """For an ordinary tensor where torch would give a view. A change to it cannot reach this storage."""
        if not copy.is_inference():
            self.copies.append((copy, tensor_version(copy)))
        return copy

    def check_copies(self, but: Any = None) -> None:
        self.copies[:] = [(copy, version) for copy, version in self.copies if copy is not but]
        if any(tensor_version(copy) != version for copy, version in self.copies):
            raise UnsupportedError(
                "A part of the sharded logits was changed in place, and the logits would not show it. Assign to them "
                "instead, as in `logits[..., 3] += 1`, or set `shard_logits=False`."
            )


class Alias(Storage):
    """Another storage's memory, seen as a slice of its `entries`, or with none given, without its gradient."""

    def __init__(self, source: Storage, entries: slice | None) -> None:
        self.source, self.entries, self._learns = source, entries, torch.is_grad_enabled()
        self.tokens, self.axis, self.copies = source.tokens, source.axis, source.copies
        self._read: tuple[Node, Node] | None = None  # the source's node, and what is seen of it

    @property
    def node(self) -> Node:
        if self._read is None or self._read[0] is not self.source.node:
            read = Tensor.detach if self.entries is None else itemgetter((slice(None), self.entries))
            with torch.set_grad_enabled(self._learns):
                self._read = self.source.node, Map(read, [Rows(self.source.node, self.tokens.flatten())])
        return self._read[1]

    @node.setter
    def node(self, changed: Node) -> None:
        inputs = [Rows(node, self.tokens.flatten()) for node in (self.source.node, changed)]
        with torch.enable_grad():
            self.source.node = Map(partial(_written, self.entries), inputs)


def _written(entries: slice | None, old: Tensor, new: Tensor) -> Tensor:
    old = old.clone()
    (old.data if entries is None else old[:, entries]).copy_(new)
    return old


@dataclass(frozen=True, eq=False)
class Lazy:
    """A tensor that is not computed yet. `tokens` has its shape without `axis`, which runs along a node's width."""

    storage: Storage
    tokens: Tensor
    axis: int
    folded: torch.Size | None = None  # the shape that it shows, if a reshape has merged or split `axis`

    @classmethod
    def of(cls, node: Node, token_shape: Sequence[int], axis: int) -> "Lazy":
        tokens = torch.arange(math.prod(token_shape), device="cpu").view(token_shape)
        return cls(Storage(node, tokens, axis), tokens, axis)

    @property
    def node(self) -> Node:
        return self.storage.node

    @property
    def rows(self) -> Rows:
        return Rows(self.node, self.tokens.flatten())

    @property
    def width(self) -> int:
        return self.node.sample.shape[1]

    @property
    def ndim(self) -> int:
        return self.tokens.ndim + 1

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.tokens.shape[: self.axis], self.width, *self.tokens.shape[self.axis :]])

    @property
    def owns_storage(self) -> bool:
        return self.tokens is self.storage.tokens and self.axis == self.storage.axis

    def shaped(self, x: Tensor) -> Tensor:
        """Give a result for each token, `[tokens]` or `[tokens, width]`, this tensor's other axes."""
        x = x.view(self.tokens.shape + x.shape[1:])
        return x if x.ndim == self.tokens.ndim else x.movedim(-1, self.axis)


class CannotStaySharded(Exception):
    """The operation needs the whole tensor."""
