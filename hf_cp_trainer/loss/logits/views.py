"""Operations that only choose or reorder tokens, or move the vocabulary axis."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.compat.torch import tree_leaves, tree_map_only
from hf_cp_trainer.loss.logits.graph import Alias, CannotStaySharded, Lazy, Map, Rows, Shard
from hf_cp_trainer.loss.logits.operations import elementwise, reduce
from hf_cp_trainer.tensors import upload

RESHAPES = frozenset({"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"})
PERMUTES = frozenset({"transpose", "permute", "movedim", "moveaxis", "swapaxes", "swapdims", "t", "T", "mT"})
# The place of `dim` among the arguments after the tensor.
ALONG_TOKENS = {
    "narrow": 0, "select": 0, "index_select": 0, "unbind": 0, "flip": 0, "split": 1, "split_with_sizes": 1, "chunk": 1,
    "tensor_split": 1, "roll": 1, "repeat_interleave": 1,
}  # fmt: skip
ALL = slice(None)
FEW = 4  # the tokens whose logits may be combined entry by entry


def reshape(function: Callable[..., Any], x: Lazy, *args: Any, **kwargs: Any) -> Lazy:
    def meta(y: Lazy) -> Tensor:
        return torch.empty(y.folded or y.shape, device="meta")

    if any(isinstance(y, torch.dtype) for y in (*args, *kwargs.values())):
        raise CannotStaySharded
    shape = function(meta(x), *tree_map_only(Lazy, meta, args), **kwargs).shape
    before = x.shape[: x.axis].numel()
    axes = [axis for axis, size in enumerate(shape) if size == x.width and shape[:axis].numel() == before]
    if not axes:
        return replace(x, folded=shape)
    if shape == x.shape and axes[-1] == x.axis:
        return replace(x, folded=None)
    return _derived(x, x.tokens.reshape(shape[: axes[-1]] + shape[axes[-1] + 1 :]), axes[-1])


def contiguous(x: Lazy) -> Lazy:
    return x if x.axis == x.ndim - 1 and x.tokens.is_contiguous() else _derived(x, x.tokens.clone(), x.axis)


def rearrange(x: Lazy, operation: Callable[[Tensor], Any]) -> Any:
    """Apply it to the tokens' numbers, with a short axis in place of the vocabulary, and see where that axis goes."""

    def tried(width: int) -> Any:
        return operation(x.tokens.unsqueeze(x.axis).expand(*x.shape[: x.axis], width, *x.shape[x.axis + 1 :]))

    def read(two: Tensor, three: Tensor) -> Lazy:
        (axis,) = (axis for axis in range(two.ndim) if two.shape[axis] != three.shape[axis])
        tokens = two.select(axis, 0)
        is_same = axis == x.axis and tokens.shape == x.tokens.shape and tokens.is_set_to(x.tokens)
        return x if is_same else _derived(x, tokens, axis)

    two, three = tried(2), tried(3)
    return read(two, three) if isinstance(two, Tensor) else tuple(map(read, two, three))


def along_tokens(name: str, function: Callable[..., Any], x: Lazy, *args: Any, **kwargs: Any) -> Any:
    place = ALONG_TOKENS[name]
    default = None if name in ("roll", "repeat_interleave") else 0
    dims = kwargs.get("dim", kwargs.get("dims", args if name == "flip" else args[place : place + 1] or default))
    if dims is None or any(dim % x.ndim == x.axis for dim in tree_leaves(dims)):
        raise CannotStaySharded
    args, kwargs = _on_host((args, kwargs))
    return rearrange(x, lambda tokens: function(tokens, *args, **kwargs))


def concatenate(function: Callable[..., Any], parts: Sequence[Any], dim: int = 0) -> Lazy:
    """`cat` and `stack` of parts of one tensor, and `stack` of a few tensors."""
    first = parts[0]
    if not all(isinstance(x, Lazy) for x in parts):
        raise CannotStaySharded
    if function is torch.stack and len(parts) <= FEW and any(x.node is not first.node for x in parts):
        return _stack(parts, dim % (first.ndim + 1))
    if not all(x.node is first.node and x.axis == first.axis for x in parts):
        raise CannotStaySharded
    if function is not torch.stack and dim % first.ndim == first.axis:
        raise CannotStaySharded

    def joined(like: Tensor) -> Tensor:
        sizes = [like.shape[first.axis] if axis == first.axis else -1 for axis in range(first.ndim)]
        return function([x.tokens.unsqueeze(x.axis).expand(sizes) for x in parts], dim)

    return rearrange(first, joined)


def _stack(parts: Sequence[Lazy], dim: int) -> Lazy:
    if any(x.shape != parts[0].shape for x in parts):
        raise CannotStaySharded
    stacked, *others = (rearrange(x, lambda tokens: tokens.unsqueeze(dim)) for x in parts)
    numbers = torch.arange(len(parts), device=stacked.node.sample.device).view(-1, *[1] * (stacked.ndim - 1 - dim))
    for number, x in enumerate(others, 1):
        stacked = elementwise(torch.where, numbers == number, x, stacked)
    return stacked


