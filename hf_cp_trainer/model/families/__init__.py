"""The few facts about a model family that cannot be read from the model itself."""

from hf_cp_trainer.model.families import builtin  # noqa: F401 - registers the families
from hf_cp_trainer.model.families.registry import Family, Items, family_of, register_family

__all__ = ["Family", "Items", "family_of", "register_family"]
