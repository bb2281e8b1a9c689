"""Bringing the completions of one prompt together again, after GRPO or RLOO has shuffled them.

A completion only moves between micro-batches of one optimizer step, so that step trains on the same ones.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from hf_cp_trainer.compat.trl import completions_reordered, optimizer_steps_of
from hf_cp_trainer.data.prefixes import MIN_PREFIX_TOKENS
from hf_cp_trainer.distributed.batches import fingerprint
from hf_cp_trainer.plan.branches import MIN_SAVED_FRACTION


def completions_grouped(trainer: Trainer) -> AbstractContextManager[None]:
    """Return a context in which the trainer sorts each optimizer step's completions by their prompt."""
    return completions_reordered(trainer, partial(_order_by_prompt, trainer))


def _order_by_prompt(trainer: Trainer, batch: Mapping[str, Any]) -> Tensor:
    """Return the new order. With short prompts it stays TRL's, which sorts by length to save padding."""
    prompts = batch["prompt_ids"].cpu()
    min_tokens = max(MIN_PREFIX_TOKENS * len(prompts), 2 * MIN_SAVED_FRACTION * int(batch["completion_mask"].sum()))
    if batch["prompt_mask"].sum() < min_tokens:
        return torch.arange(len(prompts))
    pixels = batch.get("pixel_values")
    if pixels is None or len(pixels) != len(prompts):
        pixels = [None] * len(prompts)
    hashes = [fingerprint([prompt, media], samples=True) for prompt, media in zip(prompts, pixels, strict=True)]
    steps = optimizer_steps_of(trainer, len(prompts)).tolist()
    return torch.tensor(sorted(range(len(prompts)), key=lambda place: (steps[place], hashes.index(hashes[place]))))
