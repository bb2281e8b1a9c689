"""Expert, tensor and sequence parallelism in bf16, on NCCL ranks."""

import pytest
import torch
from harness import on_gpu, run
from splits import BF16_JOBS, check_bf16

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@on_gpu
def check_on_gpu(name, **sizes):
    check_bf16(name, **sizes)


@pytest.mark.parametrize(("ranks", "name", "sizes"), BF16_JOBS)
def test_bf16(ranks, name, sizes):
    run(ranks, check_on_gpu, name, **sizes)
