"""The record of what has been done to the decoder's output.

A *node* stands for a `[tokens, width]` matrix that need not exist. The leaves are the ranks' hidden states (`Shard`)
and ordinary tensors (`Replicated`, `Constant`). A `Map` is a function of other nodes that treats each token alone.

The tensor that a loss sees is a `Lazy`: a view of a node. It holds a host tensor with the node's number for each of
its tokens, and the place of the axis along the node's width, which for logits is the vocabulary:

    logits                      [2, 3, vocabulary]    tokens [[0, 1, 2], [3, 4, 5]]    axis 2
    logits[:, 1:]               [2, 2, vocabulary]    tokens [[1, 2], [4, 5]]          axis 2
    logits.transpose(1, 2)      [2, vocabulary, 3]    tokens [[0, 1, 2], [3, 4, 5]]    axis 1

Nodes never change. A change in place makes a new node, and puts it in the `Storage` that all the views share.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hf_cp_trainer.compat.torch import tensor_version, tree_map_only
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.layers.context import ShardContext

if TYPE_CHECKING:
    from hf_cp_trainer.loss.logits.backward import Junction
    from hf_cp_trainer.loss.logits.forecast import Forecast

_SERIALS = itertools.count()


class CannotStaySharded(Exception):
    """An operation cannot be recorded, and needs the full tensor."""


class Node:
    """A `[tokens, width]` matrix in the graph.

    Attributes:
        context: That of a `Shard` on which it depends, if there is one.
        prototype: A `[0, width]` tensor with the node's dtype, which requires a gradient if the node does. Running an
            operation on prototypes shows what it would return, at no cost.
        has_readers: Whether another node or a result has been computed from it.
        serial: Numbers the nodes in the order in which they were made.
        junctions: Those of which it is the newest node, by their nodes' serials and their parameters' ids.
    """

    context: ShardContext | None = None
    prototype: Tensor
    has_readers = False

    def __init__(self) -> None:
        self.serial = next(_SERIALS)
        self.junctions: dict[Hashable, Junction] = {}

    @property
    def is_sharded(self) -> bool:
        """Whether it depends on hidden states that only some ranks have."""
        return self.context is not None


class Shard(Node):
    """The hidden states of one call of the decoder. A token's number is its index in the flattened batch.

    Args:
        context: The call's.
        local: This rank's `[batch, local_length, hidden]`.
        vocabulary: The size of the model's head.
        on_read: Called before any use but the model's own loss.
        forecast: What is expected of the call's logits.
    """

    context: ShardContext

    def __init__(
        self, context: ShardContext, local: Tensor, vocabulary: int, on_read: Callable[[], None], forecast: "Forecast"
    ) -> None:
        super().__init__()
        self.context = context
        self.local = local
        self.vocabulary = vocabulary
        self.on_read = on_read
        self.forecast = forecast
        self.prototype = local.new_empty(0, local.shape[-1], requires_grad=local.requires_grad)

    def with_local(self, local: Tensor) -> "Shard":
        """Return the node for other values of the same tokens."""
        return Shard(self.context, local, self.vocabulary, self.on_read, self.forecast)

    def slots(self, tokens: Tensor) -> Tensor:
        """Return each token's slot in the plan's layout."""
        return self.context.plan.batch_slots[tokens]

    def ranks_of(self, tokens: Tensor) -> Tensor:
        """Return the rank that holds each token."""
        return self.context.plan.layout.rank_of(self.slots(tokens))


class Replicated(Node):
    """An ordinary tensor that every rank has, with values for each token, such as labels or a mask.

    Args:
        tensor: It is not copied.
        axis: The one along the node's width. The others number the tokens.
    """

    def __init__(self, tensor: Tensor, axis: int) -> None:
        super().__init__()
        self.tensor = tensor
        self.axis = axis
        self.version = None if tensor.is_inference() else tensor_version(tensor)
        self.prototype = tensor.new_empty(0, tensor.shape[axis], requires_grad=tensor.requires_grad)

    def matrix(self) -> Tensor:
        """Return the tensor as `[tokens, width]`. Raise if it no longer has the values that were recorded."""
        if self.version is not None and self.version != tensor_version(self.tensor):
            raise UnsupportedError(
                "A tensor was combined with the logits, and then changed in place before the loss or its gradient was "
                "computed. Change a copy of it instead."
            )
        return self.tensor.movedim(self.axis, -1).reshape(-1, self.prototype.shape[1])


class Constant(Node):
    """A tensor that is the same for every token, such as a temperature. It has any shape, and is its own prototype."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.tensor = tensor.clone()  # FSDP2 may free a weight before it is needed
        self.prototype = self.tensor


