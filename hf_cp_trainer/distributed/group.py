"""Process groups, and the differentiable collectives on them.

Every backward here is the true adjoint: a value that all ranks receive gets the sum of their gradients.
"""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hf_cp_trainer.compat.torch import all_gather_flat, reduce_scatter_flat
from hf_cp_trainer.tensors import as_bytes, dense, inverse, linear_map, pad_rows, upload

Pending = Callable[[], Tensor]  # waits for a transfer and returns what arrived


@dataclass(frozen=True)
class Group:
    """Ranks that communicate. With one rank, every collective is the identity."""

    device: torch.device
    handle: dist.ProcessGroup | None = None
    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, handle: Any, device: torch.device) -> "Group":
        return cls(device, handle, dist.get_rank(handle), dist.get_world_size(handle))

    @property
    def can_sort(self) -> bool:
        """Whether the backend has what `start_sorting` needs: an all-to-all of separate tensors."""
        if self.device.type == "cpu":
            return torch.__version__ >= "2.14"
        return self.device.type == "cuda" and dist.get_backend(self.handle) != "gloo"

    def all_gather(self, x: Tensor) -> Tensor:
        """`[...]` to `[ranks, ...]`."""
        return x[None] if self.size == 1 else linear_map(x, self._gather, self.reduce_scatter)

    def all_gather_rows(self, x: Tensor, counts: Sequence[int]) -> list[Tensor]:
        """Return each rank's `x`, where rank r's has `counts[r]` rows."""
        most = max(counts)
        rows = self.all_gather(pad_rows(x, most)).flatten(0, 1)
        return list(rows.split([size for count in counts for size in (count, most - count)])[::2])

    def all_to_all(self, x: Tensor, receive: list[int] | None = None, send: list[int] | None = None) -> Tensor:
        """Send `x[r]`, or the next `send[r]` rows, to each rank r. Return what each rank sent here."""
        if self.size == 1:
            return x
        return linear_map(x, lambda y: self._start(y, receive, send)(), lambda y: self._start(y, send, receive)())

    def route(self, x: Tensor, leaving: Sequence[Tensor], origins: Tensor) -> Tensor:
        """Send `x[leaving[r]]` to each rank r. Row i of the result is the next that rank `origins[i]` sent here.

        The indices are host tensors.
        """
        x = x.index_select(0, upload(torch.cat(list(leaving)), x.device))
        x = self.all_to_all(x, origins.bincount(minlength=self.size).tolist(), list(map(len, leaving)))
        is_in_order = bool((origins.diff() >= 0).all())
        return x if is_in_order else x.index_select(0, upload(inverse(origins.argsort(stable=True)), x.device))

    def sum(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else linear_map(x, self._sum, self._sum)

    def repeated(self, x: Tensor) -> Tensor:
        """Mark a value that all ranks have, so that each gets its whole gradient and not `size` times a part."""
        if self.size == 1 or not x.requires_grad:
            return x
        return linear_map(x, lambda y: y.view_as(y), lambda y: self._sum(y) / self.size)

    # The rest is not differentiable.

    def connect(self, all_to_all: bool = False) -> None:
        """Run a small collective. NCCL connects a group at its first use, and each pair of ranks at theirs."""
        self.least([0])
        if all_to_all:
            self.start_all_to_all(torch.zeros(self.size, device=self.device))()

    def start_all_to_all(self, x: Tensor) -> Pending:
        return self._start(x, None, None)

    def start_sorting(self, x: Tensor, back: bool = False) -> Pending:
        """The same for a row's zigzag chunks, which arrive in the row's order with no copy. `back` undoes it."""
        x = dense(x)
        out, size = torch.empty_like(x), self.size
        dealt, ordered = (list(y.view(2 * size, -1)) for y in ((out, x) if back else (x, out)))
        halves = (dealt[::2], ordered[:size]), (dealt[1::2], ordered[: size - 1 : -1])
        return _pending(
            out, [dist.all_to_all(*(half if back else half[::-1]), group=self.handle, async_op=True) for half in halves]
        )

    def start_shift(self, x: Tensor) -> Pending:
        """Send `x` to the next rank, and receive the previous rank's."""
        receive, send = ([len(x) * (r == (self.rank + to) % self.size) for r in range(self.size)] for to in (-1, 1))
        return self._start(x, receive, send)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Return the sum over the ranks of `x[rank]`."""
        out = x.new_empty(x.shape[1:])
        reduce_scatter_flat(out.view(-1), x.contiguous().view(-1), group=self.handle)
        return out

    def least(self, values: Sequence[int]) -> list[int]:
        """Return the minimum over the ranks of each value."""
        return self.start_least(values)()

    def start_least(self, values: Sequence[int]) -> Callable[[], list[int]]:
        """The same. Only a rank that asks for the result waits for its device."""
        if self.size == 1:
            return lambda: list(values)
        tensor = upload(torch.tensor(values, dtype=torch.int64, device="cpu"), self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MIN, group=self.handle)
        return tensor.tolist

    def all_equal(self, value: int) -> bool:
        least, negated_most = self.least([value, -value])
        return least == -negated_most

    def all_true(self, value: bool) -> bool:
        return bool(self.least([value])[0])

    def gather_ints(self, value: int) -> list[int]:
        return self.all_gather(torch.tensor(value, device=self.device)).tolist()

    def gather_objects(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.handle)
        return values

    def broadcast(self, x: Tensor, source: int = 0) -> Tensor:
        """Return rank `source`'s `x` on this group's device. `x` may be overwritten."""
        x = x.to(self.device).contiguous()
        if self.size > 1 and x.numel():
            dist.broadcast(as_bytes(x), group=self.handle, group_src=source)
        return x

    def broadcast_object(self, value: Any, source: int = 0) -> Any:
        is_source = self.rank == source
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        size = int(self.broadcast(torch.tensor(len(data)), source))
        data = self.broadcast(data if is_source else data.new_empty(size), source)
        return value if is_source else pickle.loads(data.cpu().numpy().tobytes())

    def _start(self, x: Tensor, receive: list[int] | None, send: list[int] | None) -> Pending:
        if self.size == 1:
            return lambda: x
        x = dense(x)
        out = x.new_empty(len(x) if receive is None else sum(receive), *x.shape[1:])
        return _pending(out, [dist.all_to_all_single(out, x, receive, send, group=self.handle, async_op=True)])

    def _gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(self.size, *x.shape)
        all_gather_flat(out.view(-1), x.contiguous().view(-1), group=self.handle)
        return out

    def _sum(self, x: Tensor) -> Tensor:
        x = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(x, group=self.handle)
        return x


def _pending(out: Tensor, works: list[Any]) -> Pending:
    arriving = [out]

    def wait() -> Tensor:
        while works:  # let go of both buffers as early as possible
            works.pop().wait()
        return arriving.pop()

    return wait
