import types

import pytest
import torch
from harness import draws
from transformers.models.bamba.modeling_bamba import mamba2_chunk_scan as bambas
from transformers.models.nemotron_h.modeling_nemotron_h import mamba2_chunk_scan as nemotrons

from hf_cp_trainer.layers.recurrent import ssd


@pytest.mark.parametrize("stock", [nemotrons, bambas])
def test_it_equals_transformers_scan_of_each_document(stock, monkeypatch):
    monkeypatch.setattr(ssd, "CHUNK", 4)
    for seed, draw in enumerate(draws(12)):
        torch.manual_seed(seed)
        monkeypatch.setattr(ssd, "MOST_CHUNKS", draw.choice([1, 3, 100]))
        sizes, groups = [draw.randint(1, 14) for _ in range(draw.randint(1, 4))], draw.randint(1, 2)
        rows, length, heads = draw.randint(1, 2), sum(sizes), groups * draw.randint(1, 3)
        shapes = [(heads, 3), (heads,), (groups, 5), (groups, 5)]
        x, dt, b, c = (torch.randn(rows, length, *shape, requires_grad=True) for shape in shapes)
        a, d, bias = ((-torch.rand(heads)).requires_grad_() for _ in range(3))
        options = {"chunk_size": 8, "D": d, "dt_bias": bias, "dt_softplus": True, "dt_limit": (0.1, 1.5)}
        documents = zip(*(y.split(sizes, 1) for y in (x, dt, b, c)), strict=True)
        want = torch.cat([stock(*parts[:2], a, *parts[2:], **options) for parts in documents], 1)
        ids = torch.repeat_interleave(torch.tensor(sizes)).int().expand(rows, -1) if len(sizes) > 1 else None
        got = ssd.ssd_scan(types.SimpleNamespace(fuses=False), x, dt, a, b, c, seq_idx=ids, **options)
        seed, inputs = torch.randn_like(want), (x, dt, b, c, a, d, bias)
        grads = [torch.autograd.grad(y, inputs, seed) for y in (got, want)]
        torch.testing.assert_close((got, grads[0]), (want, grads[1]), rtol=1e-3, atol=1e-4)
