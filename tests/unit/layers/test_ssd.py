"""Our Mamba2 scan equals transformers' on each document, in its output and its gradients."""

from types import SimpleNamespace

import pytest
import torch
from harness import draws
from transformers.models.bamba import modeling_bamba
from transformers.models.nemotron_h import modeling_nemotron_h

from hf_cp_trainer.layers.recurrent.ssd import ssd_scan


@pytest.mark.parametrize("modeling_file", [modeling_nemotron_h, modeling_bamba], ids=["nemotron_h", "bamba"])
def test_it_equals_transformers_scan_of_each_document(modeling_file):
    for seed, rng in enumerate(draws(12)):
        torch.manual_seed(seed)
        sizes = {"chunk_tokens": 4, "max_span_chunks": rng.choice([1, 3, 100])}
        lengths = [rng.randint(1, 300 if seed == 0 else 14) for _ in range(rng.randint(1, 4))]
        num_groups = rng.randint(1, 2)
        batch_size = rng.randint(1, 2)
        num_heads = num_groups * rng.randint(1, 3)
        shapes = [(num_heads, 3), (num_heads,), (num_groups, 5), (num_groups, 5)]
        x, dt, B, C = (torch.randn(batch_size, sum(lengths), *shape, requires_grad=True) for shape in shapes)
        A, D, dt_bias = ((-torch.rand(num_heads)).requires_grad_() for _ in range(3))
        options = {"chunk_size": 8, "D": D, "dt_bias": dt_bias, "dt_softplus": True, "dt_limit": (0.1, 1.5)}

        documents = zip(*(tensor.split(lengths, 1) for tensor in (x, dt, B, C)), strict=True)
        outputs = [modeling_file.mamba2_chunk_scan(*parts[:2], A, *parts[2:], **options) for parts in documents]
        expected = torch.cat(outputs, 1)

        seq_idx = None
        if len(lengths) > 1:
            seq_idx = torch.repeat_interleave(torch.tensor(lengths)).int().expand(batch_size, -1)
        actual = ssd_scan(SimpleNamespace(fuses=False), x, dt, A, B, C, seq_idx=seq_idx, **options, **sizes)

        dout = torch.randn_like(expected)
        inputs = (x, dt, B, C, A, D, dt_bias)
        actual_grads = torch.autograd.grad(actual, inputs, dout)
        expected_grads = torch.autograd.grad(expected, inputs, dout)
        torch.testing.assert_close((actual, actual_grads), (expected, expected_grads), rtol=1e-3, atol=1e-4)
