"""Which layers can run on a prefix tree."""

from hf_cp_trainer.layers.attention.band import position_biases
from hf_cp_trainer.layers.sparse import sparse_functions
from hf_cp_trainer.model.parts import ModelParts


def layer_that_cannot_share(parts: ModelParts) -> str | None:
    """Name a kind of layer in the model that needs each sequence's tokens to be consecutive, if there is one."""
    if parts.find(sparse_functions):
        return "sparse attention"
    if parts.find(position_biases):
        return "a learned position bias"
    return None
