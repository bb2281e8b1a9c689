"""The command's options that are not `TrainingArguments`. Each field is a flag."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

MAY_BE_ZERO = ("eval_rows",)


def flag(default: object, help_text: str, **settings: object) -> Any:
    """Return a dataclass field for a flag. `settings` are further arguments of argparse's `add_argument`."""
    return field(default=default, metadata={"help": help_text, **settings})


class ExtendOverDefault(argparse.Action):
    """Collects the values of a flag that is given several times. They replace those of a `--config` file."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Sequence[object] | None,
        option_string: str | None = None,
    ) -> None:
        collected = getattr(namespace, self.dest)
        if collected is self.default:
            collected = []
        setattr(namespace, self.dest, [*collected, *(values or ())])


@dataclass(frozen=True)
class Options:
    """A group of flags. Integers must be positive."""

    @classmethod
    def from_flags(cls, flags: argparse.Namespace) -> Self:
        """Take this group's values from the parsed command line."""
        return cls(**{option.name: getattr(flags, option.name) for option in fields(cls)})

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            minimum = 0 if name in MAY_BE_ZERO else 1
            if type(value) is int and value < minimum:
                raise ValueError(f"`--{name}` is {value}. Give {minimum} or more.")


@dataclass(frozen=True)
class RunOptions(Options):
    """The flags for ranks, evaluation, resuming and LoRA."""

    _argument_group_name = "the run"  # `HfArgumentParser` makes it the group's title in the help

    cp: int | None = flag(None, "Ranks that split each sequence. Default: the fewest at which the longest batch fits.")
    num_processes: int | None = flag(None, "Ranks to start. Default: one on each GPU, or --cp on the CPU.")
    fused_kernels: bool = flag(
        True, "Fused kernels are on by default. Without them, layers run the model's own code, which is slower."
    )
    share_prefixes: bool = flag(
        True, "By default, examples that begin alike go into one pack, and what they have in common is computed once."
    )
    eval_rows: int | None = flag(None, "Hold out this many last rows for evaluation. Default: a tenth, at most 64.")
    resume: bool = flag(False, "Resume from the last complete checkpoint in --output_dir, if there is one.")
    lora: bool = flag(False, "Train LoRA adapters instead of all the weights.")
    lora_r: int | None = flag(None, "LoRA rank. Default: 16.")
    lora_alpha: int | None = flag(None, "LoRA alpha. Updates are scaled by alpha / r. Default: 32.")
    lora_dropout: float | None = flag(None, "Dropout probability of the adapters' input. Default: 0.")
    lora_target_modules: list[str] | None = flag(  # noqa: RUF009
        None, "Names of the layers to adapt, or all-linear. Default: the decoder's linear layers."
    )
    lora_from: str | None = flag(
        None, "Start a new run from the adapter in this folder, with its rank, alpha, dropout and layers."
    )
    merge: bool = flag(False, "Also save the model with the adapters merged in, in OUTPUT_DIR/merged.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.merge and not self.lora:
            raise ValueError("`--merge` merges LoRA adapters. Add `--lora`, or leave it out.")
        if self.lora_dropout is not None and not 0 <= self.lora_dropout < 1:
            raise ValueError(f"`--lora_dropout` is {self.lora_dropout}. Give at least 0, and less than 1.")
        others = [name for name in self.lora_flags if name != "lora_from"]
        if self.lora and self.lora_from and others:
            raise ValueError(f"With `--lora_from`, the adapter's own config holds. Leave `--{others[0]}` out.")

    @property
    def lora_flags(self) -> list[str]:
        """The names of the `--lora_...` flags that were given."""
        return [name for name, value in vars(self).items() if name.startswith("lora_") and value is not None]
