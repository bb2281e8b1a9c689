"""Operations that only choose or reorder tokens, or move the vocabulary axis.

They compute nothing. Each applies torch's own function to the tensor of token numbers (see `graph.py`), and raises
`CannotStaySharded` for arguments with which it would do more. An *entry* is one place along the vocabulary axis.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.compat.torch import tree_leaves, tree_map_only
from hf_cp_trainer.loss.logits.graph import Alias, CannotStaySharded, Lazy, Map, Selection, Shard
from hf_cp_trainer.loss.logits.operations import elementwise, reduce
from hf_cp_trainer.model.lazy_tensor import TorchFunction, to_host
from hf_cp_trainer.tensors import upload

RESHAPES = frozenset({"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"})
PERMUTES = frozenset({"transpose", "permute", "movedim", "moveaxis", "swapaxes", "swapdims", "t", "T", "mT"})
JOINS = frozenset({"cat", "concat", "concatenate", "stack"})
# The operations along one axis, each with the position of `dim` among its arguments after the tensor.
ALONG_TOKENS = {
    "narrow": 0, "select": 0, "index_select": 0, "unbind": 0, "flip": 0, "split": 1, "split_with_sizes": 1, "chunk": 1,
    "tensor_split": 1, "roll": 1, "repeat_interleave": 1,
}  # fmt: skip
_RETURN_SEVERAL = frozenset({"unbind", "split", "split_with_sizes", "chunk", "tensor_split"})
ALL = slice(None)
MAX_COMBINED_TOKENS = 4  # so many tokens' logits may be combined entry by entry. The head runs once for each.


def rearrange(x: Lazy, operation: Callable[[Tensor], Tensor]) -> Lazy:
    """Apply an operation that moves tokens or axes, and leaves each token's entries together.

    It runs on the token numbers twice, with an axis of length 2 and of length 3 in the place of the vocabulary. The
    axis that differs between the two results is where the vocabulary has gone.
    """
    return _read_result(x, operation(_expand_tokens(x, 2)), operation(_expand_tokens(x, 3)))


def _rearrange_into_several(x: Lazy, operation: Callable[[Tensor], Sequence[Tensor]]) -> tuple[Lazy, ...]:
    """Do as `rearrange` does, for an operation that returns several tensors."""
    results = zip(operation(_expand_tokens(x, 2)), operation(_expand_tokens(x, 3)), strict=True)
    return tuple(_read_result(x, with_two, with_three) for with_two, with_three in results)


def _expand_tokens(x: Lazy, width: int) -> Tensor:
    """Return a view of the token numbers in the shape of `x`, with `width` in the place of the vocabulary's size."""
    return x.tokens.unsqueeze(x.axis).expand(*x.shape[: x.axis], width, *x.shape[x.axis + 1 :])


def _read_result(x: Lazy, with_two: Tensor, with_three: Tensor) -> Lazy:
    """Return the lazy tensor that the two results of `rearrange` describe."""
    (axis,) = (axis for axis in range(with_two.ndim) if with_two.shape[axis] != with_three.shape[axis])
    tokens = with_two.select(axis, 0)
    is_unchanged = axis == x.axis and tokens.shape == x.tokens.shape and tokens.is_set_to(x.tokens)
    return x if is_unchanged else _with_tokens(x, tokens, axis)


def _with_tokens(x: Lazy, tokens: Tensor, axis: int) -> Lazy:
    """Return these tokens of the node of `x`. The result is a view of `x` if they are a view of its tokens.

    So torch's own rules decide what is a view and what is a copy.
    """
    if tokens.untyped_storage().data_ptr() == x.tokens.untyped_storage().data_ptr():
        return Lazy(x.storage, tokens, axis)
    if isinstance(x.node, Shard):  # the head must still find the shard itself
        return Lazy(replace(x.storage), tokens, axis)
    copy = Map(lambda values: values, [Selection(x.node, tokens.flatten())], x.node.prototype)
    return Lazy.of(copy, tokens.shape, axis)


# Shapes


def reshape(function: TorchFunction, x: Lazy, *args: object, **kwargs: object) -> Lazy:
    """Run one of the `RESHAPES`. The result is `folded` if none of its axes is the vocabulary's."""

    def on_meta(lazy: Lazy) -> Tensor:
        return torch.empty(lazy.folded or lazy.shape, device="meta")

    if any(isinstance(argument, torch.dtype) for argument in (*args, *kwargs.values())):
        raise CannotStaySharded
    shape = function(on_meta(x), *tree_map_only(Lazy, on_meta, args), **kwargs).shape
    # The vocabulary's axis has kept its size, and the product of the sizes before it.
    size_before = x.shape[: x.axis].numel()
    axes = [axis for axis, size in enumerate(shape) if size == x.width and shape[:axis].numel() == size_before]
    if not axes:
        return replace(x, folded=shape)
    axis = axes[-1]
    if shape == x.shape and axis == x.axis:
        return replace(x, folded=None)
    return _with_tokens(x, x.tokens.reshape(shape[:axis] + shape[axis + 1 :]), axis)


