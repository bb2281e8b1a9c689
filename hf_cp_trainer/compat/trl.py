"""TRL's private names. TRL is never imported here: a job that has not imported it needs none of this."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor

from hf_cp_trainer.compat.python import patched

# TRL's autograd functions that apply a head to `[tokens, hidden]`, and the positions of their per-token arguments.
_HEAD_FUNCTIONS = {
    ("trl.trainer.utils", "_ChunkedLogProbFunction"): (0, 3, 9, 10),
    ("trl.kernels.chunked_divergence", "ChunkedDivergenceFunction"): (0, 3),
}


def tokenwise_functions() -> dict[type, Sequence[int]]:
    """Map each of TRL's head functions that has been imported to the positions of its per-token arguments."""
    return {
        getattr(sys.modules[module], name): positions
        for (module, name), positions in _HEAD_FUNCTIONS.items()
        if module in sys.modules
    }


def logit_kernels_disabled_for(tensor_class: type) -> AbstractContextManager:
    """Return a context in which `selective_log_softmax` and the like use plain PyTorch for tensors of this class."""
    utils = sys.modules.get("trl.trainer.utils")
    if utils is None:
        return nullcontext()
    stock_supports_kernel = utils._supports_trl_loss_kernel

    def supports_kernel(logits: Tensor, *args: Any, **kwargs: Any) -> bool:
        return not isinstance(logits, tensor_class) and stock_supports_kernel(logits, *args, **kwargs)

    return patched(utils, "_supports_trl_loss_kernel", supports_kernel)


@contextmanager
def models_loaded_on_host(trainer_class: type) -> Iterator[None]:
    """Make a TRL trainer load its reference model or teacher on the host.

    Under FSDP it would use `device_map="auto"`, which spreads the model over all ranks' GPUs.
    """
    modules = {sys.modules[base.__module__] for base in trainer_class.__mro__ if base.__module__.startswith("trl.")}
    with ExitStack() as stack:
        for module in modules:
            if load := vars(module).get("create_model_from_path"):
                stack.enter_context(patched(module, "create_model_from_path", partial(load, device_map=None)))
        yield


def completions_sent_by(broadcast: Callable[[list], list]) -> AbstractContextManager:
    """Return a context in which the vLLM server's answer is sent to the other ranks by `broadcast`."""

    def broadcast_object_list(objects: list, from_process: int = 0) -> None:
        objects[:] = broadcast(objects)

    return patched(sys.modules["trl.generation.vllm_generation"], "broadcast_object_list", broadcast_object_list)