@dataclass(frozen=True, eq=False)
class Selection:
    """Some tokens of a node, in some order.

    Args:
        node: Where they are from.
        tokens: Their numbers in it, flat and on the host.
    """

    node: Node
    tokens: Tensor

    @classmethod
    def of_constant(cls, constant: Constant) -> "Selection":
        """Return the input of a `Map` for a constant, which has no tokens to choose from."""
        return cls(constant, torch.empty(0, device="cpu"))


class Map(Node):
    """A function that treats each token alone. It will run with the autograd and autocast settings of its recording.

    Args:
        function: From the inputs' matrices, for any number of tokens, to this node's. A node that is evaluated at once
            may also give `[tokens]`, or several tensors as `topk` does.
        inputs: Token i of this node is computed from token i of each selection.
        prototype: By default, what the function returns for the inputs' prototypes.
    """

    def __init__(
        self, function: Callable[..., Any], inputs: Sequence[Selection], prototype: Tensor | None = None
    ) -> None:
        super().__init__()
        self.function = function
        self.inputs = inputs
        nodes = [selection.node for selection in inputs]
        for node in nodes:
            node.has_readers = True
        self.context = next((node.context for node in nodes if node.is_sharded), None)

        self._device_type = nodes[0].prototype.device.type
        self._autocast_dtype = torch.get_autocast_dtype(self._device_type)
        self._autocast_enabled = torch.is_autocast_enabled(self._device_type)
        self._grad_enabled = torch.is_grad_enabled()
        if prototype is None:
            prototype = function(*(node.prototype for node in nodes))
        self.prototype = tree_map_only(Tensor, as_leaf, prototype)

    def __call__(self, *values: Tensor) -> Tensor:
        with (
            torch.set_grad_enabled(self._grad_enabled and torch.is_grad_enabled()),
            torch.autocast(self._device_type, self._autocast_dtype, self._autocast_enabled),
        ):
            return self.function(*values)


class Projection(Map):
    """The map from hidden states to logits. Its inputs are shards and constants, and the hidden states come first."""

    @property
    def shard(self) -> Shard:
        shard = self.inputs[0].node
        assert isinstance(shard, Shard)
        return shard

    @property
    def num_tokens(self) -> int:
        return len(self.inputs[0].tokens)

    def shard_tokens(self, tokens: Tensor) -> Tensor:
        """Return the shard's numbers for some of this node's tokens."""
        return self.inputs[0].tokens[tokens]

    def slots(self, tokens: Tensor) -> Tensor:
        """Return the slots of some tokens' hidden states. Tokens with the same slot have the same logits."""
        return self.shard.slots(self.shard_tokens(tokens))


def whole_value(leaf: Node) -> Tensor:
    """Return all that this rank has of a leaf."""
    if isinstance(leaf, Shard):
        return leaf.local
    return leaf.matrix() if isinstance(leaf, Replicated) else leaf.prototype


def as_leaf(x: Tensor) -> Tensor:
    """Detach a tensor from autograd's graph, and keep whether it requires a gradient."""
    return x.detach().requires_grad_(x.requires_grad)


@dataclass(eq=False)
class Storage:
    """What a lazy tensor and its views share, so that a change in place reaches them all.

    Args:
        node: The current values.
        tokens: Those of the tensor that owns the storage: 0, 1, 2 and so on, in its shape.
        axis: That tensor's axis along the width.
        copies: The ordinary tensors that were returned where torch would return a view, with their version counters.
    """

    node: Node
    tokens: Tensor
    axis: int
    copies: list[tuple[Tensor, int]] = field(default_factory=list)

    def watch_copy(self, copy: Tensor) -> Tensor:
        """Note and return an ordinary tensor that stands for a view. A change to it could not reach this storage."""
        if not copy.is_inference():
            self.copies.append((copy, tensor_version(copy)))
        return copy

    def check_copies(self, written_back: object = None) -> None:
        """Raise if a watched copy has been changed in place, unless it is the one that is being written back."""
        self.copies[:] = [(copy, version) for copy, version in self.copies if copy is not written_back]
        if any(tensor_version(copy) != version for copy, version in self.copies):
            raise UnsupportedError(
                "A part of the sharded logits was changed in place, and the logits would not show it. Assign to them "
                "instead, as in `logits[..., 3] += 1`, or set `shard_logits=False`."
            )


