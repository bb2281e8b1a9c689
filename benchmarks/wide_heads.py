"""Time causal attention with heads of 512, forward and backward, beside torch's SDPA. It needs a GPU.

    python benchmarks/wide_heads.py

Four heads that share one key/value head are what a rank of eight has of Gemma 4's global layers.
The length changes from run to run.
"""

import json
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.layers.attention.kernels.base import Scores, heads_first
from hf_cp_trainer.layers.attention.kernels.choice import Problem, choose_kernels

HEADS, DIM = 4, 512
LENGTHS = (32768, 32768, 32701, 32533, 32767)  # the first is a warm-up


def ours(q: Tensor, k: Tensor, v: Tensor, dout: Tensor) -> None:
    problem = Problem(Scores(DIM**-0.5), HEADS, (DIM, DIM), q.dtype, q.device)
    (launch,) = choose_kernels(torch.zeros(len(q), dtype=torch.long), torch.arange(len(q)) + 1, problem)
    launch.kernel.backward(dout, q, k, v, launch.kernel.forward(q, k, v))


def sdpa(q: Tensor, k: Tensor, v: Tensor, dout: Tensor) -> None:
    inputs = [x.expand_as(q).contiguous().requires_grad_() for x in (q, k, v)]
    F.scaled_dot_product_attention(*heads_first(*inputs), is_causal=True).backward(*heads_first(dout))


def seconds(attend: Callable[..., None], length: int) -> float:
    tensors = [torch.randn(length, heads, DIM, device="cuda", dtype=torch.bfloat16) for heads in (HEADS, 1, 1, HEADS)]
    torch.cuda.synchronize()
    start = time.perf_counter()
    attend(*tensors)
    torch.cuda.synchronize()
    return time.perf_counter() - start


if __name__ == "__main__":
    times = {attend.__name__: [seconds(attend, length) for length in LENGTHS][1:] for attend in (ours, sdpa)}
    means = {f"{name}_s": round(statistics.mean(values), 3) for name, values in times.items()}
    print(json.dumps(means | {"device": torch.cuda.get_device_name()}))
