"""Verifying a model of which only the name or the config is given."""

from typing import Any

import torch

from hf_cp_trainer.verification.compare import Report, verify
from hf_cp_trainer.verification.ranks import summarize
from hf_cp_trainer.verification.samples import make_sample
from hf_cp_trainer.verification.shrink import auto_class, small_model


def verify_config(
    config: Any, *, checkpoint: str | None = None, lora: bool = False, packed: tuple[bool, ...] = (False,), **sizes: Any
) -> tuple[list[Report], list[str]]:
    """Return a report for each value of `packed`, and the kinds of media in the batch."""
    torch.set_num_threads(1)  # the ranks fork from this process
    if config.is_encoder_decoder:
        return [Report("refused", "It is an encoder-decoder model.")] * len(packed), []
    try:
        model = (
            auto_class(config).from_pretrained(checkpoint, dtype=torch.float32) if checkpoint else small_model(config)
        )
        sample = make_sample(model)
    except Exception as error:
        return [Report("not checkable", f"The model could not be built. {summarize(error)}")] * len(packed), []
    model = _with_lora(model) if lora else model
    reports = []
    for pack in packed:
        batch, reference = (sample.packed(), [sample.batch]) if pack else (sample.batch, None)
        reports.append(verify(model, batch, reference=reference, **sizes))
    return reports, sample.media


def _with_lora(model: Any) -> Any:
    try:
        import peft
    except ImportError:
        raise ValueError("`--lora` needs PEFT. Install it with `pip install 'hf-cp-trainer[peft]'`.") from None

    linears = [name for name, module in model.named_modules() if type(module).__name__ in ("Linear", "Conv1D")]
    # PEFT refuses a Mamba layer's `out_proj`, and some layers read these weights without calling them.
    targets = [name for name in linears if not name.endswith(("lm_head", "out_proj", "dt_proj", "router", ".gate"))]
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, lora_alpha=1, target_modules=targets, init_lora_weights=False)
    )
