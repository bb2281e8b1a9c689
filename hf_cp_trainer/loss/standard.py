"""The model's own next-token loss, for a call that has labels."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutput

from hf_cp_trainer.compat.torch import tensor_version
from hf_cp_trainer.compat.transformers import has_standard_loss, loss_function_replaced
from hf_cp_trainer.loss.chunked import summed_cross_entropy
from hf_cp_trainer.loss.logits.graph import Lazy
from hf_cp_trainer.loss.logits.tensor import ShardedLogits
from hf_cp_trainer.model.introspection import named
from hf_cp_trainer.model.parts import ModelParts, vocabulary
from hf_cp_trainer.plan.batch import IGNORE, Batch, Inputs, check_range, labels_for, shift
from hf_cp_trainer.plan.scale import COUNT, LossScale
from hf_cp_trainer.plan.shard_plan import ShardPlan


class StandardLoss:
    """Makes one call's cross-entropy follow the step's `LossScale`, whatever the model makes of a token count.

    A loss that the user's `forward` changes, or takes over other labels, is left to be scaled as `Trainer` does.
    """

    def __init__(self, parts: ModelParts, batch: Batch, plan: ShardPlan) -> None:
        assert parts.head is not None and batch.targets is not None and plan.targets is not None
        self.parts, self.head, self.targets = parts, parts.head, batch.targets
        self.scale = plan.scale
        self.is_custom, self.scored = bool(parts.custom), (batch.targets != IGNORE).sum()
        self.inputs = {key: value for key, value in batch.inputs.items() if key != COUNT or self.is_custom}
        if self.inputs.get("shift_labels") is not None:  # models compute no loss without `labels`
            self.inputs |= {"labels": labels_for(self.targets), "shift_labels": self.targets.contiguous()}
        self._on_host = on_host = plan.targets
        if not self.is_custom and "ignore_index" not in self.inputs:
            check_range("labels", on_host[on_host != IGNORE], vocabulary(self.head))
        self.scores_padding = bool(((on_host != IGNORE) & ~batch.segments.non_padding).any())
        self._own_labels = _mark(self.inputs["labels"])
        self._results: list[tuple[Tensor, object]] = []  # each loss, and its mark if it is this batch's mean

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for model in self.parts.chain:
                if isinstance(model, PreTrainedModel) and has_standard_loss(model):
                    stack.enter_context(loss_function_replaced(model, self._loss_function))
            yield

    def run(self, forward: Callable[..., Any]) -> Any:
        output = forward(**self.inputs)
        loss = output.get("loss") if isinstance(output, Mapping) else output[0]
        if not (isinstance(loss, Tensor) and self._is_batch_mean(loss)):
            return output
        loss = self.scale.from_mean(loss, self.scored)
        if not isinstance(output, Mapping):
            return (loss, *output[1:])
        output["loss"] = loss  # type: ignore[index]
        return output

    def run_for_loss(self, forward: Callable[..., Any]) -> Any:
        """Return the loss alone."""
        if self.parts.family.inline_loss and not _overrides_forward(self.parts):
            logits = forward(**self.inputs | {"labels": None}).logits
            loss = self._loss_function(logits, self.inputs["labels"], logits.shape[-1], shift_labels=self.targets)
            return CausalLMOutput(loss=loss)
        output = self.run(forward)
        if isinstance(output, Mapping):
            return CausalLMOutput(loss=output["loss"]) if "loss" in output else dict.fromkeys(output)
        return (output[0],)

    def _is_batch_mean(self, loss: Tensor) -> bool:
        if self.is_custom:
            return any(mark == _mark(loss) for _, mark in self._results)
        return not self._results  # the model spells its loss out

    def _loss_function(self, logits: Tensor, labels: Tensor, vocab_size: int, *args: Any, **kwargs: Any) -> Tensor:
        given = named(ForCausalLMLoss, (logits, labels, vocab_size, *args), kwargs) or {}
        scale = LossScale.given(given.get(COUNT))
        is_mean = self.is_custom and scale.tokens is None and _mark(labels) == self._own_labels
        if self.scale.tokens is not None and not self.is_custom:
            scale = self.scale
        elif (
            self.scale.tokens is not None and is_mean
        ):  # `run` rescales it, if the user's `forward` returns it as it is
            scale = LossScale.given(self.scored.clamp(min=1))
        loss = self._cross_entropy(given, scale)
        self._results.append((loss, _mark(loss) if is_mean else None))
        return loss

    def _cross_entropy(self, given: Inputs, scale: LossScale) -> Tensor:
        logits, ignore, targets = given["logits"], given.get("ignore_index", IGNORE), given.get("shift_labels")
        targets = shift(given["labels"], ignore) if targets is None else targets
        if isinstance(logits, ShardedLogits) and _fits(logits.lazy, targets):
            total = summed_cross_entropy(logits.lazy, self._on_host if self._are_own(given) else targets, ignore)
            if total is not None:
                return scale.from_sum(total, (targets != ignore).sum())
        return ForCausalLMLoss(**given | {COUNT: scale.tokens})

    def _are_own(self, given: Inputs) -> bool:
        """Whether the loss is to score the batch's own targets. Reading their copy does not wait for the device."""
        is_plain = not self.is_custom and "ignore_index" not in given
        is_shifted = any(x.get("shift_labels") is not None for x in (given, self.inputs))
        return is_plain and not is_shifted and _mark(given["labels"]) == self._own_labels


def _fits(logits: Lazy, targets: Tensor) -> bool:
    is_last = logits.axis == logits.ndim - 1 and not logits.folded
    return is_last and logits.node.context is not None and logits.tokens.numel() == targets.numel()


def _mark(x: Tensor) -> object:
    """Equal only for the same tensor, unchanged. Changes are not counted in inference mode, so there none is equal."""
    return object() if x.is_inference() else (id(x), tensor_version(x))


def _overrides_forward(parts: ModelParts) -> bool:
    """Whether a subclass has changed the `forward` that its family describes."""
    return any(sum("forward" in vars(base) for base in type(module).__mro__[:-2]) > 1 for module in parts.custom)
