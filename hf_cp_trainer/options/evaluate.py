"""The options of `evaluate`."""

from dataclasses import dataclass

from hf_cp_trainer.options.base import Options, flag


@dataclass(frozen=True)
class EvaluateOptions(Options):
    """The flags of `evaluate`."""

    title = "the evaluation"

    json: bool = flag(False, "Print one JSON object.")
