"""Embedding image patches by a matrix product, where a tower has a 3-D convolution that cuDNN is slow at."""

from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.layers.patch import Undoable
from hf_cp_trainer.model.parts import ModelParts


def patch_convolutions(parts: ModelParts) -> list[nn.Conv3d]:
    """Return the towers' 3-D convolutions, unless someone has replaced their `forward`."""
    return [module for module in parts.tower_modules() if type(module) is nn.Conv3d and "forward" not in vars(module)]


def embed_by_product(conv: nn.Conv3d, _: object = None) -> Undoable:
    return patched(conv, "forward", partial(_embed_patches, conv))


def _embed_patches(conv: nn.Conv3d, input: Tensor) -> Tensor:
    """A kernel that covers its whole input is a matrix product."""
    is_plain = (conv.groups, conv.padding, conv.dilation) == (1, (0, 0, 0), (1, 1, 1))
    if not is_plain or input.shape[1:] != conv.weight.shape[1:]:
        return nn.Conv3d.forward(conv, input)
    return F.linear(input.flatten(1), conv.weight.flatten(1), conv.bias).unflatten(1, (-1, 1, 1, 1))
