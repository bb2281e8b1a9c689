"""Media that the decoder attends to, as Llama 3.2 Vision's does. Every rank has them whole, so nothing is exchanged."""

from collections.abc import Callable
from typing import Any

import torch

from hf_cp_trainer.engine.step import Job
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.model.introspection import parameters
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.sequence.batch import MEDIA_STATES, Inputs
from hf_cp_trainer.sequence.documents import Documents

ROW_MASK = "full_text_row_masked_out_mask"
MEDIA_MASKS = ("cross_attention_mask", ROW_MASK)  # [rows, 1, tokens, ...]


def check_not_packed(inputs: Inputs, documents: Documents) -> None:
    if documents.packed and inputs.get(MEDIA_STATES) is not None:
        raise UnsupportedError(
            "This model's text attends to all the images of its row, so packed documents would see each other's. "
            "Pad the rows that have images, instead of packing them."
        )


def with_same_layers(
    forward: Callable[..., Any], inputs: Inputs, documents: Documents, parts: ModelParts, job: Job
) -> Inputs:
    """A batch without media skips the cross-attention layers, which FSDP2 gathers for all replicas together.

    So if another replica has media, this one attends to zeros, which change nothing.
    """
    has_none = inputs.get(MEDIA_STATES) is None
    if ROW_MASK not in parameters(forward) or job.mesh.lockstep(parts.model).all_true(has_none) or not has_none:
        return inputs
    rows, length = documents.real.shape
    zero = torch.zeros((), dtype=job.dtype or parts.outer.dtype, device=job.mesh.device)
    return inputs | {MEDIA_STATES: zero.repeat(rows, 1, parts.width), ROW_MASK: zero.repeat(rows, 1, length, 1)}
