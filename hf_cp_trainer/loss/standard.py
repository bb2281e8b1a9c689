"""The model's own next-token loss, for a call that has labels.

The model's `loss_function` is replaced for the call, for two reasons. Sharded logits then take the fast path in
`chunked.py`. And the loss is divided by the optimizer step's token count, whether or not the model would pass
`num_items_in_batch` on.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutput
from transformers.utils import ModelOutput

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

Forward = Callable[..., ModelOutput]  # it may also return a dict or a tuple


class _ComputedLoss(NamedTuple):
    """A result of the replaced `loss_function`."""

    loss: Tensor  # kept, so that no other tensor gets its `id`
    mean_stamp: Hashable | None  # its `_stamp`, if it is the mean over the batch's own labels


class StandardLoss:
    """Makes one call's cross-entropy follow the step's `LossScale`.

    There are three cases:

    - A library's `forward` calls `loss_function`. That applies the scale directly.
    - A library's `forward` computes its mean loss itself. `run` rescales the result.
    - The user's `forward` calls `loss_function`, and may go on to change the loss. So it gets the batch's mean, which
      `run` rescales only if it comes back unchanged. Any other loss is left to be scaled as `Trainer` does.

    Attributes:
        scores_padding: Whether a padding token has a target.
    """

    def __init__(self, parts: ModelParts, batch: Batch, plan: ShardPlan) -> None:
        assert parts.head is not None and batch.targets is not None and plan.targets is not None
        self._parts = parts
        self._scale = plan.scale
        self._targets = batch.targets
        self._host_targets = plan.targets
        self._num_targets = (batch.targets != IGNORE).sum()
        self._has_custom_forward = bool(parts.custom)

        self._inputs = {key: value for key, value in batch.inputs.items() if key != COUNT or self._has_custom_forward}
        if self._inputs.get("shift_labels") is not None:  # models compute no loss without `labels`
            self._inputs |= {"labels": labels_for(self._targets), "shift_labels": self._targets.contiguous()}
        is_scored = plan.targets != IGNORE
        if not self._has_custom_forward and "ignore_index" not in self._inputs:
            check_range("labels", plan.targets[is_scored], vocabulary(parts.head))
        self.scores_padding = bool((is_scored & ~batch.segments.non_padding).any())
        self._labels_stamp = _stamp(self._inputs["labels"])
        self._computed: list[_ComputedLoss] = []

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Replace the `loss_function` of each model in the chain whose loss is next-token cross-entropy."""
        with ExitStack() as stack:
            for model in self._parts.chain:
                if isinstance(model, PreTrainedModel) and has_standard_loss(model):
                    stack.enter_context(loss_function_replaced(model, self._loss_function))
            yield

    def run(self, forward: Forward) -> ModelOutput:
        """Call `forward` on the batch, and return its output with the loss at the step's scale."""
        output = forward(**self._inputs)
        is_mapping = isinstance(output, Mapping)
        loss = output.get("loss") if is_mapping else output[0]
        if not (isinstance(loss, Tensor) and self._is_batch_mean(loss)):
            return output
        loss = self._scale.from_mean(loss, self._num_targets)
        if not is_mapping:
            return (loss, *output[1:])
        output["loss"] = loss
        return output

    def run_for_loss(self, forward: Forward) -> ModelOutput:
        """Do as `run` does, for a caller that reads only the loss. The output keeps nothing else alive."""
        if self._parts.family.inline_loss and not any(map(_overrides_forward, self._parts.custom)):
            logits = forward(**self._inputs | {"labels": None}).logits
            loss = self._loss_function(logits, self._inputs["labels"], logits.shape[-1], shift_labels=self._targets)
            return CausalLMOutput(loss=loss)
        output = self.run(forward)
        if not isinstance(output, Mapping):
            return (output[0],)
        if "loss" not in output:
            return dict.fromkeys(output)  # so that the trainer's error can list the keys
        return CausalLMOutput(loss=output["loss"])

    def _is_batch_mean(self, loss: Tensor) -> bool:
        """Whether the loss that `forward` returned is the mean over this batch's targets, and still needs the scale."""
        if self._has_custom_forward:
            return any(computed.mean_stamp == _stamp(loss) for computed in self._computed)
        return not self._computed  # the model has computed its loss without `loss_function`

    def _loss_function(self, logits: Tensor, labels: Tensor, vocab_size: int, *args: Any, **kwargs: Any) -> Tensor:
        """Take the place of transformers' `ForCausalLMLoss`, with its signature."""
        arguments = named(ForCausalLMLoss, (logits, labels, vocab_size, *args), kwargs) or {}
        scale = LossScale.given(arguments.get(COUNT))
        is_batch_mean = self._has_custom_forward and scale.tokens is None and _stamp(labels) == self._labels_stamp
        if self._scale.tokens is not None:
            if not self._has_custom_forward:
                scale = self._scale
            elif is_batch_mean:  # the same mean, but 0 and not NaN for a batch without targets
                scale = LossScale.given(self._num_targets.clamp(min=1))
        loss = self._cross_entropy(arguments, scale)
        self._computed.append(_ComputedLoss(loss, _stamp(loss) if is_batch_mean else None))
        return loss

    def _cross_entropy(self, arguments: Inputs, scale: LossScale) -> Tensor:
        """Return `ForCausalLMLoss(**arguments)` at this scale, in one chunked pass if the logits allow it."""
        logits = arguments["logits"]
        ignore_index = arguments.get("ignore_index", IGNORE)
        targets = arguments.get("shift_labels")
        if targets is None:
            targets = shift(arguments["labels"], ignore_index)
        if isinstance(logits, ShardedLogits) and _is_sharded_per_target(logits.lazy, targets):
            # Reading the plan's copy of the targets does not wait for the device.
            targets_to_read = self._host_targets if self._scores_own_targets(arguments) else targets
            total = summed_cross_entropy(logits.lazy, targets_to_read, ignore_index)
            if total is not None:
                return scale.from_sum(total, (targets != ignore_index).sum())
        return ForCausalLMLoss(**arguments | {COUNT: scale.tokens})

    def _scores_own_targets(self, arguments: Inputs) -> bool:
        """Whether these arguments of `loss_function` are sure to give the targets that the plan has."""
        if self._has_custom_forward or "ignore_index" in arguments:
            return False
        if arguments.get("shift_labels") is not None or self._inputs.get("shift_labels") is not None:
            return False
        return _stamp(arguments["labels"]) == self._labels_stamp


def _is_sharded_per_target(logits: Lazy, targets: Tensor) -> bool:
    """Whether the logits are still sharded, and are `[..., vocabulary]` with one token for each target."""
    if logits.axis != logits.ndim - 1 or logits.folded:
        return False
    return logits.node.is_sharded and logits.tokens.numel() == targets.numel()


def _stamp(x: Tensor) -> Hashable:
    """Return a value that is equal only for the same tensor, unchanged.

    Changes are not counted in inference mode, so there no two stamps are equal.
    """
    return object() if x.is_inference() else (id(x), tensor_version(x))


def _overrides_forward(module: nn.Module) -> bool:
    """Whether the module is of a subclass that has changed the `forward` which its family describes."""
    classes = type(module).__mro__[:-2]  # without `nn.Module` and `object`
    return len([cls for cls in classes if "forward" in vars(cls)]) > 1
