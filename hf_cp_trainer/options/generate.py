"""The options of `generate`."""

from dataclasses import dataclass

from hf_cp_trainer.options.base import Options, flag


@dataclass(frozen=True)
class GenerateOptions(Options):
    """The flags of `generate`."""

    title = "the answers"

    max_new_tokens: int = flag(256, "The most tokens in an answer.")
