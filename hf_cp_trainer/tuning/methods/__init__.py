"""The values of `--method`. Each is a `Method` in a module that is imported only if it is chosen, as TRL is."""

from importlib import import_module

from hf_cp_trainer.tuning.methods.base import Method

_CLASSES = {
    "sft": ("supervised", "Supervised"),
    "dpo": ("preferences", "Dpo"),
    "kto": ("preferences", "Kto"),
    "grpo": ("grpo", "Grpo"),
}


def method_class(name: str) -> type[Method]:
    module, class_name = _CLASSES[name]
    return getattr(import_module(f"{__name__}.{module}"), class_name)
