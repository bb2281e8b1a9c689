"""The base of the tensors that a model's code gets in place of ones that are too large for a rank.

A lazy tensor has the shape, dtype and device of the full tensor, but holds no values. Its class intercepts torch's
functions with `__torch_function__`, and treats each call in one of three ways:

    x.shape, x.dtype    Metadata is answered directly.
    x[:, 1:]            An operation that the class knows is recorded, and gives another lazy tensor.
    x.sort()            For any other, every rank gathers the full tensor. That is exact, but takes its memory.

There are two kinds: the embeddings that enter the decoder (`media/lazy_embeddings.py`), and the hidden states and
logits that leave it (`loss/logits/`). An indexer's scores (`layers/sparse/head_scores.py`) are lazy in the same way,
but a rank computes them alone.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from hf_cp_trainer.compat.torch import tree_leaves, tree_map_only

T = TypeVar("T")
TorchFunction = Callable[..., Any]  # a function or a method of torch, or the getter of a tensor's property

# These methods read only the shape or the dtype of their second argument, as in `mask.expand_as(lazy)`.
READS_METADATA_OF_OTHER = frozenset({"expand_as", "view_as", "reshape_as", "type_as", "to"})


class LazyTensor(Tensor):
    """A tensor without values, which the ranks of a CP group can compute together if an operation needs them."""

    def gathered(self, operation: str) -> Tensor:
        """Return the full, ordinary tensor. Every rank of the CP group must call it.

        Args:
            operation: The name of what needs the values, for the warning.
        """
        raise NotImplementedError

    @classmethod
    def gather_all(cls, values: T, operation: str) -> T:
        """Gather each tensor of this class in nested containers. If there is none, return the same object."""
        if not any(isinstance(x, cls) for x in tree_leaves(values)):
            return values
        return tree_map_only(cls, lambda x: x.gathered(operation), values)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(size={tuple(self.shape)}, dtype={self.dtype})"


def is_property(function: TorchFunction) -> bool:
    """Whether `__torch_function__` was called for an attribute, such as `x.shape`."""
    return function.__name__ == "__get__"


def operation_name(function: TorchFunction) -> str:
    """Return the name of the function, method or property for which `__torch_function__` was called."""
    if not is_property(function):
        return function.__name__
    descriptor = getattr(function, "__self__", None)
    return getattr(descriptor, "__name__", "")


def to_host(values: T) -> T:
    """Move each tensor in nested containers to the host, where lazy tensors keep their indices."""
    return tree_map_only(Tensor, Tensor.cpu, values)
