"""Embedding image patches with a matrix product, in a tower that has a 3-D convolution for it.

A convolution whose kernel covers its entire input, as in Qwen-VL, is a matrix product. cuDNN is slow at it.
"""

from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.layers.patch import Undoable
from hf_cp_trainer.model.parts import ModelParts


def patch_convolutions(parts: ModelParts) -> list[nn.Conv3d]:
    """Return the towers' 3-D convolutions, apart from those whose `forward` someone has replaced."""
    return [module for module in parts.tower_modules() if type(module) is nn.Conv3d and "forward" not in vars(module)]


def embed_by_product(conv: nn.Conv3d, _: object = None) -> Undoable:
    """Make a convolution use a matrix product for the inputs that allow it."""
    return patched(conv, "forward", partial(_embed_patches, conv))


def _embed_patches(conv: nn.Conv3d, input: Tensor) -> Tensor:
    """Return `conv(input)`, by `F.linear` if the input is `[patches, channels, *kernel_size]`."""
    is_plain = conv.groups == 1 and conv.padding == (0, 0, 0) and conv.dilation == (1, 1, 1)
    if not is_plain or input.shape[1:] != conv.weight.shape[1:]:
        return nn.Conv3d.forward(conv, input)
    return F.linear(input.flatten(1), conv.weight.flatten(1), conv.bias).unflatten(1, (-1, 1, 1, 1))
