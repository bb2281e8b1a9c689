"""The training methods, and the classes of other libraries whose fields are further flags of `train`."""

import ast
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from hf_cp_trainer.options.base import Options, flag

if TYPE_CHECKING:
    from transformers import TrainingArguments


class ArgumentsClass(NamedTuple):
    """Where `TrainingArguments` or a subclass of it is defined."""

    module: str
    name: str

    def load(self) -> "type[TrainingArguments]":
        return getattr(import_module(self.module), self.name)

    def check_installed(self) -> None:
        """Raise if the class's package is missing, without importing it."""
        package = self.module.partition(".")[0]
        if find_spec(package) is None:
            raise ModuleNotFoundError(f"No module named {package!r}", name=package)

    def own_fields(self) -> list[str]:
        """Return the fields that the class itself declares, or none if its package is missing.

        They are read from its source, since importing it takes seconds.
        """
        package, *path = self.module.split(".")
        spec = find_spec(package)
        if spec is None or spec.origin is None:
            return []
        source = Path(spec.origin).parent.joinpath(*path).with_suffix(".py").read_bytes()
        classes = (node for node in ast.parse(source).body if isinstance(node, ast.ClassDef))
        definition = next(node for node in classes if node.name == self.name)
        return [ast.unparse(node.target) for node in definition.body if isinstance(node, ast.AnnAssign)]


ARGUMENTS_CLASSES = {
    "sft": ArgumentsClass("transformers.training_args", "TrainingArguments"),
    "dpo": ArgumentsClass("trl.trainer.dpo_config", "DPOConfig"),
    "kto": ArgumentsClass("trl.trainer.kto_config", "KTOConfig"),
    "grpo": ArgumentsClass("trl.trainer.grpo_config", "GRPOConfig"),
}


def argument_names(method: str) -> set[str]:
    """Return the fields of a method's arguments class, with those that it inherits."""
    return {name for owner in {"sft", method} for name in ARGUMENTS_CLASSES[owner].own_fields()}


@dataclass(frozen=True)
class MethodOptions(Options):
    """The flags that say what the model learns from the rows."""

    title = "the method"

    method: Literal["sft", "dpo", "kto", "grpo"] = flag(
        "sft", "Learn the answers (sft), or run TRL's trainer of that name. Each field of its config is a flag too."
    )
    reward: list[str] | None = flag(None, "The reward functions of --method grpo.", metavar="FILE.py:FUNCTION")
