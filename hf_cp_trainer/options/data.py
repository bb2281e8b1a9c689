"""The options that say how rows are read and made into examples."""

from dataclasses import dataclass
from typing import Literal

from hf_cp_trainer.options.base import Options, flag


@dataclass(frozen=True)
class DataOptions(Options):
    """The flags that say how rows are read and made into examples."""

    title = "the data"

    chat_template: str | None = flag(None, "A Jinja file that replaces the model's own chat template.", metavar="FILE")
    dataset_config: str | None = flag(None, "The configuration of a hub data set.", metavar="NAME")
    dataset_split: str = flag("train", "The split of a hub data set or a folder.", metavar="NAME")
    streamed_rows: int | None = flag(None, "Take only this many first rows, and download no others.")
    sample_seed: int = flag(0, "The seed of the rows that DATA#COUNT and DATA:WEIGHT take.", minimum=0)
    columns: list[str] | None = flag(None, "Read the key OLD of rows or messages as NEW.", metavar="OLD=NEW")
    ignore_columns: list[str] | None = flag(None, "Leave out these keys of rows, messages or parts.", metavar="KEY")
    bad_rows: Literal["error", "skip"] = flag("error", "What to do with a row that cannot be used.")
    media_dir: list[str] | None = flag(
        None, "Folders that media paths start from. Default: the data's folder.", metavar="DIR"
    )
    media_first: bool = flag(False, "Put media that have no tag or part at the start of the first question.")
    processor_options: str | None = flag(None, "Arguments for AutoProcessor.from_pretrained.", metavar="JSON")
    video_frames: int | None = flag(None, "Frames to sample from each video. Default: the processor's choice.")
    video_fps: float | None = flag(None, "Frames to sample for each second of a video, instead of --video_frames.")
    video_tokens: int | None = flag(None, "The most tokens for each video. Default: the processor's budget.")
    check_media: bool = flag(True, "Do not decode all media beforehand to check and measure them.")
    max_length: int | None = flag(None, "The most tokens in an example.")
    long_rows: Literal["error", "drop", "truncate", "split"] = flag(
        "error", "What to do with a row that is over the limit. Only plain text can be split."
    )
    pack_length: int | None = flag(None, "Pack examples into batches of this many tokens, and balance the replicas.")
    packing: bool = flag(False, "Flatten each batch into one sequence, without padding.")


@dataclass(frozen=True)
class HeldOutOptions(Options):
    """The flags that say which rows a run is evaluated on."""

    title = "the data"

    eval_data: list[str] | None = flag(None, "Files, folders or hub names to evaluate on.", metavar="DATA")
    eval_rows: int | None = flag(
        None,
        "Hold out this many last rows for evaluation. Default: the validation split, or else a tenth, at most 64.",
        minimum=0,
    )
