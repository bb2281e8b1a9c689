"""TRL. It is never imported here: a job that has not imported it needs none of this."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from hf_cp_trainer.compat.python import patched


def tokenwise_functions() -> dict[type, Sequence[int]]:
    """TRL's heads, which run on `[tokens, hidden]`, and the places of their arguments with a row for each token."""
    known = {
        ("trl.trainer.utils", "_ChunkedLogProbFunction"): (0, 3, 9, 10),
        ("trl.kernels.chunked_divergence", "ChunkedDivergenceFunction"): (0, 3),
    }
    return {getattr(sys.modules[file], name): places for (file, name), places in known.items() if file in sys.modules}


def logit_kernels_declining(kind: type) -> AbstractContextManager:
    """A context in which `selective_log_softmax` and its relatives use plain PyTorch for tensors of this class."""
    utils = sys.modules.get("trl.trainer.utils")
    if utils is None:
        return nullcontext()
    supports = utils._supports_trl_loss_kernel
    return patched(
        utils,
        "_supports_trl_loss_kernel",
        lambda x, *args, **kwargs: not isinstance(x, kind) and supports(x, *args, **kwargs),
    )


@contextmanager
def models_loaded_on_host(trainer: type) -> Iterator[None]:
    """Under FSDP, TRL would load a reference model or a teacher with `device_map="auto"`, over all ranks' GPUs."""
    with ExitStack() as stack:
        for file in {sys.modules[base.__module__] for base in trainer.__mro__ if base.__module__.startswith("trl.")}:
            if load := vars(file).get("create_model_from_path"):
                stack.enter_context(patched(file, "create_model_from_path", partial(load, device_map=None)))
        yield


def completions_sent_by(broadcast: Callable[[Any], Any]) -> AbstractContextManager:
    """A context in which the vLLM server's answer reaches the other ranks through `broadcast`."""

    def broadcast_object_list(objects: list, from_process: int = 0) -> None:
        objects[:] = broadcast(objects)

    return patched(sys.modules["trl.generation.vllm_generation"], "broadcast_object_list", broadcast_object_list)