def reduce_few_tokens(name: str, function: Callable[..., Any], x: Lazy, *args: Any, **kwargs: Any) -> Lazy | None:
    """Reduce a short axis, as in a mixture `logsumexp(stack([student, teacher]), 0)`. Return `None` for any other."""
    dims = [*args, *kwargs.values()]
    if name not in ("sum", "mean", "logsumexp", "amax", "amin") or len(dims) != 1 or type(dims[0]) is not int:
        return None
    if dims[0] % x.ndim == x.axis or not 0 < x.shape[dims[0]] <= FEW:
        return None
    parts = rearrange(x, lambda tokens: tokens.unbind(dims[0]))
    return elementwise(lambda *rows: function(torch.stack(rows), 0), *parts)


def pad(x: Lazy, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Lazy:
    at = 2 * (x.ndim - 1 - x.axis)
    if mode != "constant" or any(pad[at : at + 2]) or not x.tokens.numel():
        raise CannotStaySharded
    tokens = F.pad(x.tokens, [*pad[:at], *pad[at + 2 :]], value=-1)
    is_added = upload(tokens < 0, x.node.sample.device).unsqueeze(x.axis)
    return elementwise(
        torch.masked_fill, replace(x, tokens=tokens.where(tokens >= 0, x.tokens.max())), is_added, value or 0
    )


def masked_select(x: Any, mask: Any) -> Lazy:
    """With a mask that is the same along the vocabulary."""
    if not (isinstance(x, Lazy) and isinstance(mask, Tensor)) or x.axis != x.ndim - 1:
        raise CannotStaySharded
    mask = mask.expand(x.shape)
    if mask.stride(-1):
        raise CannotStaySharded
    chosen = _derived(x, x.tokens[mask[..., 0].cpu()], 1)
    return replace(chosen, folded=torch.Size([chosen.shape.numel()]))


def index(x: Lazy, key: Any) -> Any:
    parts, place = split_key(x, key)
    part, others = parts[place], (*parts[:place], ALL, *parts[place + 1 :])
    if isinstance(part, Tensor) and part.dtype == torch.bool and part.ndim == x.ndim > 1:
        return masked_select(x, key)
    if not is_same_for_all_tokens(parts, place):
        is_view = not any(isinstance(part, Tensor) for part in parts)
        return x.storage.watch(_pick(x, parts)) if is_view else _pick(x, parts)
    if not isinstance(part, slice):
        x = elementwise(lambda y: y[:, part], x)
    elif range(x.width)[part] != range(x.width):
        x = alias(x, part)
    return rearrange(x, lambda tokens: tokens[others])


def alias(x: Lazy, entries: slice | None = None) -> Lazy:
    if isinstance(x.node, Shard):
        raise CannotStaySharded
    return replace(x, storage=Alias(x.storage, entries))


def split_key(x: Lazy, key: Any) -> tuple[tuple, int]:
    """Return an index as a tuple that covers every axis, on the host, and the place in it of the vocabulary's part."""
    given = key if isinstance(key, tuple) else (key,)
    if any(isinstance(part, bool | Lazy) for part in tree_leaves(given)):
        raise CannotStaySharded
    parts = [torch.as_tensor(part) if isinstance(part, list | range | np.ndarray) else part for part in given]
    parts = [part if _covers(part) == x.ndim > 1 else _on_host(part) for part in parts]
    rest = [ALL] * (x.ndim - sum(map(_covers, parts)))
    dots = next((i for i, part in enumerate(parts) if part is Ellipsis), len(parts))
    parts[dots : dots + 1] = rest
    ends = accumulate(map(_covers, parts))
    return tuple(parts), next(i for i, end in enumerate(ends) if end > x.axis)


def is_same_for_all_tokens(parts: tuple, place: int) -> bool:
    """Whether the index chooses one list of the vocabulary's entries, whichever tokens it chooses."""
    part, tensors = parts[place], sum(isinstance(part, Tensor) for part in parts)
    return isinstance(part, slice) or (isinstance(part, Tensor) and part.ndim == 1 and tensors == 1)


def _covers(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype == torch.bool:
        return part.ndim
    return int(part is not None and part is not Ellipsis)


def _pick(x: Lazy, parts: tuple) -> Tensor:
    """Single entries, as in `log_probs[arange(n), labels]`."""
    if isinstance(x.node, Shard):
        raise CannotStaySharded
    entries = torch.arange(x.width, device="cpu").view(-1, *[1] * (x.ndim - 1 - x.axis))
    tokens, entries = (y.expand(x.shape)[parts] for y in (x.tokens.unsqueeze(x.axis), entries))
    each = tokens.shape[-1] if tokens.ndim and tokens.numel() and (tokens == tokens[..., :1]).all() else 1
    chosen = Lazy(x.storage, tokens.reshape(-1, each)[:, 0], 1)
    at = upload(entries.reshape(-1, each), x.node.sample.device)
    return reduce("gather", torch.gather, chosen, 1, at).reshape(tokens.shape)


def _derived(x: Lazy, tokens: Tensor, axis: int) -> Lazy:
    """A view of `x` if `tokens` is a view of its tokens, and else a copy."""
    if tokens.untyped_storage().data_ptr() == x.tokens.untyped_storage().data_ptr():
        return Lazy(x.storage, tokens, axis)
    if isinstance(x.node, Shard):
        return Lazy(replace(x.storage), tokens, axis)
    return Lazy.of(Map(lambda y: y, [Rows(x.node, tokens.flatten())], x.node.sample), tokens.shape, axis)


def _on_host(values: Any) -> Any:
    return tree_map_only(Tensor, Tensor.cpu, values)
