"""Decoders that cross-attend to media, as Llama 3.2 Vision's does.

Every rank has all the media states, so this attention needs no communication.
"""

from collections.abc import Callable

import torch

from hf_cp_trainer.engine.job import Job
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.model.introspection import parameters
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.plan.batch import MEDIA_STATES, Inputs
from hf_cp_trainer.plan.segments import Segments

SEES_MEDIA_MASK = "full_text_row_masked_out_mask"  # 0 for each token that sees no image
MEDIA_MASKS = ("cross_attention_mask", SEES_MEDIA_MASK)  # [batch, 1, tokens, ...]


def check_not_packed(inputs: Inputs, segments: Segments) -> None:
    """Refuse a packed batch that has media states."""
    if segments.is_packed and inputs.get(MEDIA_STATES) is not None:
        raise UnsupportedError(
            "This model's text attends to all the images of its sequence, so packed documents would see each other's. "
            "Pad the examples that have images, instead of packing them."
        )


def with_zero_media_states(
    forward: Callable[..., object], inputs: Inputs, segments: Segments, parts: ModelParts, job: Job
) -> Inputs:
    """Add media states of zeros, which change nothing, to a batch that has none while another replica's has.

    This replica would otherwise skip the cross-attention layers, which FSDP2 gathers for all replicas together.
    """
    if SEES_MEDIA_MASK not in parameters(forward):
        return inputs
    batch_size, length = segments.shape
    zero = torch.zeros((), dtype=job.dtype or parts.outer.dtype, device=job.mesh.device)
    states = zero.repeat(batch_size, 1, parts.width)
    return inputs | {MEDIA_STATES: states, SEES_MEDIA_MASK: zero.repeat(batch_size, 1, length, 1)}
