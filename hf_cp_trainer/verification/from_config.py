"""Verifying a model of which only the name or the config is given."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_cp_trainer.errors import summarize
from hf_cp_trainer.model.loading import Pretrained, lora_targets
from hf_cp_trainer.verification.compare import Report, verify
from hf_cp_trainer.verification.samples import make_sample
from hf_cp_trainer.verification.shrink import small_model


def verify_config(
    config: PreTrainedConfig,
    *,
    checkpoint: Pretrained | None = None,
    lora: bool = False,
    packed: tuple[bool, ...] = (False,),
    prefixes: bool = False,
    **options: Any,
) -> tuple[list[Report], list[str]]:
    """Build a model and a random batch, and `verify` them.

    Args:
        config: The model's.
        checkpoint: Its real weights. Without them, the model is small and random.
        lora: Whether to train LoRA adapters instead of all the weights.
        packed: For each run, whether the batch's examples are packed or padded.
        prefixes: Whether the batch's examples have common prefixes, so that it runs as a tree.
        **options: Those of `verify`.

    Returns:
        A report for each run, and the kinds of media in the batch.
    """
    torch.set_num_threads(1)  # the ranks fork from this process
    if config.is_encoder_decoder:
        return [Report("refused", "It is an encoder-decoder model.")] * len(packed), []
    try:
        model = checkpoint.model(dtype=torch.float32) if checkpoint else small_model(config)
        sample = make_sample(model)
    except Exception as error:
        failure = Report("not checkable", f"The model could not be built. {summarize(error)}")
        return [failure] * len(packed), []
    if prefixes:
        sample = sample.with_common_prefixes()
    if lora:
        model = with_random_lora(model)

    reports = []
    for is_packed in packed:
        if is_packed:
            reports.append(verify(model, sample.packed(), reference=[sample.batch], **options))
        else:
            reports.append(verify(model, sample.batch, **options))
    return reports, sample.media


def with_random_lora(model: PreTrainedModel) -> nn.Module:
    """Add LoRA adapters to all linear layers. Both of their matrices are random, so that both get gradients."""
    import peft

    config = peft.LoraConfig(r=4, lora_alpha=1, target_modules=lora_targets(model, model), init_lora_weights=False)
    return peft.get_peft_model(model, config)