class Alias(Storage):
    """The storage of a view that has other values than its source, such as `logits[..., :100]` or `logits.data`.

    It has no node of its own. Reading `node` derives one from the source's current node, and setting it writes through.

    Args:
        source: The storage that it is a view of.
        entries: The slice of the vocabulary that it shows. With `None` it shows all of it, detached.
    """

    def __init__(self, source: Storage, entries: slice | None) -> None:
        self.source = source
        self.entries = entries
        self.tokens = source.tokens
        self.axis = source.axis
        self.copies = source.copies
        self._grad_enabled = torch.is_grad_enabled()
        self._derived: Map | None = None

    @property
    def node(self) -> Node:
        if self._derived is None or self._derived.inputs[0].node is not self.source.node:
            read = Tensor.detach if self.entries is None else itemgetter((slice(None), self.entries))
            with torch.set_grad_enabled(self._grad_enabled):
                self._derived = Map(read, [Selection(self.source.node, self.tokens.flatten())])
        return self._derived

    @node.setter
    def node(self, changed: Node) -> None:
        inputs = [Selection(node, self.tokens.flatten()) for node in (self.source.node, changed)]
        with torch.enable_grad():
            self.source.node = Map(partial(_overwrite, self.entries), inputs)


def _overwrite(entries: slice | None, old: Tensor, new: Tensor) -> Tensor:
    """Return `old` with `new` in these entries. With `None`, all values change and the gradient does not."""
    result = old.clone()
    target = result.data if entries is None else result[:, entries]
    target.copy_(new)
    return result


@dataclass(frozen=True, eq=False)
class Lazy:
    """A tensor that has not been computed, as a view of a node.

    Args:
        storage: Holds the node.
        tokens: On the host: the node's number for each token. Its shape is the tensor's without `axis`.
        axis: The tensor's axis that runs along the node's width.
        folded: The shape that the loss sees, if a reshape has merged that axis with others or split it. Only another
            reshape can then keep the tensor sharded, as in `logits.view(-1).view(-1, vocabulary)`.
    """

    storage: Storage
    tokens: Tensor
    axis: int
    folded: torch.Size | None = None

    @classmethod
    def of(cls, node: Node, token_shape: Sequence[int], axis: int) -> "Lazy":
        """Return a tensor with a storage of its own, which has all of a node's tokens in order."""
        tokens = number_tokens(token_shape)
        return cls(Storage(node, tokens, axis), tokens, axis)

    @property
    def node(self) -> Node:
        return self.storage.node

    @property
    def selection(self) -> Selection:
        """Its tokens, as the input of a `Map`."""
        return Selection(self.node, self.tokens.flatten())

    @property
    def width(self) -> int:
        return self.node.prototype.shape[1]

    @property
    def device(self) -> torch.device:
        return self.node.prototype.device

    @property
    def ndim(self) -> int:
        return self.tokens.ndim + 1

    @property
    def shape(self) -> torch.Size:
        """The shape with the width on `axis`, even if the tensor is `folded`."""
        return torch.Size([*self.tokens.shape[: self.axis], self.width, *self.tokens.shape[self.axis :]])

    @property
    def owns_storage(self) -> bool:
        """Whether it has all of its storage's tokens and axes, in their order."""
        return self.tokens is self.storage.tokens and self.axis == self.storage.axis

    def unflatten(self, x: Tensor) -> Tensor:
        """Give a result for each token, `[tokens]` or `[tokens, width]`, the arrangement of this tensor's axes."""
        x = x.view(self.tokens.shape + x.shape[1:])
        return x if x.ndim == self.tokens.ndim else x.movedim(-1, self.axis)


def number_tokens(shape: Sequence[int]) -> Tensor:
    """Return 0, 1, 2 and so on in this shape, on the host."""
    return torch.arange(math.prod(shape), device="cpu").view(shape)
