"""Covering a mask with kernel launches, each of the fastest kernel that can express its part.

A mask is given as two host tensors, `low` and `high`: query `i` sees the keys `low[i] <= key < high[i]`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.compat.flash_attn import has_flash4
from hf_cp_trainer.compat.transformer_engine import fused_attention
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.layers.attention.kernels.base import Kernel, Scores, round_up
from hf_cp_trainer.layers.attention.kernels.by_heads import MAX_ELEMENTS, ByHeads
from hf_cp_trainer.layers.attention.kernels.cpu import Cpu
from hf_cp_trainer.layers.attention.kernels.cudnn import TILE_QUERIES, Cudnn
from hf_cp_trainer.layers.attention.kernels.cudnn_varlen import CudnnVarlen
from hf_cp_trainer.layers.attention.kernels.flash import Flash
from hf_cp_trainer.layers.attention.kernels.flash4 import FLASH4_HEAD_DIMS, FLASH4_MAX_DOCUMENTS, Flash4
from hf_cp_trainer.layers.attention.kernels.flex import Flex
from hf_cp_trainer.layers.attention.kernels.plain import Plain
from hf_cp_trainer.layers.attention.kernels.products import Products
from hf_cp_trainer.tensors import upload

AMPERE = 8  # the major version of the compute capability
HOPPER = 9
MAX_FUSED_HEAD_DIM = 256
VARLEN_PADDING = 128  # the tokens that varlen kernels may add to each document in their buffers
# One launch of the plain kernel. On a CPU it has the minimum of queries.
PLAIN_MIN_QUERIES = 64
PLAIN_MAX_QUERIES = 2048
PLAIN_MAX_SCORES = 2**27


@dataclass(frozen=True)
class KernelThresholds:
    """The sizes from which a kernel saves more time than its set-up costs. Scores are query-key pairs times heads.

    Args:
        cudnn_causal_scores: For cuDNN on one causal document, counted without the mask.
        cudnn_unmasked_scores: For cuDNN on queries that all see the same keys.
        flex_scores: For FlexAttention, or `Products` if the heads are too wide for it, in place of plain PyTorch.
        cudnn_tile_queries: For cutting a causal document into tiles of this size; see `Cudnn`.
    """

    cudnn_causal_scores: int = 2**28
    cudnn_unmasked_scores: int = 2**31
    flex_scores: int = 2**24
    cudnn_tile_queries: int = TILE_QUERIES


@dataclass(frozen=True)
class Problem:
    """All that the choice of a kernel depends on, apart from the mask.

    Args:
        scores: The scale, the soft cap and the dropout.
        heads: The number of query heads in a launch.
        dims: The head dimensions of the keys and of the values.
        dtype: The type of the queries, keys and values.
        device: Their device.
        thresholds: Tests lower them, to run each kernel on short sequences.
    """

    scores: Scores
    heads: int
    dims: tuple[int, int]
    dtype: torch.dtype
    device: torch.device
    thresholds: KernelThresholds = KernelThresholds()

    @property
    def has_tensor_cores(self) -> bool:
        """Whether the operands have 16 bits, on a GPU that multiplies those quickly."""
        return self._gpu_generation >= AMPERE and self.dtype in (torch.bfloat16, torch.float16)

    @property
    def has_gpu_kernels(self) -> bool:
        """Whether torch's FlashAttention and FlexAttention can run."""
        return self.has_tensor_cores and max(self.dims) <= MAX_FUSED_HEAD_DIM

    @cached_property
    def has_cudnn(self) -> bool:
        """Whether cuDNN's attention is to be used, where a launch is large enough."""
        supports_dims = self.dims == (192, 128) or all(dim <= 128 and dim % 8 == 0 for dim in self.dims)
        if not supports_dims or self.scores.dropout or torch.are_deterministic_algorithms_enabled():
            return False
        return self._gpu_generation >= HOPPER and self._torch_allows_cudnn()

    @property
    def suits_flash4(self) -> bool:
        """Whether FlashAttention 4 would be used if it were installed."""
        if self.scores.dropout or self.scores.softcap or torch.are_deterministic_algorithms_enabled():
            return False
        return self.has_gpu_kernels and self._gpu_generation == HOPPER and self.dims in FLASH4_HEAD_DIMS

    @property
    def has_flash4(self) -> bool:
        return self.suits_flash4 and has_flash4()

    def _torch_allows_cudnn(self) -> bool:
        """Ask torch, which knows the cards, builds and settings for which cuDNN's kernel is wrong or missing."""
        with torch.inference_mode(False), torch.enable_grad():  # so that it also checks the backward kernel
            k, v = (
                torch.empty(1, 1, 128, dim, dtype=self.dtype, device=self.device, requires_grad=True)
                for dim in self.dims
            )
            causal_call = torch.backends.cuda.SDPAParams(k, k, v, None, 0.0, True, False)
            return torch.backends.cuda.can_use_cudnn_attention(causal_call)

    @property
    def _gpu_generation(self) -> int:
        return torch.cuda.get_device_capability(self.device)[0] if self.device.type == "cuda" else 0


