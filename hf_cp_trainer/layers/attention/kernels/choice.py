"""Covering a mask with kernel launches, each of the fastest kernel that can express its part."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import Tensor

from hf_cp_trainer.compat.flash_attn import has_flash4
from hf_cp_trainer.compat.transformer_engine import fused_attention
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.layers.attention.kernels.base import Kernel, Scores
from hf_cp_trainer.layers.attention.kernels.by_heads import MOST_ELEMENTS, ByHeads
from hf_cp_trainer.layers.attention.kernels.cpu import Cpu
from hf_cp_trainer.layers.attention.kernels.cudnn import Cudnn
from hf_cp_trainer.layers.attention.kernels.cudnn_varlen import CudnnVarlen
from hf_cp_trainer.layers.attention.kernels.flash import Flash
from hf_cp_trainer.layers.attention.kernels.flash4 import FLASH4_DIMS, FLASH4_MOST_DOCUMENTS, Flash4
from hf_cp_trainer.layers.attention.kernels.flex import Flex
from hf_cp_trainer.layers.attention.kernels.plain import Ranges
from hf_cp_trainer.tensors import upload

# In query-key pairs times heads: below these, a kernel saves less than its set-up costs.
CUDNN_SQUARE, CUDNN_RECTANGLE, FLEX_LEAST = 2**28, 2**31, 2**24
RANGES_MOST = 2**27  # the scores that the plain kernel may hold on a GPU


@dataclass(frozen=True)
class Problem:
    """All that the choice of a kernel depends on, apart from the mask."""

    scores: Scores
    heads: int
    dims: tuple[int, int]  # of keys and of values
    dtype: torch.dtype
    device: torch.device

    @property
    def has_gpu_kernels(self) -> bool:
        return self._generation >= 8 and self.dtype in (torch.bfloat16, torch.float16) and max(self.dims) <= 256

    @cached_property
    def has_cudnn(self) -> bool:
        fits = self.dims == (192, 128) or all(dim <= 128 and dim % 8 == 0 for dim in self.dims)
        plain = not (self.scores.dropout or torch.are_deterministic_algorithms_enabled())
        return fits and plain and self._generation >= 9 and self._passes(torch.backends.cuda.can_use_cudnn_attention)

    @property
    def suits_flash4(self) -> bool:
        plain = not (self.scores.dropout or self.scores.softcap or torch.are_deterministic_algorithms_enabled())
        return plain and self.has_gpu_kernels and self._generation == 9 and self.dims in FLASH4_DIMS

    @property
    def has_flash4(self) -> bool:
        return self.suits_flash4 and has_flash4()

    def _passes(self, check: Callable[[Any], bool]) -> bool:
        """Ask torch, which knows the cards, builds and settings for which a kernel is wrong or missing."""
        with torch.inference_mode(False), torch.enable_grad():  # so that it asks of the backward too
            k, v = (
                torch.empty(1, 1, 128, n, dtype=self.dtype, device=self.device, requires_grad=True) for n in self.dims
            )
            return check(torch.backends.cuda.SDPAParams(k, k, v, None, 0.0, True, False))

    @property
    def _generation(self) -> int:
        return torch.cuda.get_device_capability(self.device)[0] if self.device.type == "cuda" else 0


@dataclass
class Launch:
    """One call of a kernel."""

    queries: slice
    keys: slice
    kernel: Kernel


def choose_kernels(
    low: Tensor, high: Tensor, problem: Problem, query_start: int = 0, key_start: int = 0
) -> list[Launch]:
    """Cover queries that see the keys `low[i]:high[i]`. Each is in one launch, or in none if it sees no key."""
    launches = []
    seeing = torch.nn.functional.pad(high > low, (1, 1)).diff().nonzero().view(-1, 2).tolist()
    for start, stop in seeing:
        first = int(low[start:stop].min())
        for launch in _choose(low[start:stop] - first, high[start:stop] - first, problem):
            queries, keys = _moved(launch.queries, query_start + start), _moved(launch.keys, key_start + first)
            launches.append(Launch(queries, keys, _within_32_bits(launch, problem)))
    return launches


def _within_32_bits(launch: Launch, problem: Problem) -> Kernel:
    edges = getattr(launch.kernel, "edges", None)
    tokens = max(span.stop - span.start for span in (launch.queries, launch.keys))
    tokens += 0 if edges is None else 128 * len(edges)  # varlen kernels pad each document in their buffers
    each_head = tokens * -(-max(problem.dims) // 32) * 32
    if each_head >= 2**31:
        raise UnsupportedError(
            f"One attention head over {tokens:,} tokens is more than a kernel can index. Use `strategy='ring'`."
        )
    most = max(1, MOST_ELEMENTS // each_head)
    return launch.kernel if most >= problem.heads else ByHeads(launch.kernel, most)


def _moved(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


def _choose(low: Tensor, high: Tensor, problem: Problem) -> Iterator[Launch]:
    scores, count, index = problem.scores, len(low), torch.arange(len(low))
    on_cpu = problem.device.type == "cpu" and not scores.dropout
    if (on_cpu or problem.has_gpu_kernels) and not scores.softcap:
        if high.equal(index + 1):
            first, window = (index * (low == index)).cummax(0).values, int((high - low).max())
            edges = [*index[low == index].tolist(), count]
            if low.equal(first):
                return _squares(edges, problem)
            if low.equal(first.maximum(high - window)) and not on_cpu:
                return _flash(edges, problem, window)
        changes = (low.diff() != 0) | (high.diff() != 0)
        if (low[1:] >= high[:-1])[changes].all():  # runs of queries, each with keys of its own
            return _rectangles([0, *(index[1:][changes]).tolist(), count], low, high, problem)
    if problem.has_gpu_kernels and not scores.dropout and problem.heads * int((high - low).sum()) >= FLEX_LEAST:
        keys = int(high.max())
        kernel = Flex(scores, upload(low, problem.device), upload(high, problem.device), keys)
        return iter([Launch(slice(0, count), slice(0, keys), kernel)])
    return _tiles(low, high, problem)


def _squares(edges: list[int], problem: Problem) -> Iterator[Launch]:
    def own_kernel(span: tuple[int, int]) -> type[Cpu] | type[Cudnn] | None:
        if problem.device.type == "cpu":
            return Cpu
        return Cudnn if problem.heads * (span[1] - span[0]) ** 2 >= CUDNN_SQUARE and problem.has_cudnn else None

    if problem.has_flash4:
        yield from _flash(edges, problem)
        return
    if len(edges) > 2 and problem.has_cudnn and problem.dims[0] == problem.dims[1] and fused_attention():
        span, longest = slice(0, edges[-1]), max(stop - start for start, stop in pairwise(edges))
        on_device = upload(torch.tensor(edges, dtype=torch.int32), problem.device)
        yield Launch(span, span, CudnnVarlen(problem.scores, on_device, longest))
        return
    for kernel, run in groupby(pairwise(edges), own_kernel):
        spans = list(run)
        if kernel is None:
            yield from _flash([spans[0][0], *(stop for _, stop in spans)], problem)
        else:
            yield from (Launch(slice(*span), slice(*span), kernel(problem.scores, True)) for span in spans)


def _flash(edges: list[int], problem: Problem, window: int | None = None) -> Iterator[Launch]:
    kernel = Flash4 if problem.has_flash4 else Flash
    most_documents = FLASH4_MOST_DOCUMENTS if problem.has_flash4 else len(edges)
    for first in range(0, len(edges) - 1, most_documents):
        own = edges[first : first + most_documents + 1]
        span = slice(own[0], own[-1])
        cu_seqlens = torch.tensor(own, dtype=torch.int32) - own[0]
        longest = int(cu_seqlens.diff().max())
        yield Launch(span, span, kernel(problem.scores, upload(cu_seqlens, problem.device), longest, window))


def _rectangles(edges: list[int], low: Tensor, high: Tensor, problem: Problem) -> Iterator[Launch]:
    for start, stop in pairwise(edges):
        keys = slice(int(low[start]), int(high[start]))
        kernel: Kernel = Flash(problem.scores)
        if problem.device.type == "cpu":
            kernel = Cpu(problem.scores, False)
        elif problem.has_flash4:
            kernel = Flash4(problem.scores)
        elif problem.heads * (stop - start) * (keys.stop - keys.start) >= CUDNN_RECTANGLE and problem.has_cudnn:
            kernel = Cudnn(problem.scores, False)
        yield Launch(slice(start, stop), keys, kernel)


def _tiles(low: Tensor, high: Tensor, problem: Problem) -> Iterator[Launch]:
    size = 64
    if problem.device.type != "cpu":
        size = min(2048, max(size, RANGES_MOST // (problem.heads * int((high - low).max()))))
    lows, highs = upload(low, problem.device), upload(high, problem.device)
    for start in range(0, len(low), size):
        queries = slice(start, min(start + size, len(low)))
        keys = slice(int(low[queries].min()), int(high[queries].max()))
        yield Launch(queries, keys, Ranges(problem.scores, lows[queries] - keys.start, highs[queries] - keys.start))