def contiguous(x: Lazy) -> Lazy:
    """Return `x` if the full tensor would be contiguous, and otherwise a copy."""
    if x.axis == x.ndim - 1 and x.tokens.is_contiguous():
        return x
    return _with_tokens(x, x.tokens.clone(), x.axis)


def alias(x: Lazy, entries: slice | None = None) -> Lazy:
    """Return the view of a slice of the entries, or with `None`, the detached view of all."""
    if isinstance(x.node, Shard):
        raise CannotStaySharded
    return replace(x, storage=Alias(x.storage, entries))


# Choosing and joining tokens


def along_tokens(
    name: str, function: TorchFunction, x: Lazy, *args: object, **kwargs: object
) -> Lazy | tuple[Lazy, ...]:
    """Run one of `ALONG_TOKENS`, on any axis but the vocabulary's."""
    dims = _find_dims(name, args, kwargs)
    if dims is None or any(dim % x.ndim == x.axis for dim in tree_leaves(dims)):
        raise CannotStaySharded
    args, kwargs = to_host((args, kwargs))

    def operation(tokens: Tensor) -> Any:
        return function(tokens, *args, **kwargs)

    if name in _RETURN_SEVERAL:
        return _rearrange_into_several(x, operation)
    return rearrange(x, operation)


def _find_dims(name: str, args: tuple, kwargs: dict[str, object]) -> object:
    """Return the axis or axes along which one of `ALONG_TOKENS` is to run, or `None` if it flattens the tensor."""
    for key in ("dim", "dims"):
        if key in kwargs:
            return kwargs[key]
    if name == "flip":  # all its arguments are axes
        return args
    if len(args) > ALONG_TOKENS[name]:
        return args[ALONG_TOKENS[name]]
    return None if name in ("roll", "repeat_interleave") else 0


def join(function: TorchFunction, parts: Sequence[Lazy], dim: int = 0) -> Lazy:
    """Run `cat` or `stack` on parts of one tensor, or `stack` on a few different tensors."""
    first = parts[0]
    if not all(isinstance(x, Lazy) for x in parts):
        raise CannotStaySharded
    is_stack = function is torch.stack
    is_one_node = all(x.node is first.node for x in parts)
    if is_stack and not is_one_node and len(parts) <= MAX_COMBINED_TOKENS:
        return _stack_different_nodes(parts, dim % (first.ndim + 1))
    if not is_one_node or any(x.axis != first.axis for x in parts):
        raise CannotStaySharded
    if not is_stack and dim % first.ndim == first.axis:
        raise CannotStaySharded

    def join_tokens(expanded_first: Tensor) -> Tensor:
        width = expanded_first.shape[first.axis]
        return function([_expand_tokens(x, width) for x in parts], dim)

    return rearrange(first, join_tokens)


def _stack_different_nodes(parts: Sequence[Lazy], dim: int) -> Lazy:
    """Record `stack` as a chain of `where`s, each of which broadcasts one part to its place along the new axis."""
    if any(x.shape != parts[0].shape for x in parts):
        raise CannotStaySharded
    stacked, *others = (rearrange(x, lambda tokens: tokens.unsqueeze(dim)) for x in parts)
    places = _arange_along(dim, len(parts), stacked.ndim, stacked.device)
    for place, x in enumerate(others, start=1):
        stacked = elementwise(torch.where, places == place, x, stacked)
    return stacked


def reduce_few_tokens(name: str, function: TorchFunction, x: Lazy, *args: object, **kwargs: object) -> Lazy | None:
    """Record the reduction of a short axis of tokens, as in the mixture `logsumexp(stack([student, teacher]), 0)`.

    Return `None` for any other reduction.
    """
    arguments = [*args, *kwargs.values()]
    if name not in ("sum", "mean", "logsumexp", "amax", "amin") or len(arguments) != 1:
        return None
    (dim,) = arguments
    if type(dim) is not int or dim % x.ndim == x.axis or not 0 < x.shape[dim] <= MAX_COMBINED_TOKENS:
        return None
    parts = _rearrange_into_several(x, lambda tokens: tokens.unbind(dim))
    return elementwise(lambda *values: function(torch.stack(values), 0), *parts)