@dataclass
class Launch:
    """One call of a kernel, on a span of the queries and a span of the keys."""

    queries: slice
    keys: slice
    kernel: Kernel


def choose_kernels(
    low: Tensor, high: Tensor, problem: Problem, query_start: int = 0, key_start: int = 0
) -> list[Launch]:
    """Return launches that cover a mask. Each query is in one launch, or in none if it sees no key.

    Args:
        low: `[queries]`: the first key that each query sees.
        high: `[queries]`: the key after its last.
        problem: All else that the choice depends on.
        query_start: Is added to each launch's span of queries.
        key_start: Is added to each launch's span of keys.
    """
    launches = []
    runs_with_keys = F.pad(high > low, (1, 1)).diff().nonzero().view(-1, 2).tolist()
    for start, stop in runs_with_keys:
        first_key = int(low[start:stop].min())
        for launch in _cover(low[start:stop] - first_key, high[start:stop] - first_key, problem):
            queries = _shift(launch.queries, query_start + start)
            keys = _shift(launch.keys, key_start + first_key)
            launches.append(Launch(queries, keys, _limit_to_32_bits(launch, problem)))
    return launches


def _shift(span: slice, offset: int) -> slice:
    return slice(span.start + offset, span.stop + offset)


def _limit_to_32_bits(launch: Launch, problem: Problem) -> Kernel:
    """Return the launch's kernel, split by heads if 32 bits could not index its tensors."""
    kernel = launch.kernel
    num_tokens = max(span.stop - span.start for span in (launch.queries, launch.keys))
    if isinstance(kernel, Flash | CudnnVarlen) and kernel.cu_seqlens is not None:
        num_tokens += VARLEN_PADDING * len(kernel.cu_seqlens)
    elements_per_head = num_tokens * round_up(max(problem.dims), 32)
    if elements_per_head >= 2**31:
        raise UnsupportedError(
            f"One attention head over {num_tokens:,} tokens is more than a kernel can index. Use `strategy='ring'`."
        )
    max_heads = max(1, MAX_ELEMENTS // elements_per_head)
    return kernel if problem.heads <= max_heads else ByHeads(kernel, max_heads)


def _cover(low: Tensor, high: Tensor, problem: Problem) -> Iterator[Launch]:
    """Recognise the shape of a mask in which every query sees a key, and return launches for that shape."""
    scores = problem.scores
    num_queries = len(low)
    query = torch.arange(num_queries)
    has_cpu_kernel = problem.device.type == "cpu" and not scores.dropout
    if (has_cpu_kernel or problem.has_gpu_kernels) and not scores.softcap:
        is_causal = high.equal(query + 1)
        if is_causal:
            starts_document = low == query
            document_start = (query * starts_document).cummax(0).values
            window = int((high - low).max())
            cu_seqlens = [*query[starts_document].tolist(), num_queries]
            if low.equal(document_start):
                return _causal_launches(cu_seqlens, problem)
            if low.equal(document_start.maximum(high - window)) and not has_cpu_kernel:
                return _flash_launches(cu_seqlens, problem, window)
        range_changes = (low.diff() != 0) | (high.diff() != 0)
        if (low[1:] >= high[:-1])[range_changes].all():  # runs of queries, each with keys of its own
            run_offsets = [0, *query[1:][range_changes].tolist(), num_queries]
            return _unmasked_launches(run_offsets, low, high, problem)
    if problem.has_tensor_cores and not scores.dropout:
        num_scores = problem.heads * int((high - low).sum())
        if num_scores >= problem.thresholds.flex_scores:
            return _compiled_launches(low, high, problem)
    return _plain_launches(low, high, problem)


def _causal_launches(cu_seqlens: list[int], problem: Problem) -> Iterator[Launch]:
    """Cover causal documents. Long ones get a launch each from cuDNN, and consecutive short ones share one."""
    if problem.has_flash4:
        yield from _flash_launches(cu_seqlens, problem)
        return
    is_packed = len(cu_seqlens) > 2
    key_dim, value_dim = problem.dims
    if is_packed and problem.has_cudnn and key_dim == value_dim and fused_attention():
        tokens = slice(0, cu_seqlens[-1])
        max_seqlen = max(stop - start for start, stop in pairwise(cu_seqlens))
        on_device = upload(torch.tensor(cu_seqlens, dtype=torch.int32), problem.device)
        yield Launch(tokens, tokens, CudnnVarlen(problem.scores, on_device, max_seqlen))
        return

    documents = [slice(start, stop) for start, stop in pairwise(cu_seqlens)]
    if problem.device.type == "cpu":
        for document in documents:
            yield Launch(document, document, Cpu(problem.scores, causal=True))
        return

    def suits_cudnn(document: slice) -> bool:
        num_scores: int = problem.heads * (document.stop - document.start) ** 2
        return num_scores >= problem.thresholds.cudnn_causal_scores and problem.has_cudnn

    for uses_cudnn, group in groupby(documents, suits_cudnn):
        run = list(group)
        if uses_cudnn:
            for document in run:
                kernel = Cudnn(problem.scores, causal=True, tile_queries=problem.thresholds.cudnn_tile_queries)
                yield Launch(document, document, kernel)
        else:
            yield from _flash_launches([run[0].start, *(document.stop for document in run)], problem)


def _flash_launches(cu_seqlens: list[int], problem: Problem, window: int | None = None) -> Iterator[Launch]:
    """Cover causal documents, with or without a sliding window, in as few launches of FlashAttention as it allows."""
    num_documents = len(cu_seqlens) - 1
    kernel_class = Flash4 if problem.has_flash4 else Flash
    documents_per_launch = FLASH4_MAX_DOCUMENTS if problem.has_flash4 else num_documents
    for first in range(0, num_documents, documents_per_launch):
        offsets = cu_seqlens[first : first + documents_per_launch + 1]
        tokens = slice(offsets[0], offsets[-1])
        local_cu_seqlens = torch.tensor(offsets, dtype=torch.int32) - offsets[0]
        max_seqlen = int(local_cu_seqlens.diff().max())
        kernel = kernel_class(problem.scores, upload(local_cu_seqlens, problem.device), max_seqlen, window)
        yield Launch(tokens, tokens, kernel)


def _unmasked_launches(run_offsets: list[int], low: Tensor, high: Tensor, problem: Problem) -> Iterator[Launch]:
    """Cover runs of queries that all see the same keys, with one launch for each run."""
    for start, stop in pairwise(run_offsets):
        keys = slice(int(low[start]), int(high[start]))
        num_scores = problem.heads * (stop - start) * (keys.stop - keys.start)
        yield Launch(slice(start, stop), keys, _unmasked_kernel(num_scores, problem))


def _unmasked_kernel(num_scores: int, problem: Problem) -> Kernel:
    if problem.device.type == "cpu":
        return Cpu(problem.scores, causal=False)
    if problem.has_flash4:
        return Flash4(problem.scores)
    if num_scores >= problem.thresholds.cudnn_unmasked_scores and problem.has_cudnn:
        return Cudnn(problem.scores, causal=False)
    return Flash(problem.scores)


def _compiled_launches(low: Tensor, high: Tensor, problem: Problem) -> Iterator[Launch]:
    """Cover any mask with one launch of FlexAttention, or of matrix products if the heads are too wide for that."""
    num_keys = int(high.max())
    device = problem.device
    kernel: Kernel
    if problem.has_gpu_kernels:
        kernel = Flex(problem.scores, upload(low, device), upload(high, device), num_keys)
    else:
        kernel = Products(problem.scores, low, high, device)
    yield Launch(slice(0, len(low)), slice(0, num_keys), kernel)


def _plain_launches(low: Tensor, high: Tensor, problem: Problem) -> Iterator[Launch]:
    """Cover any mask in plain PyTorch, a tile of queries at a time."""
    tile_size = PLAIN_MIN_QUERIES
    if problem.device.type != "cpu":
        scores_per_query = problem.heads * int((high - low).max())
        tile_size = min(PLAIN_MAX_QUERIES, max(PLAIN_MIN_QUERIES, PLAIN_MAX_SCORES // scores_per_query))
    device_low = upload(low, problem.device)
    device_high = upload(high, problem.device)
    for start in range(0, len(low), tile_size):
        queries = slice(start, min(start + tile_size, len(low)))
        keys = slice(int(low[queries].min()), int(high[queries].max()))
        kernel = Plain(problem.scores, device_low[queries] - keys.start, device_high[queries] - keys.start)
        yield Launch(queries, keys, kernel)
