"""Changing a lazy tensor in place, so that its views see the change.

`x.mul_(2)` is recorded as `x * 2`, and that node then replaces the one in the storage. If `x` is a view of only some
tokens, the new node applies the operation to those tokens of the storage, and leaves the others as they are.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hf_cp_trainer.loss.logits import operations, views
from hf_cp_trainer.loss.logits.evaluate import compute_full
from hf_cp_trainer.loss.logits.graph import Alias, CannotStaySharded, Constant, Lazy, Map, Replicated, Selection
from hf_cp_trainer.tensors import upload


def assign(x: Lazy, key: object, value: object) -> None:
    """Record `x[key] = value`, for a number that goes to the same entries of each chosen token."""
    index = views.Index.parse(x, key)
    if not index.is_same_for_all_tokens:
        raise CannotStaySharded
    chosen = views.rearrange(x, lambda tokens: tokens[index.token_parts])
    if isinstance(value, Lazy) and _is_view_of(value, chosen, index.entries):
        return  # `logits[key] /= 2` has already changed the view, and now assigns it to itself
    if not isinstance(value, int | float):
        raise CannotStaySharded
    is_assigned = torch.zeros(x.width, dtype=torch.bool, device="cpu")
    is_assigned[index.entries] = True
    tokens = x.tokens.unsqueeze(x.axis)[index.token_parts].flatten()
    target = Lazy(x.storage, tokens, axis=1)
    store(target, operations.elementwise(torch.masked_fill, target, upload(is_assigned, x.device), value))


def _is_view_of(value: Lazy, x: Lazy, entries: object) -> bool:
    """Whether `value` is these entries of `x`, in the same storage."""
    storage = value.storage
    value_entries = views.ALL
    if isinstance(storage, Alias) and storage.source is x.storage and storage.entries is not None:
        value_entries = storage.entries
        storage = storage.source
    has_same_entries = storage is x.storage and isinstance(entries, slice) and entries == value_entries
    return has_same_entries and value.axis == x.axis and value.tokens.equal(x.tokens)


def store(x: Lazy, result: object) -> None:
    """Make `result`, which was computed from `x`, the value of `x` and of the tensors that share its storage."""
    if not isinstance(result, Lazy) or result.shape != x.shape or not isinstance(result.node, Map):
        raise CannotStaySharded
    dtype = x.node.prototype.dtype
    if x.owns_storage:
        x.storage.node = Map(lambda values: values.to(dtype), [result.selection])
        return

    # The operation will run on all the storage's tokens, so its other inputs must not be specific to those of `x`.
    operation = result.node
    first_input, *other_inputs = operation.inputs
    if first_input.node is not x.node or not all(isinstance(other.node, Constant) for other in other_inputs):
        raise CannotStaySharded
    all_tokens = x.storage.tokens.flatten()
    is_chosen = torch.zeros(len(all_tokens), 1, dtype=torch.bool, device="cpu").index_fill_(0, x.selection.tokens, True)

    def apply_where_chosen(is_chosen: Tensor, old: Tensor, *constants: Tensor) -> Tensor:
        guarded = old.where(is_chosen, old.detach())  # the other tokens get no gradient from it, not even NaN
        return operation(guarded, *constants).to(dtype).where(is_chosen, old)

    mask = Replicated(upload(is_chosen, x.device), axis=1)
    inputs = [Selection(mask, all_tokens), Selection(x.node, all_tokens), *other_inputs]
    x.storage.node = Map(apply_where_chosen, inputs)


def change_full(x: Lazy, operation: str, change: Callable[[Tensor], object]) -> None:
    """Make a change that cannot be recorded: compute all of the storage in full, and write to the part that is `x`.

    Args:
        x: The tensor to change. Its storage holds an ordinary tensor afterwards.
        operation: The name of the change, for the warning.
        change: Changes an ordinary tensor in place.
    """
    owner = Lazy(x.storage, x.storage.tokens, x.storage.axis)
    with torch.enable_grad():
        matrix = Replicated(compute_full(owner, operation), owner.axis).matrix()
        tokens = upload(x.selection.tokens, matrix.device)
        part = x.unflatten(matrix[tokens]).clone(memory_format=torch.contiguous_format)
        visible_part = part.view(x.folded) if x.folded else part
    change(visible_part)
    with torch.enable_grad():
        if x.owns_storage:
            full = part
        else:
            full = owner.unflatten(matrix.index_copy(0, tokens, Replicated(part, x.axis).matrix()))
    x.storage.node = Replicated(full, owner.axis)
