"""Running a forward call during a step: the same model from outside, with a sharded decoder inside.

A call can begin at any module from the model down to the decoder, since a custom loss may call only the backbone.
"""

from functools import partial, wraps
from typing import Any

import torch
from torch import nn

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import call_with_hooks, calls_replaced, in_backward
from hf_cp_trainer.distributed.agreement import is_value_error_on_every_rank, together
from hf_cp_trainer.distributed.attendance import begin_stage
from hf_cp_trainer.engine.call import Call, own_keys_taken
from hf_cp_trainer.engine.checks import MissingCacheError
from hf_cp_trainer.engine.sharded_model import ShardedModel
from hf_cp_trainer.errors import UnsupportedError, warn_once
from hf_cp_trainer.layers.patch import Undoable
from hf_cp_trainer.loss.logits.tensor import gather_logits
from hf_cp_trainer.media.lazy_embeddings import gather_embeddings
from hf_cp_trainer.media.merge_hook import has_merge_hook
from hf_cp_trainer.model.introspection import named
from hf_cp_trainer.plan.batch import Inputs, has_tokens
from hf_cp_trainer.weights.units import inside_fsdp_root


def run_call(model: ShardedModel, module: nn.Module, inputs: Inputs) -> Any:
    """Call `module` on the full batch, and return what one process would get."""
    inputs = gather_logits(inputs, "forward")
    begin_stage(model.job.mesh.cp, is_loss=True)
    call = Call(model, module, inputs)
    if module in model.parts.wrappers:  # the user's own module: each call of the model that it makes is a new one
        if has_merge_hook(module):
            with together(call.lockstep):
                call.run_merge_hook([module])
        return model.forwards[module](**call.batch.inputs)

    with call.rendezvous, model.applying(model.patches.media, call):
        call.prepare()
        with model.applying(model.patches.call, call):
            if call.loss is None:
                output = module.forward(**call.batch.inputs)
            elif call.returns_only_loss:
                output = call.loss.run_for_loss(module.forward)
            else:
                output = call.loss.run(module.forward)
        return (
            output if torch.is_grad_enabled() else gather_embeddings(output, "output")
        )  # predictions are read on any rank


def _run_or_fall_back(model: ShardedModel, module: nn.Module, inputs: Inputs) -> Any:
    """Run a call. If it is refused for a second model of the step, such as a teacher, run that unsharded."""
    if model.step is None or model.parts.model is model.step.trained:
        return run_call(model, module, inputs)
    try:
        return run_call(model, module, inputs)
    except MissingCacheError:
        raise
    except ValueError as error:
        # A rank that alone went on unsharded would leave the others waiting. A refusal is the same on all.
        if not (isinstance(error, UnsupportedError) or is_value_error_on_every_rank(error)):
            raise
        reason = str(error).split(". ")[0]
    warn_once(f"A second model, {type(model.parts.outer).__name__}, runs unsplit on every rank. {reason}.")
    forward = model.forwards[module]
    with model.paused():
        return forward(**inputs)


# Changes for a step


def begin_calls_at(module: nn.Module, model: ShardedModel) -> Undoable:
    """Make a module's `forward` begin a call, if it is given tokens."""
    forward = model.forwards[module] = module.forward

    @wraps(forward)
    def entry_point(*args: Any, **kwargs: Any) -> Any:
        inputs = named(forward, args, kwargs)
        if module is not model.parts.decoder and (inputs is None or not has_tokens(inputs)):
            if model.step is not None:
                model.step.take_hints(model.parts.model)
            return forward(*args, **kwargs)
        assert inputs is not None
        return inside_fsdp_root(model.parts.model, module, partial(_run_or_fall_back, model, module, inputs))

    return patched(module, "forward", wraps(forward)(torch.compiler.disable(entry_point)))


def call_inside_root(encoder: nn.Module, model: ShardedModel) -> Undoable:
    """Make the embedding or a tower enter FSDP2's root, which holds its weights. A custom loss may call it first."""

    def call(*args: Any, **kwargs: Any) -> Any:
        run = partial(call_with_hooks, encoder, *args, **kwargs)
        return run() if in_backward() else inside_fsdp_root(model.parts.model, encoder, run)

    return calls_replaced(encoder, call)


def generate_unsharded(module: Any, model: ShardedModel) -> Undoable:
    """Make every rank generate on its own, with the ordinary model."""

    def generate(*args: Any, **kwargs: Any) -> Any:
        with model.paused():
            return module.generate(*args, **kwargs)

    return patched(module, "generate", generate)


# Changes for a call, inside which nothing begins another


def join_call(module: nn.Module, call: Call) -> Undoable:
    """Give a module above the decoder its own `forward` back, without those of our keys that it does not take."""
    forward = call.model.forwards[module]
    unwanted = call.own_keys - own_keys_taken(call.parts.below(module))

    @wraps(forward)
    def inner(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **{key: value for key, value in kwargs.items() if key not in unwanted})

    return patched(module, "forward", inner if module in call.modules else module.forward)


def call_directly(encoder: nn.Module, _: Call) -> Undoable:
    """Undo `call_inside_root` during a call, which is inside FSDP2's root already."""
    return calls_replaced(encoder, partial(call_with_hooks, encoder))
