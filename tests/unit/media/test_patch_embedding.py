"""The matrix product that takes the place of a tower's 3-D convolution."""

import pytest
import torch

from hf_cp_trainer.media.patch_embedding import embed_by_product


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"padding": 1}, {"padding": "same"}, {"groups": 2}])
@pytest.mark.parametrize("shape", [(5, 4, 2, 3, 3), (0, 4, 2, 3, 3), (5, 4, 2, 6, 3), (4, 2, 3, 3)])
def test_patches_are_embedded_as_the_convolution_would(options, shape):
    torch.manual_seed(0)
    conv = torch.nn.Conv3d(4, 6, (2, 3, 3), **options)
    x = torch.randn(shape)
    with embed_by_product(conv):
        got = conv(x)
    torch.testing.assert_close(got, conv(x))
