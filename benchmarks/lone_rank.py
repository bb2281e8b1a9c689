"""A process group that lets one GPU play one rank of a larger job.

Every collective writes this rank's own values where its peers' would arrive, and counts the bytes that a real one
would receive. Real values matter: a GPU draws less power, and so runs faster, on zeros.
"""

from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future

from hf_cp_trainer.tensors import copy_into

WIRE_BYTES_PER_SECOND = 350e9


class Wire:
    """A stream on which each transfer takes as long as the model says, and whoever needs its result must wait."""

    def __init__(self) -> None:
        self.stream, self.token = torch.cuda.Stream(), torch.empty(1, device="cuda")
        torch.cuda._sleep(10**7)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        torch.cuda._sleep(10**8)
        end.record()
        end.synchronize()
        self.cycles_per_byte = 10**8 / (start.elapsed_time(end) / 1000) / WIRE_BYTES_PER_SECOND

    def transfer(self, size: float) -> torch.futures.Future:
        future: torch.futures.Future = torch.futures.Future(devices=[self.token.device])
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            torch.cuda._sleep(int(size * self.cycles_per_byte))
            future.set_result([self.token])
        return future


class LoneRank(dist.ProcessGroup):
    bytes_received: ClassVar[float] = 0
    wire: ClassVar[Wire | None] = None

    @classmethod
    def start(cls, rank: int, size: int) -> None:
        dist.Backend.register_backend("lone", lambda _, rank, size, __: cls(rank, size), devices=["cpu", "cuda"])
        dist.init_process_group("lone", rank=rank, world_size=size, store=dist.HashStore())

    def getBackendName(self) -> str:
        return "lone"

    def _get_backend(self, device: torch.device) -> "LoneRank":
        return self

    @property
    def group_name(self) -> str:
        return dist.distributed_c10d._world.pg_names[self]

    def _finish(self, result: list[Tensor], payload: float = 0, shared: bool = True) -> dist.Work:
        """Count a transfer. Of a `shared` payload, one rank's part is already here."""
        size = payload * (1 - shared / self.size())
        LoneRank.bytes_received += size
        if self.wire and result and result[0].is_cuda:
            return _create_work_from_future(self.wire.transfer(size))
        future: torch.futures.Future = torch.futures.Future()
        future.set_result(result)
        return _create_work_from_future(future)

    def all_gather_single(self, out: Tensor, x: Tensor, *_: Any) -> dist.Work:
        is_part_of_output = x.untyped_storage().data_ptr() == out.untyped_storage().data_ptr()  # as FSDP2's is
        own = x.data.flatten().clone() if is_part_of_output else x.data.flatten()
        copy_into(out.data.view(self.size(), -1), own.expand(self.size(), -1))
        return self._finish([out], out.nbytes)

    def reduce_scatter_single(self, out: Tensor, x: Tensor, *_: Any) -> dist.Work:
        out.data.view(-1).copy_(x.data.view(self.size(), -1)[self.rank()])
        return self._finish([out], x.nbytes)

    def all_to_all_single(self, out: Tensor, x: Tensor, receive: list[int], *_: Any) -> dist.Work:
        if not len(x):  # this rank sends nothing that could stand for what it receives
            out.data.zero_()
        for part in out.data.split(max(1, len(x))) if len(x) else ():
            part.copy_(x.data[: len(part)])
        own = receive[self.rank()] / max(1, len(out)) if receive else 1 / self.size()
        return self._finish([out], out.nbytes * (1 - own), shared=False)

    def alltoall(self, outs: list[Tensor], xs: list[Tensor], *_: Any) -> dist.Work:
        torch._foreach_copy_([out.data for out in outs], [x.data for x in xs])  # one launch, as NCCL's is
        return self._finish(outs, sum(out.nbytes for out in outs))

    def allgather(self, outs: list[list[Tensor]], xs: list[Tensor], *_: Any) -> dist.Work:
        for out in outs[0]:
            out.data.copy_(xs[0])
        return self._finish(outs[0], xs[0].nbytes * self.size())

    def allgather_into_tensor_coalesced(self, outs: list[Tensor], xs: list[Tensor], *_: Any) -> dist.Work:
        for out, x in zip(outs, xs, strict=True):
            self.all_gather_single(out, x)
        return self._finish(outs)

    def allreduce(self, xs: list[Tensor], *_: Any) -> dist.Work:
        return self._finish(xs, 2 * sum(x.nbytes for x in xs))

    def broadcast(self, xs: list[Tensor], *_: Any) -> dist.Work:
        return self._finish(xs, xs[0].nbytes, shared=False)

    def send(self, xs: list[Tensor], *_: Any) -> dist.Work:
        return self._finish(xs)

    def recv(self, xs: list[Tensor], *_: Any) -> dist.Work:
        xs[0].data.normal_()
        return self._finish(xs, xs[0].nbytes, shared=False)

    def barrier(self, *_: Any, **__: Any) -> dist.Work:
        return self._finish([])

    # Torch versions call these by different names.
    _allgather_base, _reduce_scatter_base, alltoall_base = all_gather_single, reduce_scatter_single, all_to_all_single
    all_gather_single_coalesced, allreduce_coalesced = allgather_into_tensor_coalesced, allreduce
