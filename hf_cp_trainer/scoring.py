"""A call that has labels: which exit it takes, and what its loss is divided by."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutput

from . import upstream
from .anatomy import Anatomy, named, vocabulary
from .batch import IGNORE, Batch, check_range, shift, targets_of
from .cut import Call
from .deferred import Deferred
from .loss import sharded_loss
from .session import Session

COUNT = "num_items_in_batch"


def run_with_loss(anatomy: Anatomy, session: Session, forward: Callable[..., Any], batch: Batch, call: Call) -> Any:
    """Divide the standard loss by the step's token count, whatever the model makes of that.

    A loss that the user's `forward` changes, or takes over other labels, is left to be scaled as `Trainer` does.
    """
    targets, custom = targets_of(batch), bool(anatomy.custom)
    head: Any = anatomy.head
    assert head is not None and targets is not None
    if custom:  # it gets a count only if `Trainer` would give it one
        count = batch.pop(COUNT, None) if session.count_is_added else batch.get(COUNT)
    else:
        count = None if anatomy.reads_token_count else batch.pop(COUNT, None)
    here, host = (targets != IGNORE).sum(), targets.cpu()
    scored = host != IGNORE
    if not custom and "ignore_index" not in batch:
        check_range("labels", host[scored], vocabulary(head))
    if batch.get("shift_labels") is not None:  # models compute no loss without `labels`, and some read only them
        batch |= {"labels": shift(targets.flip(1)).flip(1), "shift_labels": targets.contiguous()}
    call.defer = call.defer and hasattr(head, "weight")
    call.scores_padding = bool((scored & ~call.documents.real).any())
    own_labels = _mark(batch["labels"])
    results: list[tuple[Tensor, object]] = []  # each loss, and its mark if it is this batch's mean

    def loss_function(logits: Tensor, labels: Tensor, vocab_size: int, *args: Any, **kwargs: Any) -> Tensor:
        given = named(ForCausalLMLoss, (logits, labels, vocab_size, *args), kwargs) or {}
        is_mean = custom and given.get(COUNT) is None and _mark(labels) == own_labels
        if count is not None and (is_mean or not custom):
            given[COUNT] = here.clamp(min=1) if custom else count
        if not isinstance(logits, Deferred) or logits.head is None or logits.whole is not None:
            loss = ForCausalLMLoss(**given)
        else:
            ignore, wanted = given.get("ignore_index", IGNORE), given.get("shift_labels")
            wanted = shift(labels, ignore) if wanted is None else wanted
            with session.own_randomness(head.training):
                loss = sharded_loss(logits, wanted, given.get(COUNT), ignore, session.liger)
        results.append((loss, _mark(loss) if is_mean else None))
        return loss

    def run() -> Any:
        output = forward(**batch)
        loss = output.get("loss") if isinstance(output, Mapping) else output[0]
        if count is None or not isinstance(loss, Tensor):
            return output
        is_batch_mean = any(mark == _mark(loss) for _, mark in results) if custom else not results
        if not is_batch_mean:
            return output
        loss = loss.where(here > 0, 0) * (here / count)  # from this batch's mean to its part of the step's
        if not isinstance(output, Mapping):
            return (loss, *output[1:])
        output["loss"] = loss  # type: ignore[index]
        return output

    def project(hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(hidden, Deferred) and hidden.head is None and hidden.whole is None and not (args or kwargs):
            return hidden.through(head, vocabulary(head))
        return upstream.call_with_hooks(
            head, hidden.resolve() if isinstance(hidden, Deferred) else hidden, *args, **kwargs
        )

    with ExitStack() as stack:
        for model in anatomy.chain:
            if isinstance(model, PreTrainedModel) and upstream.has_standard_loss(model):
                stack.enter_context(upstream.loss_function_replaced(model, loss_function))
        if not call.defer:
            return run()
        stack.enter_context(upstream.calls_replaced(head, project))
        if anatomy.family.inline_loss and not _overrides_loss(anatomy):
            logits = forward(**batch | {"labels": None}).logits
            return CausalLMOutput(
                loss=loss_function(logits, batch["labels"], logits.shape[-1], count, shift_labels=targets)
            )
        output = run()
    # Nothing deferred may leave the call: FSDP2 would have resharded the head by the time that it is read.
    if isinstance(output, Mapping):
        return CausalLMOutput(loss=output["loss"]) if "loss" in output else dict.fromkeys(output)
    return (output[0],)


def _mark(x: Tensor) -> object:
    """Equal only for the same tensor, unchanged. Changes are not counted in inference mode, so there none is equal."""
    return object() if x.is_inference() else (id(x), upstream.version(x))


def _overrides_loss(anatomy: Anatomy) -> bool:
    """Whether a subclass has changed the `forward` that its family describes."""
    return any(sum("forward" in vars(base) for base in type(module).__mro__[:-2]) > 1 for module in anatomy.custom)
