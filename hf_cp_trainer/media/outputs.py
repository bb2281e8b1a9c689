"""A tower's output as a tree of tensors with rows, whatever class it has."""

from collections.abc import Callable, Container, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from hf_cp_trainer.model.families import Items

BY_LAYER = ("deepstack_features", "hidden_states")  # any other sequence in an output has an entry for each item


def map_rows(function: Callable[..., Any], outputs: Sequence[Any], fields: Container[str]) -> Any:
    """Return one output, with `function` of the outputs' tensors, or tuples of entries, in each of its `fields`."""
    first = outputs[0]
    if not isinstance(first, Mapping):
        return None if first is None else function(*outputs)
    result: Any = {} if type(first) is dict else type(first)()
    for name, value in first.items():
        if name in fields and value is not None:
            values = [output[name] for output in outputs]
            if name in BY_LAYER and not isinstance(value, Tensor):
                result[name] = type(value)(map_rows(function, layer, ()) for layer in zip(*values, strict=True))
            else:
                result[name] = function(*values)
    return result


def joined(*parts: Any) -> Any:
    """The rows of several runs of items."""
    if isinstance(parts[0], Tensor):
        return parts[0] if len(parts) == 1 else torch.cat(parts)
    return tuple(entry for part in parts for entry in part)


def as_tensor(rows: Any) -> Tensor:
    return rows if isinstance(rows, Tensor) else joined(*rows)


def entry_sizes(items: Items, sizes: list[int]) -> list[int]:
    """The rows in each entry of the whole input's output, given those in the entries of all its runs."""
    if items.entries is None:
        return sizes
    ends, rows = list(accumulate(sizes if len(sizes) == len(items.costs) else items.costs, initial=0)), sum(sizes)
    edges = [ends[item] * rows // ends[-1] for item in accumulate(items.entries, initial=0)]
    return [stop - start for start, stop in pairwise(edges)]


def regrouped(items: Items, rows: Any) -> Any:
    """The joined rows of all the runs, with the entries that the whole input would give."""
    if isinstance(rows, Tensor) or items.entries is None:
        return rows
    return as_tensor(rows).split(entry_sizes(items, list(map(len, rows))))


def tensors_of(output: Any, fields: Container[str]) -> list[Any]:
    """The tensors, or tuples of entries, that `map_rows` meets, in its order."""
    found: list[Any] = []
    map_rows(lambda rows: found.append(rows) or rows, [output], fields)  # type: ignore[func-returns-value]
    return found
