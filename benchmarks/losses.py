"""Losses as people write them for `Trainer`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def weighted(model: Any, inputs: dict[str, Tensor], **_: Any) -> Tensor:
    """Cross-entropy with a weight for each token."""
    labels = inputs.pop("labels")[0, 1:]
    weights = (labels != -100) * (1 + labels % 3)
    each = F.cross_entropy(model(**inputs).logits[0, :-1].float(), labels, reduction="none")
    return each @ weights.float() / weights.sum()


def distill(model: Any, inputs: dict[str, Tensor], **_: Any) -> Tensor:
    """The divergence from the model without its adapters."""
    del inputs["labels"]
    with torch.no_grad(), model.disable_adapter():
        teacher = (model(**inputs).logits / 2).softmax(-1)
    return F.kl_div((model(**inputs).logits / 2).log_softmax(-1), teacher, reduction="none").sum(-1).mean()


LOSSES = {"weighted": weighted, "distill": distill}
