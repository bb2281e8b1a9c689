"""Process groups, and the collectives on them."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from hf_cp_trainer.compat.torch import all_gather_flat, reduce_scatter_flat
from hf_cp_trainer.tensors import as_bytes, dense, linear_map, pad_first_axis, upload

T = TypeVar("T")
Pending = Callable[[], Tensor]  # waits for a transfer, and returns what has arrived


@dataclass(frozen=True)
class Group:
    """Ranks that communicate. With one rank, every collective is the identity.

    The backward of a differentiable collective is its adjoint: a value that all ranks receive gets the sum of their
    gradients.

    Args:
        device: The device of this rank's tensors.
        handle: torch's process group, unless the rank is alone.
        rank: This rank's number in the group.
        size: The number of ranks.
    """

    device: torch.device
    handle: dist.ProcessGroup | None = None
    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, handle: object, device: torch.device) -> "Group":
        assert isinstance(handle, dist.ProcessGroup)
        return cls(device, handle, dist.get_rank(handle), dist.get_world_size(handle))

    def connect(self, all_to_all: bool = False) -> None:
        """Run a small collective. NCCL connects a group at its first use, and each pair of ranks at theirs."""
        self.all_reduce_min([0])
        if all_to_all:
            self.all_to_all_async(torch.zeros(self.size, device=self.device))()

    # Differentiable collectives

    def all_gather(self, x: Tensor) -> Tensor:
        """Return `[ranks, ...]`: each rank's `x`."""
        return x[None] if self.size == 1 else linear_map(x, self._all_gather, self.reduce_scatter)

    def all_gather_uneven(self, x: Tensor, counts: Sequence[int]) -> list[Tensor]:
        """Return each rank's `x`, where rank r's has the length `counts[r]`."""
        most = max(counts)
        gathered = self.all_gather(pad_first_axis(x, most)).flatten(0, 1)
        values_and_padding = [size for count in counts for size in (count, most - count)]
        return list(gathered.split(values_and_padding)[::2])

    def all_reduce(self, x: Tensor) -> Tensor:
        """Return the sum of the ranks' `x`."""
        return x if self.size == 1 else linear_map(x, self._all_reduce, self._all_reduce)

    def sum_and_scatter(self, x: Tensor) -> Tensor:
        """Return the sum over the ranks of `x[rank]`."""
        return x[0] if self.size == 1 else linear_map(x, self.reduce_scatter, self._all_gather)

    def mark_replicated(self, x: Tensor) -> Tensor:
        """Return `x`, which all ranks have. Its gradient is averaged over them, so that each gets all of it."""
        if self.size == 1 or not x.requires_grad:
            return x
        return linear_map(x, lambda y: y.view_as(y), lambda grad: self._all_reduce(grad) / self.size)

    # Collectives on tensors, outside autograd

    def all_to_all_async(
        self, x: Tensor, send_counts: list[int] | None = None, receive_counts: list[int] | None = None
    ) -> Pending:
        """Send the next `send_counts[r]` entries of `x` to each rank r. Without counts, the parts are equal."""
        if self.size == 1:
            return lambda: x
        x = dense(x)
        out = x.new_empty(len(x) if receive_counts is None else sum(receive_counts), *x.shape[1:])
        work = dist.all_to_all_single(out, x, receive_counts, send_counts, group=self.handle, async_op=True)
        return _pending(out, [work])

    @property
    def has_chunked_all_to_all(self) -> bool:
        """Whether the backend has the all-to-all of separate tensors that `all_to_all_chunks_async` needs."""
        if self.device.type == "cpu":
            return torch.__version__ >= "2.14"
        return self.device.type == "cuda" and dist.get_backend(self.handle) != "gloo"

    def all_to_all_chunks_async(self, x: Tensor, sent: list[list[int]], received: list[list[int]]) -> Pending:
        """Send the chunks `sent[r]` of `x` to each rank r, and put its chunks at `received[r]`. All have one size."""
        x = dense(x)
        out = torch.empty_like(x)
        num_chunks = self.size * len(sent[0])
        inputs = x.view(num_chunks, -1).unbind()
        outputs = out.view(num_chunks, -1).unbind()
        works = [
            dist.all_to_all([outputs[i] for i in places], [inputs[i] for i in chunks], group=self.handle, async_op=True)
            for chunks, places in zip(zip(*sent, strict=True), zip(*received, strict=True), strict=True)
        ]
        return _pending(out, works)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Return the sum over the ranks of `x[rank]`."""
        out = x.new_empty(x.shape[1:])
        reduce_scatter_flat(out.view(-1), x.contiguous().view(-1), group=self.handle)
        return out

    def broadcast(self, x: Tensor, source: int = 0) -> Tensor:
        """Return rank `source`'s `x` on this group's device. `x` may be overwritten."""
        x = x.to(self.device).contiguous()
        if self.size > 1 and x.numel():
            dist.broadcast(as_bytes(x), group=self.handle, group_src=source)
        return x

    # Collectives on Python values. The host waits for their results.

    def all_reduce_min(self, values: Sequence[int]) -> list[int]:
        """Return the minimum over the ranks of each value."""
        return self.all_reduce_min_async(values)()

    def all_reduce_min_async(self, values: Sequence[int]) -> Callable[[], list[int]]:
        """The same. Only a rank that asks for the result waits for its device."""
        if self.size == 1:
            return lambda: list(values)
        tensor = self._on_device(values)
        dist.all_reduce(tensor, dist.ReduceOp.MIN, group=self.handle)
        return tensor.tolist

    def all_equal(self, value: int) -> bool:
        least, negated_most = self.all_reduce_min([value, -value])
        return least == -negated_most

    def all_true(self, value: bool) -> bool:
        return bool(self.all_reduce_min([value])[0])

    def all_gather_ints(self, values: Sequence[int]) -> list[list[int]]:
        """Return each rank's values. All ranks must give the same number of them."""
        if self.size == 1:
            return [list(values)]
        gathered: list[list[int]] = self._all_gather(self._on_device(values)).tolist()
        return gathered

    def all_gather_int(self, value: int) -> list[int]:
        return [values[0] for values in self.all_gather_ints([value])]

    def all_gather_object(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.handle)
        return values

    def broadcast_object(self, value: T, source: int = 0) -> T:
        is_source = self.rank == source
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        size = int(self.broadcast(torch.tensor(len(data)), source))
        data = self.broadcast(data if is_source else data.new_empty(size), source)
        return value if is_source else pickle.loads(data.cpu().numpy().tobytes())

    def _on_device(self, values: Sequence[int]) -> Tensor:
        return upload(torch.tensor(values, dtype=torch.int64, device="cpu"), self.device)

    def _all_gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(self.size, *x.shape)
        all_gather_flat(out.view(-1), x.contiguous().view(-1), group=self.handle)
        return out

    def _all_reduce(self, x: Tensor) -> Tensor:
        x = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(x, group=self.handle)
        return x


def _pending(out: Tensor, works: list[dist.Work | None]) -> Pending:
    """The result lets go of both buffers as early as it can."""
    arriving = [out]

    def wait() -> Tensor:
        while works:
            if work := works.pop():
                work.wait()
        return arriving.pop()

    return wait
