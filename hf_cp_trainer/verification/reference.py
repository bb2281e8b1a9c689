"""The reference: one step of the unmodified model on one process, and how far another step's gradients are from it."""

import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from hf_cp_trainer.compat.torch import plain_name
from hf_cp_trainer.compat.transformers import attention_replaced
from hf_cp_trainer.model import tolerances
from hf_cp_trainer.model.families.registry import Arguments
from hf_cp_trainer.model.introspection import parameters
from hf_cp_trainer.plan.batch import IGNORE, Conventions, Inputs, labels_for, parse_batch

Gradients = dict[str, Tensor]  # by the parameter's name


class StepResult(NamedTuple):
    """What one training step gives."""

    loss: float
    gradients: Gradients


def reference_batches(model: nn.Module, batch: Arguments) -> list[Inputs]:
    """Rewrite a batch so that the unmodified model understands it. Each packed document becomes a batch."""
    takes_padding_mask = "padding_mask" in parameters(_outer_model(model).forward)
    parsed = parse_batch(batch, Conventions(own_padding_mask=takes_padding_mask))
    inputs = dict(parsed.inputs)
    targets = inputs.pop("shift_labels", None)
    if targets is not None:
        inputs["labels"] = labels_for(targets)
    segments = parsed.segments
    if not segments.is_packed:
        return [inputs]

    tensors = {key: x for key, x in inputs.items() if isinstance(x, Tensor)}
    if any(x.shape[:2] != segments.shape for x in tensors.values()):
        raise ValueError("The batch is packed and has media. Give `reference`: the same documents as unpacked batches.")
    document_masks = [(segments.ids == document) & segments.non_padding for document in segments.ids.unique()]
    return [inputs | {key: x[mask][None] for key, x in tensors.items()} for mask in document_masks]


def reference_step(
    model: nn.Module, batches: Sequence[Arguments], perturb: bool = False, dtype: torch.dtype = torch.float32
) -> StepResult:
    """Return the mean loss over all the batches' targets and its gradients, with eager attention and no trainer.

    It raises `ValueError` if they are not finite or not repeatable, since nothing could be compared with them.

    Args:
        model: It is changed, so call this in a process of its own.
        batches: The micro-batches of the step.
        perturb: Change each weight by about its last bit, to see how far rounding alone moves the gradients.
        dtype: That of the weights.
    """
    make_repeatable(model)
    for parameter in model.parameters():  # RoPE's buffers stay in fp32, as they do when a model is loaded
        parameter.data = parameter.data.to(dtype)
        if perturb:
            parameter.data = parameter.data * (1 + 1e-7 * torch.randn_like(parameter))
    counts = [int((batch["labels"][:, 1:] != IGNORE).sum()) for batch in batches]
    weighted_batches = [(batch, count / sum(counts)) for batch, count in zip(batches, counts, strict=True) if count]

    def mean_loss() -> Tensor:
        return torch.stack([model(**batch)["loss"] * weight for batch, weight in weighted_batches]).sum()

    with attention_replaced(_outer_model(model).config.get_text_config(), "eager"):
        loss = mean_loss()
        loss.backward()
        with torch.no_grad():
            repeated_loss = mean_loss()
    gradients = gradients_of(model)
    if not all(x.isfinite().all() for x in (loss, *gradients.values())):
        raise ValueError("Its loss or a gradient is not finite.")
    if abs(repeated_loss - loss) > tolerances.VERIFIED_LOSS * loss:
        raise ValueError("It gives another loss each time, even without dropout.")
    return StepResult(loss.item(), gradients)


def make_repeatable(model: nn.Module) -> None:
    """Put a model in fp32 and in training mode without dropout, jitter or a cache, and silence this process."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    model.float().train().zero_grad()
    for module in model.modules():
        _turn_off_randomness(module)
        _turn_off_randomness(getattr(module, "config", None))


def _turn_off_randomness(owner: object) -> None:
    """Set the dropout and jitter rates of a module or a config to 0, and `use_cache` to `False` as `Trainer` does."""
    attributes = getattr(owner, "__dict__", {})
    for name, value in attributes.items():
        is_rate = "drop" in name or "jitter" in name or (name == "p" and "Drop" in type(owner).__name__)
        if is_rate and isinstance(value, float):
            attributes[name] = 0.0
        elif name == "use_cache":
            attributes[name] = False


def gradients_of(model: nn.Module) -> Gradients:
    """Return a full copy of each trainable parameter's gradient, or zeros. Under FSDP2, every rank must call it."""
    gradients = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            full = grad.full_tensor() if isinstance(grad, DTensor) else grad.detach()
            gradients[plain_name(name)] = full.clone()
    return gradients


def relative_errors(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    """Return each gradient's distance from the expected one, relative to that one's norm. A NaN counts as infinite."""
    norms = {name: x.double().norm() for name, x in expected.items()}
    floor = 1e-3 * torch.stack(list(norms.values())).norm()  # for the gradients that are zero but for rounding
    errors = {}
    for name, x in expected.items():
        distance = (actual[name] - x).double().norm().nan_to_num(torch.inf)
        errors[name] = float(distance / (norms[name] + floor))
    return errors


def _outer_model(model: nn.Module) -> PreTrainedModel:
    """Return the outermost Hugging Face model, or `model` itself if it holds none."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)
