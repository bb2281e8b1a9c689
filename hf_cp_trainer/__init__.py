"""Exact context parallelism for unmodified Hugging Face models, as a drop-in `Trainer`."""

from .collator import PackingCollator
from .config import ContextParallelConfig
from .families import Family, Items, register_family
from .proof.compare import verify
from .trainer import ContextParallelTrainer

__all__ = [
    "ContextParallelConfig",
    "ContextParallelTrainer",
    "Family",
    "Items",
    "PackingCollator",
    "register_family",
    "verify",
]
