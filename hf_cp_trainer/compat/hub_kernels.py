"""The kernels that transformers downloads from the hub, by default, whenever a model on a GPU changes its mode."""

from kernels._internals.layer.layer import _CACHED_LAYER
from torch import nn
from transformers import PreTrainedModel


def turn_hub_kernels_off(model: nn.Module) -> None:
    """Take the hub's default kernels out of the model, and keep `train()` and `eval()` from fetching any.

    A model that was loaded with a `kernel_config` keeps them all. Unlike `reset_kernels`, this leaves a `forward` in
    place that Liger or the user has assigned.
    """
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    if any(getattr(module, "kernel_config", None) for module in models):
        return
    for module in models:
        if module.use_kernels:
            module._use_kernels = False
            module._kernels_mode = None
    for module in model.modules():
        for layer in (module, *vars(module).get("_kernel_funcs", {}).values()):
            _restore_forward(layer)


def _restore_forward(layer: nn.Module) -> None:
    kernel = _CACHED_LAYER.get(vars(layer).pop("_kernel_repo", None))
    if kernel is not None and getattr(layer.forward, "__func__", None) is kernel.forward:
        del layer.forward
