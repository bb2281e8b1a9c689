"""The few facts about a model type that cannot be read from the model itself.

`registry` defines what can be said, `builtin` says it for transformers' models, and `splitters` has the functions
that split the usual layouts of media into items.
"""

from hf_cp_trainer.model.families import builtin  # noqa: F401 - registers the families
from hf_cp_trainer.model.families.registry import Family, Items, family_of, register_family

__all__ = ["Family", "Items", "family_of", "register_family"]
