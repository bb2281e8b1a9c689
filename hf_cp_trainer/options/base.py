"""A group of options: a dataclass whose fields are flags."""

import argparse
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self


def flag(default: object, help_text: str, *, metavar: str | None = None, minimum: int = 1) -> Any:
    """Return a dataclass field for a flag. Its annotation says how its words are read.

    Args:
        default: Its value if it is not given. The help shows any but `None` and a switch's.
        help_text: What it does. For a switch that is on by default, it says what `--no_NAME` does.
        metavar: What the help calls its value.
        minimum: The least value of an integer.
    """
    return field(default=default, metadata={"help": help_text, "metavar": metavar, "minimum": minimum})


@dataclass(frozen=True)
class Options:
    """A group of flags.

    Attributes:
        title: The group's heading in the help.
    """

    title: ClassVar[str]

    @classmethod
    def from_flags(cls, flags: argparse.Namespace) -> Self:
        """Take this group's values from the parsed command line. A flag that the command lacks keeps its default."""
        return cls(**{option.name: getattr(flags, option.name, option.default) for option in fields(cls)})

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            minimum = option.metadata["minimum"]
            if type(value) is int and value < minimum:
                raise ValueError(f"`--{option.name}` is {value}. Give {minimum} or more.")
