"""Verifying a model of which only the name or the config is given."""

from typing import Any

import torch

from hf_cp_trainer.errors import summarize
from hf_cp_trainer.model.loading import Pretrained, lora_targets
from hf_cp_trainer.verification.compare import Report, verify
from hf_cp_trainer.verification.samples import make_sample
from hf_cp_trainer.verification.shrink import small_model


def verify_config(
    config: Any,
    *,
    checkpoint: Pretrained | None = None,
    lora: bool = False,
    packed: tuple[bool, ...] = (False,),
    **sizes: Any,
) -> tuple[list[Report], list[str]]:
    """Return a report for each value of `packed`, and the kinds of media in the batch."""
    torch.set_num_threads(1)  # the ranks fork from this process
    if config.is_encoder_decoder:
        return [Report("refused", "It is an encoder-decoder model.")] * len(packed), []
    try:
        model = checkpoint.model(dtype=torch.float32) if checkpoint else small_model(config)
        sample = make_sample(model)
    except Exception as error:
        return [Report("not checkable", f"The model could not be built. {summarize(error)}")] * len(packed), []
    model = with_random_lora(model) if lora else model
    reports = []
    for pack in packed:
        batch, reference = (sample.packed(), [sample.batch]) if pack else (sample.batch, None)
        reports.append(verify(model, batch, reference=reference, **sizes))
    return reports, sample.media


def with_random_lora(model: Any) -> Any:
    import peft

    config = peft.LoraConfig(r=4, lora_alpha=1, target_modules=lora_targets(model, model), init_lora_weights=False)
    return peft.get_peft_model(model, config)
