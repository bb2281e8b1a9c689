"""Changing a lazy tensor in place, so that its views see the change."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hf_cp_trainer.loss.logits import operations, views
from hf_cp_trainer.loss.logits.evaluate import compute_whole
from hf_cp_trainer.loss.logits.graph import Alias, CannotStaySharded, Constant, Lazy, Map, Rows, Values
from hf_cp_trainer.tensors import upload


def assign(x: Lazy, key: Any, value: Any) -> None:
    parts, place = views.split_key(x, key)
    if not views.is_same_for_all_tokens(parts, place):
        raise CannotStaySharded
    others = (*parts[:place], views.ALL, *parts[place + 1 :])
    chosen = views.rearrange(x, lambda tokens: tokens[others])
    if isinstance(value, Lazy) and _is_view(value, chosen, parts[place]):
        return  # the end of `logits[key] /= 2`
    if not isinstance(value, int | float):
        raise CannotStaySharded
    entries = torch.zeros(x.width, dtype=torch.bool, device="cpu")
    entries[parts[place]] = True
    tokens = x.tokens.unsqueeze(x.axis)[others].flatten()
    target = Lazy(x.storage, tokens, 1)
    store(target, operations.elementwise(torch.masked_fill, target, upload(entries, x.node.sample.device), value))


def _is_view(value: Lazy, x: Lazy, entries: Any) -> bool:
    """Whether `value` is those entries of `x`, in its memory."""
    storage, own = value.storage, views.ALL
    if isinstance(storage, Alias) and storage.source is x.storage and storage.entries is not None:
        own, storage = storage.entries, storage.source
    is_same_memory = storage is x.storage and isinstance(entries, slice) and entries == own
    return is_same_memory and value.axis == x.axis and value.tokens.equal(x.tokens)


def store(x: Lazy, result: Any) -> None:
    """Make `result`, which was computed from `x`, the value of `x` and of the tensors that share its storage."""
    if not isinstance(result, Lazy) or result.shape != x.shape or not isinstance(result.node, Map):
        raise CannotStaySharded
    node, dtype, every = result.node, x.node.sample.dtype, x.storage.tokens.flatten()
    if x.owns_storage:
        x.storage.node = Map(lambda y: y.to(dtype), [result.rows])
        return
    if node.inputs[0].node is not x.node or not all(isinstance(rows.node, Constant) for rows in node.inputs[1:]):
        raise CannotStaySharded
    is_chosen = torch.zeros(len(every), 1, dtype=torch.bool, device="cpu").index_fill_(0, x.rows.tokens, True)

    def where_chosen(chosen: Tensor, old: Tensor, *constants: Tensor) -> Tensor:
        safe = old.where(chosen, old.detach())  # the other tokens get no gradient from it, not even NaN
        return node(safe, *constants).to(dtype).where(chosen, old)

    inputs = [Rows(Values(upload(is_chosen, x.node.sample.device), 1), every), Rows(x.node, every), *node.inputs[1:]]
    x.storage.node = Map(where_chosen, inputs)


def change_whole(x: Lazy, operation: str, change: Callable[[Tensor], Any]) -> None:
    """Compute all that shares the storage of `x`, and let `change` write to the part that is `x`."""
    owner = Lazy(x.storage, x.storage.tokens, x.storage.axis)
    with torch.enable_grad():
        matrix = Values(compute_whole(owner, operation), owner.axis).matrix()
        tokens = upload(x.rows.tokens, matrix.device)
        part = x.shaped(matrix[tokens]).clone(memory_format=torch.contiguous_format)
        shown = part.view(x.folded) if x.folded else part
    change(shown)
    with torch.enable_grad():
        whole = part if x.owns_storage else owner.shaped(matrix.index_copy(0, tokens, Values(part, x.axis).matrix()))
    x.storage.node = Values(whole, owner.axis)
