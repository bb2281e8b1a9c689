"""Exact context parallelism for unmodified Hugging Face models, as a drop-in `Trainer` or `Accelerator`."""

from hf_cp_trainer.config import ContextParallelConfig
from hf_cp_trainer.data.collator import ChatCollator
from hf_cp_trainer.data.files import read_chats
from hf_cp_trainer.data.packing import PackingCollator
from hf_cp_trainer.data.sampler import PackingSampler
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.integrations.accelerate.accelerator import ContextParallelAccelerator
from hf_cp_trainer.integrations.trainer.core import ContextParallelTrainer
from hf_cp_trainer.model.families import Family, Items, register_family
from hf_cp_trainer.model.loading import Pretrained
from hf_cp_trainer.verification.compare import Report, verify

__all__ = [
    "ChatCollator",
    "ContextParallelAccelerator",
    "ContextParallelConfig",
    "ContextParallelTrainer",
    "Family",
    "Items",
    "PackingCollator",
    "PackingSampler",
    "Pretrained",
    "Report",
    "UnsupportedError",
    "read_chats",
    "register_family",
    "verify",
]
