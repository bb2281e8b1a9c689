"""Routes: the one way in which tokens move between ranks.

A route is a local gather (`index_select`), an all-to-all and another local gather, along the first axis of a tensor.
It is a linear map, so it also has an adjoint (its transpose), which carries gradients back.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from hf_cp_trainer.distributed.group import Group, Pending
from hf_cp_trainer.plan.segments import NONE
from hf_cp_trainer.tensors import inverse, linear_map, pad_first_axis, upload


@dataclass(frozen=True, eq=False)
class Gather:
    """`y = x[index]`, with zeros where the index is `NONE`. It copies nothing if the index is 0, 1, 2, and so on.

    Args:
        index: On the host. `None` takes all inputs in order.
        num_inputs: The length of `x`.
        device: The device of `x`.
    """

    index: Tensor | None
    num_inputs: int
    device: torch.device

    def apply(self, x: Tensor) -> Tensor:
        if self._identity_length is not None:
            return x[: self._identity_length]
        if self._has_gaps:
            x = torch.cat([x, x.new_zeros(1, *x.shape[1:])])
        return x.index_select(0, self._device_index)

    def adjoint(self, y: Tensor) -> Tensor:
        """Return for each input the sum of the outputs that came from it."""
        if self._identity_length is not None:
            return pad_first_axis(y, self.num_inputs)
        if self._inverse is not None:  # a gather is faster than a scatter, and deterministic
            return self._inverse.apply(y)
        total = y.new_zeros(self.num_inputs + 1, *y.shape[1:])
        return total.index_add_(0, self._device_index, y)[:-1]

    def add_adjoint(self, y: Tensor, total: Tensor) -> None:
        """Add `adjoint(y)` to `total` in place. The index must have no `NONE`."""
        total.index_add_(0, self._device_index, y)

    @cached_property
    def _numbers(self) -> np.ndarray:
        """The device waits for these checks, and NumPy is several times as fast at them as torch."""
        return np.arange(self.num_inputs) if self.index is None else self.index.numpy()

    @cached_property
    def _identity_length(self) -> int | None:
        if self.index is None:
            return self.num_inputs
        return len(self.index) if np.array_equal(self._numbers, np.arange(len(self.index))) else None

    @cached_property
    def _has_gaps(self) -> bool:
        return bool((self._numbers == NONE).any())

    @cached_property
    def _device_index(self) -> Tensor:
        """`NONE` becomes the index after the last input."""
        return upload(torch.from_numpy(np.where(self._numbers == NONE, self.num_inputs, self._numbers)), self.device)

    @cached_property
    def _inverse(self) -> "Gather | None":
        """The gather that undoes this one, unless an input is taken twice."""
        outputs = np.flatnonzero(self._numbers != NONE)
        index = np.full(self.num_inputs, NONE)
        index[self._numbers[outputs]] = outputs
        if np.count_nonzero(index != NONE) < len(outputs):
            return None
        return Gather(torch.from_numpy(index), len(self._numbers), self.device)


class Exchange(Protocol):
    """The communication in the middle of a route."""

    def start(self, x: Tensor) -> Pending: ...

    def start_adjoint(self, y: Tensor) -> Pending: ...


@dataclass(frozen=True)
class AllToAll:
    """Sends the next `send_counts[r]` tokens to each rank r. Without counts, all ranks get equal parts."""

    group: Group
    send_counts: list[int] | None = None
    receive_counts: list[int] | None = None

    def start(self, x: Tensor) -> Pending:
        return self.group.all_to_all_async(x, self.send_counts, self.receive_counts)

    def start_adjoint(self, y: Tensor) -> Pending:
        return self.group.all_to_all_async(y, self.receive_counts, self.send_counts)


@dataclass(frozen=True)
class AllToAllInOrder:
    """An all-to-all of equal chunks, each of which arrives at its final place, so that no copy has to sort them.

    Args:
        group: The ranks.
        places: For each rank, where each of the chunks that it sends lands among all that arrive.
    """

    group: Group
    places: list[list[int]]

    def start(self, x: Tensor) -> Pending:
        return self.group.all_to_all_chunks_async(x, self._by_rank, self.places)

    def start_adjoint(self, y: Tensor) -> Pending:
        return self.group.all_to_all_chunks_async(y, self.places, self._by_rank)

    @property
    def _by_rank(self) -> list[list[int]]:
        each = len(self.places[0])
        return [list(range(rank * each, (rank + 1) * each)) for rank in range(self.group.size)]


@dataclass(frozen=True, eq=False)
class Route:
    """This rank's part in moving tokens. All ranks of the group must run their routes together.

    Args:
        outgoing: Picks what leaves this rank, in the order of its destinations.
        exchange: Moves that.
        incoming: Puts what has arrived in the order of the result.
    """

    outgoing: Gather
    exchange: Exchange
    incoming: Gather

    @classmethod
    def fetch(cls, group: Group, counts: Sequence[int], wanted: Sequence[Tensor]) -> "Route":
        """Return the route by which each rank gets the tokens that it wants.

        Args:
            group: The ranks.
            counts: How many tokens each rank holds. The tokens are numbered through all ranks.
            wanted: For each rank, the numbers of the tokens that it wants, on the host. `NONE` gives zeros.
        """
        ends = np.cumsum(counts)
        first = int(ends[group.rank]) - counts[group.rank]
        sent = []
        for numbers in wanted:
            relative = numbers.numpy() - first
            sent.append(relative[(relative >= 0) & (relative < counts[group.rank])])

        own = wanted[group.rank].numpy()
        outputs = np.flatnonzero(own != NONE)
        sources = np.searchsorted(ends, own[outputs], side="right")
        arrival = np.full(len(own), NONE)
        arrival[outputs] = inverse(torch.from_numpy(sources.argsort(kind="stable"))).numpy()
        receive_counts = np.bincount(sources, minlength=group.size).tolist()
        return cls(
            Gather(torch.from_numpy(np.concatenate(sent)), counts[group.rank], group.device),
            AllToAll(group, [len(numbers) for numbers in sent], receive_counts),
            Gather(torch.from_numpy(arrival), len(outputs), group.device),
        )

    @classmethod
    def all_to_all(cls, group: Group, send_counts: list[int], receive_counts: list[int]) -> "Route":
        """Return the route that sends the next `send_counts[r]` tokens to each rank r, and keeps their order."""
        return cls(
            Gather(None, sum(send_counts), group.device),
            AllToAll(group, send_counts, receive_counts),
            Gather(None, sum(receive_counts), group.device),
        )

    def __call__(self, x: Tensor) -> Tensor:
        """Move the tokens. It is differentiable."""
        return linear_map(x, self._run, self._run_adjoint)

    def adjoint(self, y: Tensor) -> Tensor:
        """Move results back to where their tokens came from, differentiably. Tokens that did not move get zeros."""
        return linear_map(y, self._run_adjoint, self._run)

    def start(self, x: Tensor) -> Pending:
        """Begin to move the tokens, outside autograd."""
        wait = self.exchange.start(self.outgoing.apply(x))
        return lambda: self.incoming.apply(wait())

    def start_adjoint(self, y: Tensor) -> Pending:
        """Begin the adjoint, outside autograd."""
        wait = self.exchange.start_adjoint(self.incoming.adjoint(y))
        return lambda: self.outgoing.adjoint(wait())

    def add_adjoint(self, y: Tensor, total: Tensor) -> None:
        """Add the adjoint to `total` in place, outside autograd. It touches only the tokens that have moved."""
        self.outgoing.add_adjoint(self.exchange.start_adjoint(self.incoming.adjoint(y))(), total)

    def _run(self, x: Tensor) -> Tensor:
        return _as_new_tensor(self.start(x)(), x)

    def _run_adjoint(self, y: Tensor) -> Tensor:
        return _as_new_tensor(self.start_adjoint(y)(), y)


def _as_new_tensor(result: Tensor, given: Tensor) -> Tensor:
    """Hide from autograd that a result is a view of a temporary buffer, or it could not be changed in place."""
    return result if result.untyped_storage() is given.untyped_storage() else result.detach()
