"""The options that are not `TrainingArguments`. Each field is a flag."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self


def _flag(default: Any, text: str) -> Any:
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
class DataOptions(Flags):
    chat_template: str | None = _flag(None, "A Jinja file, in place of the model's own template.")
    dataset_config: str | None = _flag(None, "The configuration of a hub data set.")
    dataset_split: str = _flag("train", "Its split.")
    streamed_rows: int | None = _flag(None, "Take only its first rows, and download no others.")
    media_dir: str | None = _flag(None, "What the paths of media start from, if not from the data's folder.")
    media_first: bool = _flag(False, "Let media that have no tag or part open the first question.")
    processor_options: str | None = _flag(None, "JSON for AutoProcessor.from_pretrained.")
    video_frames: int | None = _flag(None, "Frames for each video, if not the processor's own choice.")
    check_media: bool = _flag(True, "Decode all media before training, to check and measure them.")
    max_length: int | None = _flag(None, "The most tokens in a row.")
    long_rows: Literal["error", "drop", "truncate"] = _flag("error", "What happens to a longer row.")
    pack_length: int | None = _flag(None, "Pack rows into batches of this many tokens, and balance the replicas.")
    packing: bool = _flag(False, "Flatten each batch into one row, without padding.")


@dataclass(frozen=True)
class RunOptions(Flags):
    cp: int | None = _flag(None, "Ranks that split each row, if not the fewest at which the longest batch fits.")
    num_processes: int | None = _flag(None, "Ranks to start, if not one on each GPU, or --cp on the CPU.")
    eval_rows: int | None = _flag(None, "How many of the last rows to hold out, if not a tenth and at most 64.")
    resume: bool = _flag(False, "Go on from the last whole checkpoint in --output_dir, if there is one.")
    lora: bool = _flag(False, "Train LoRA adapters instead of all the weights.")
    lora_r: int = _flag(16, "Their rank.")
    lora_alpha: int = _flag(32, "Their scale, times the rank.")
    lora_dropout: float = _flag(0.0, "Their dropout.")
    lora_target_modules: list[str] | None = _flag(None, "Their layers, if not the decoder's linear ones.")  # noqa: RUF009
    merge: bool = _flag(False, "Also save the model with the adapters merged in, in OUTPUT_DIR/merged.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.merge and not self.lora:
            raise ValueError("`--merge` merges LoRA adapters. Add `--lora`, or leave it out.")
