"""The options that are not `TrainingArguments`. Each field is a flag."""

from dataclasses import dataclass, field, fields
from typing import Any, Self


def flag(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass(frozen=True)
class Flags:
    @classmethod
    def of(cls, values: dict[str, Any]) -> Self:
        return cls(**{x.name: values[x.name] for x in fields(cls)})

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is int and value < (least := int(name != "eval_rows")):
                raise ValueError(f"`--{name}` is {value}. Give {least} or more.")


@dataclass(frozen=True)
class RunOptions(Flags):
    cp: int | None = flag(None, "Ranks that split each row, if not the fewest at which the longest batch fits.")
    num_processes: int | None = flag(None, "Ranks to start, if not one on each GPU, or --cp on the CPU.")
    eval_rows: int | None = flag(None, "How many of the last rows to hold out, if not a tenth and at most 64.")
    resume: bool = flag(False, "Go on from the last whole checkpoint in --output_dir, if there is one.")
    lora: bool = flag(False, "Train LoRA adapters instead of all the weights.")
    lora_r: int | None = flag(None, "Their rank, if not 16.")
    lora_alpha: int | None = flag(None, "Their scale times the rank, if not 32.")
    lora_dropout: float | None = flag(None, "Their dropout, if any.")
    lora_target_modules: list[str] | None = flag(None, "Their layers, if not the decoder's linear ones.")  # noqa: RUF009
    merge: bool = flag(False, "Also save the model with the adapters merged in, in OUTPUT_DIR/merged.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.merge and not self.lora:
            raise ValueError("`--merge` merges LoRA adapters. Add `--lora`, or leave it out.")
