"""Exact context parallelism for unmodified Hugging Face models, as a drop-in `Trainer` or `Accelerator`."""

from importlib import import_module
from typing import TYPE_CHECKING

from hf_cp_trainer.version import __version__ as __version__

if TYPE_CHECKING:
    from hf_cp_trainer.config import ContextParallelConfig as ContextParallelConfig
    from hf_cp_trainer.data.collator import ChatCollator as ChatCollator
    from hf_cp_trainer.data.files import read_chats as read_chats
    from hf_cp_trainer.data.packing import PackingCollator as PackingCollator
    from hf_cp_trainer.data.sampler import PackingSampler as PackingSampler
    from hf_cp_trainer.errors import UnsupportedError as UnsupportedError
    from hf_cp_trainer.integrations.accelerate.accelerator import (
        ContextParallelAccelerator as ContextParallelAccelerator,
    )
    from hf_cp_trainer.integrations.trainer.core import ContextParallelTrainer as ContextParallelTrainer
    from hf_cp_trainer.model.families import Family as Family
    from hf_cp_trainer.model.families import Items as Items
    from hf_cp_trainer.model.families import register_family as register_family
    from hf_cp_trainer.model.loading import Pretrained as Pretrained
    from hf_cp_trainer.verification.compare import Report as Report
    from hf_cp_trainer.verification.compare import verify as verify

# Each exported name, and its module. They are imported on first use, so that `hf-cp-trainer --help` needs no torch.
_MODULES = {
    "ChatCollator": "data.collator",
    "ContextParallelAccelerator": "integrations.accelerate.accelerator",
    "ContextParallelConfig": "config",
    "ContextParallelTrainer": "integrations.trainer.core",
    "Family": "model.families",
    "Items": "model.families",
    "PackingCollator": "data.packing",
    "PackingSampler": "data.sampler",
    "Pretrained": "model.loading",
    "Report": "verification.compare",
    "UnsupportedError": "errors",
    "read_chats": "data.files",
    "register_family": "model.families",
    "verify": "verification.compare",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
