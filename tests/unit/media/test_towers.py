"""The towers' shares and kernels."""

import pytest
import torch

from hf_cp_trainer.media.patch_embedding import embed_by_product
from hf_cp_trainer.media.shares import balance


def test_balance_covers_all_items_and_is_nearly_even():
    rng = torch.Generator().manual_seed(0)
    for count in range(1, 40):
        costs, ranks = torch.randint(1, 50, (count,), generator=rng).tolist(), 1 + count % 7
        edges = balance(costs, ranks)
        assert edges[0] == 0 and edges[-1] == count and edges == sorted(edges)
        assert len(set(edges)) == min(count, ranks) + 1
        assert max(sum(costs[edges[r] : edges[r + 1]]) for r in range(ranks)) <= sum(costs) / ranks + max(costs)


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"padding": 1}, {"padding": "same"}, {"groups": 2}])
@pytest.mark.parametrize("shape", [(5, 4, 2, 3, 3), (0, 4, 2, 3, 3), (5, 4, 2, 6, 3), (4, 2, 3, 3)])
def test_patches_are_embedded_as_the_convolution_would(options, shape):
    torch.manual_seed(0)
    conv, x = torch.nn.Conv3d(4, 6, (2, 3, 3), **options), torch.randn(shape)
    with embed_by_product(conv):
        got = conv(x)
    torch.testing.assert_close(got, conv(x))
