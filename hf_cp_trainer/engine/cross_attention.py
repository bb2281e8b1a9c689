"""Media that the decoder attends to, as Llama 3.2 Vision's does. Every rank has them whole, so nothing is exchanged."""

from collections.abc import Callable
from typing import Any

import torch

from hf_cp_trainer.engine.job import Job
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.model.introspection import parameters
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.plan.batch import MEDIA_STATES, Inputs
from hf_cp_trainer.plan.segments import Segments

ROW_MASK = "full_text_row_masked_out_mask"
MEDIA_MASKS = ("cross_attention_mask", ROW_MASK)  # [rows, 1, tokens, ...]


def check_not_packed(inputs: Inputs, segments: Segments) -> None:
    if segments.is_packed and inputs.get(MEDIA_STATES) is not None:
        raise UnsupportedError(
            "This model's text attends to all the images of its row, so packed documents would see each other's. "
            "Pad the rows that have images, instead of packing them."
        )


def with_zero_media_states(
    forward: Callable[..., Any], inputs: Inputs, segments: Segments, parts: ModelParts, job: Job
) -> Inputs:
    """For a batch without media, when another replica's has some. It then attends to zeros, which change nothing.

    It would otherwise skip the cross-attention layers, which FSDP2 gathers for all replicas together.
    """
    if ROW_MASK not in parameters(forward):
        return inputs
    batch_size, length = segments.shape
    zero = torch.zeros((), dtype=job.dtype or parts.outer.dtype, device=job.mesh.device)
    states = zero.repeat(batch_size, 1, parts.width)
    return inputs | {MEDIA_STATES: states, ROW_MASK: zero.repeat(batch_size, 1, length, 1)}