def pad(x: Lazy, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Lazy:
    """Record `F.pad` with tokens of a constant. Each repeats an existing token, and is then filled with the value."""
    start = 2 * (x.ndim - 1 - x.axis)  # `pad` has two sizes for each axis, from the last
    if mode != "constant" or any(pad[start : start + 2]) or not x.tokens.numel():
        raise CannotStaySharded
    tokens = F.pad(x.tokens, [*pad[:start], *pad[start + 2 :]], value=-1)
    is_added = tokens < 0
    padded = replace(x, tokens=tokens.where(~is_added, x.tokens.max()))
    return elementwise(torch.masked_fill, padded, upload(is_added, x.device).unsqueeze(x.axis), value or 0)


def masked_select(x: Lazy, mask: object) -> Lazy:
    """Run `masked_select` with a mask that is broadcast along the vocabulary. The flat result is `folded`."""
    if not isinstance(mask, Tensor) or x.axis != x.ndim - 1:
        raise CannotStaySharded
    expanded = mask.expand(x.shape)
    if expanded.stride(-1) != 0:
        raise CannotStaySharded
    chosen = _with_tokens(x, x.tokens[expanded[..., 0].cpu()], axis=1)
    return replace(chosen, folded=torch.Size([chosen.shape.numel()]))


# Indexing


@dataclass(frozen=True)
class Index:
    """The key of `x[key]`, spelled out for all axes.

    Args:
        parts: Without `...`, and with lists as host tensors.
        position: Which of the parts indexes the vocabulary axis.
    """

    parts: tuple
    position: int

    @classmethod
    def parse(cls, x: Lazy, key: object) -> "Index":
        """Spell out a key for `x`. Raise `CannotStaySharded` if a part of it is a lazy tensor or a Python boolean."""
        given = key if isinstance(key, tuple) else (key,)
        if any(isinstance(part, bool | Lazy) for part in tree_leaves(given)):
            raise CannotStaySharded
        parts = [torch.as_tensor(part) if isinstance(part, list | range | np.ndarray) else part for part in given]
        # A copy of an expanded mask over all axes would be as large as the logits.
        parts = [part if _is_mask_of_all_axes(part, x) else to_host(part) for part in parts]
        missing_parts = [ALL] * (x.ndim - sum(map(_count_indexed_axes, parts)))
        ellipsis = next((position for position, part in enumerate(parts) if part is Ellipsis), len(parts))
        parts[ellipsis : ellipsis + 1] = missing_parts
        axes_so_far = accumulate(map(_count_indexed_axes, parts))
        return cls(tuple(parts), next(position for position, count in enumerate(axes_so_far) if count > x.axis))

    @property
    def entries(self) -> Any:
        """The part for the vocabulary axis: a slice, an integer or a tensor."""
        return self.parts[self.position]

    @property
    def token_parts(self) -> tuple:
        """The key that chooses the same tokens, and all their entries."""
        return (*self.parts[: self.position], ALL, *self.parts[self.position + 1 :])

    @property
    def tensor_parts(self) -> list[Tensor]:
        return [part for part in self.parts if isinstance(part, Tensor)]

    @property
    def is_same_for_all_tokens(self) -> bool:
        """Whether it chooses one list of entries for all its tokens, and so keeps the vocabulary axis."""
        if isinstance(self.entries, Tensor):  # it would be paired with any other tensor in the key
            return self.entries.ndim == 1 and len(self.tensor_parts) == 1
        return isinstance(self.entries, slice)


def get_item(x: Lazy, key: object) -> Lazy | Tensor:
    """Run `x[key]`. The result is an ordinary tensor if the key removes the vocabulary axis."""
    index = Index.parse(x, key)
    entries = index.entries
    if _is_mask_of_all_axes(entries, x):
        return masked_select(x, key)
    if not index.is_same_for_all_tokens:
        picked = _pick_entries(x, index)
        would_be_view = not index.tensor_parts
        return x.storage.watch_copy(picked) if would_be_view else picked
    if not isinstance(entries, slice):
        x = elementwise(lambda values: values[:, entries], x)
    elif range(x.width)[entries] != range(x.width):
        x = alias(x, entries)
    return rearrange(x, lambda tokens: tokens[index.token_parts])


def _pick_entries(x: Lazy, index: Index) -> Tensor:
    """Evaluate single entries, as in `log_probs[arange(n), labels]`, as a `gather`."""
    if isinstance(x.node, Shard):
        raise CannotStaySharded
    # The key is applied to each element's token number and to its entry number, which take no memory when expanded.
    tokens = _expand_tokens(x, x.width)[index.parts]
    entries = _arange_along(x.axis, x.width, x.ndim, torch.device("cpu")).expand(x.shape)[index.parts]
    # If the last axis of the result stays within a token, the head runs once for all those entries.
    is_one_token_along_last_axis = tokens.ndim > 0 and tokens.numel() > 0 and bool((tokens == tokens[..., :1]).all())
    entries_per_token = tokens.shape[-1] if is_one_token_along_last_axis else 1
    chosen = Lazy(x.storage, tokens.reshape(-1, entries_per_token)[:, 0], axis=1)
    gather_index = upload(entries.reshape(-1, entries_per_token), x.device)
    return reduce("gather", torch.gather, chosen, 1, gather_index).reshape(tokens.shape)


def _count_indexed_axes(part: object) -> int:
    """Return how many of a tensor's axes one part of a key uses up."""
    if isinstance(part, Tensor) and part.dtype == torch.bool:
        return part.ndim
    return 0 if part is None or part is Ellipsis else 1


def _is_mask_of_all_axes(part: object, x: Lazy) -> bool:
    return x.ndim > 1 and _count_indexed_axes(part) == x.ndim


def _arange_along(axis: int, size: int, ndim: int, device: torch.device) -> Tensor:
    """Return `arange(size)` in a shape that broadcasts along `axis` of a tensor with `ndim` axes."""
    axes_after = ndim - 1 - axis
    return torch.arange(size, device=device).view(-1, *[1] * axes_after)
