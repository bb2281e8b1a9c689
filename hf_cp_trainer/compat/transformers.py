"""Private names of transformers' models and configs, and workarounds for their faults."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, masking_utils
from transformers.generation import utils as generation_utils
from transformers.integrations import moe
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.utils import ModelOutput

from hf_cp_trainer.compat.python import defining_module, patched
from hf_cp_trainer.compat.torch import Context, checkpoints_wrapped, forward_hooks, hooks_filtered

# What transformers, and PEFT after it, put on the modules of a model that is sharded as it loads.
_PARALLELISM_ATTRIBUTES = (
    "_is_distributed_loading_by_transformers", "_mesh_manager", "_device_mesh", "_tp_size", "_fsdp_size", "_is_hooked",
    "_unit_mesh", "_hf_tp_plan", "_hf_device_mesh",
)  # fmt: skip


def attention_of(config: PreTrainedConfig) -> str | None:
    """Return the name of the config's attention function, such as "sdpa"."""
    return getattr(config, "_attn_implementation", None)


def attention_replaced(config: PreTrainedConfig, name: str) -> Context:
    """Return a context in which this config, and none of its sub-configs, names another attention function."""
    return patched(config, "_attn_implementation_internal", name)


@contextmanager
def input_gradients_unforced(model: nn.Module) -> Iterator[None]:
    """Skip the hook by which an embedding's output requires a gradient. Only reentrant checkpoints need that."""

    def is_kept(hook: Callable) -> bool:
        return not getattr(hook, "__name__", "").startswith("make_inputs_require_grad")

    with checkpoints_wrapped(model.modules(), _call_checkpoint), ExitStack() as stack:
        for module in model.modules():
            hooks = forward_hooks(module)
            if not all(is_kept(hook) for table in hooks.values() for hook in table.values()):
                stack.enter_context(hooks_filtered(module, hooks, is_kept))
        yield


def _call_checkpoint(_: nn.Module, checkpoint: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(*args, **kwargs)


def remove_parallelism(model: nn.Module) -> None:
    """Take out what `from_pretrained(distributed_config=...)` has done to a model, but for its weights and FSDP2."""
    for module in model.modules():
        attributes = vars(module)
        if "forward" in attributes and defining_module(attributes["forward"]).startswith("transformers.distributed."):
            del attributes["forward"]
        for key, hook in list(module._forward_pre_hooks.items()):
            if defining_module(hook).startswith("transformers.distributed."):
                del module._forward_pre_hooks[key]
        if attributes.get("_is_expert_parallel"):
            attributes.update(_is_expert_parallel=False, num_experts=len(next(module.parameters())))
        for name in _PARALLELISM_ATTRIBUTES:
            attributes.pop(name, None)
        if isinstance(module, PreTrainedModel):
            vars(module.config).pop("distributed_config", None)


def shifts_labels(model: nn.Module) -> bool:
    """Whether the loss of the model's class scores each token against the next one's label."""
    return LOSS_MAPPING.get(getattr(model, "loss_type", None) or "", ForCausalLMLoss) is ForCausalLMLoss


def has_standard_loss(model: nn.Module) -> bool:
    """Whether `model.loss_function` is next-token cross-entropy. Reading that property would log a warning."""
    return shifts_labels(model) and vars(model).get("_loss_function", ForCausalLMLoss) is ForCausalLMLoss


def loss_function_replaced(model: nn.Module, function: Callable[..., Tensor]) -> Context:
    """Return a context in which `function` is the model's `loss_function`."""
    return patched(model, "_loss_function", function)


def never_saved(model: nn.Module) -> Iterable[str]:
    """Return the names of the weights that `save_pretrained` leaves out."""
    return getattr(model, "_keys_to_ignore_on_save", None) or ()


grouped_linear = moe._grouped_linear


def apply_gate(experts: Any, gate_and_up: Tensor) -> Tensor:
    """Run the experts' own gated activation."""
    return experts._apply_gate(gate_and_up)


def is_expert_parallel(experts: nn.Module) -> bool:
    return bool(experts._is_expert_parallel)


def grouped_experts_wrapped(around: Callable[..., Tensor]) -> Context:
    """Return a context in which experts that would train on grouped products call `around(stock, module, ...)`."""
    functions = moe.ALL_EXPERTS_FUNCTIONS
    wrapped = {name: partial(around, functions._global_mapping[name]) for name in ("auto", "grouped_mm")}
    return patched(functions, "_local_mapping", wrapped | functions._local_mapping)


def without_offload(checkpoint: Callable[..., Any]) -> Callable[..., Any]:
    """Return the plain form of the checkpoint function for `offload=True`, which copies on the compute stream."""
    if isinstance(checkpoint, partial) and defining_module(checkpoint) == PreTrainedModel.__module__:
        return partial(torch.utils.checkpoint.checkpoint, **checkpoint.keywords)
    return checkpoint


def full_masks_kept() -> Context:
    """Return a context in which a bidirectional mask is built even with no padding. Else SDPA obeys `is_causal`."""
    return patched(masking_utils, "_ignore_bidirectional_mask_sdpa", lambda *_, **__: False)


def prefill_wrapped(model: PreTrainedModel, wrapper: Callable[..., ModelOutput]) -> Context:
    """Make `generate` call `wrapper(prefill, input_ids, generation_config, model_kwargs)` for its first forward."""
    return patched(model, "_prefill", partial(wrapper, model._prefill))


def take_encoded_features(output: ModelOutput, indices: Tensor) -> ModelOutput:
    """Return some of the features that `generate` has encoded ahead of its prefill, by their flat indices."""
    return generation_utils._slice_mm_encoder_output(output, indices)
