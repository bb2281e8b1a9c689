"""The options of `evaluate`."""

import re
from dataclasses import dataclass

from hf_cp_trainer.options.base import Options, flag

DEFAULT_DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
_LENGTH = re.compile(r"([1-9][\d_]*)([km]?)")
_UNITS = {"": 1, "k": 2**10, "m": 2**20}
_DEPTH = re.compile(r"(\d+\.?\d*|\.\d+)(%?)")


@dataclass(frozen=True)
class EvaluateOptions(Options):
    """The flags that say what is compared, and how the results are shown."""

    title = "the evaluation"

    compare: str | None = flag(
        None, "Evaluate this model too. The flags that change a model apply only to MODEL.", metavar="MODEL2"
    )
    bins: int = flag(16, "The most bins of the loss by position.")
    plot: str | None = flag(None, "Draw the results in a .png, .svg, .pdf or .jpg file.", metavar="FILE")
    json: bool = flag(False, "Print one JSON object.")


@dataclass(frozen=True)
class NeedleOptions(Options):
    """The flags of the needle test."""

    title = "the needle"

    needle: bool = flag(False, "Hide a fact in a long text, and ask for it. With DATA, the text is taken from there.")
    lengths: list[str] | None = flag(
        None, "The tokens of each prompt, such as 4096 8k. Default: four, up to the model's limit or 32k.", metavar="N"
    )
    depths: list[str] | None = flag(
        None, "Where the fact is, from 0 (the start) to 1 (the end). Default: 0 0.25 0.5 0.75 1.", metavar="X"
    )
    trials: int = flag(3, "The facts to try at each length and depth.")
    seed: int = flag(42, "The seed of the facts and the text.", minimum=0)
    loss: bool = flag(True, "Take only the text from DATA, and do not measure its loss.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.parsed_lengths()
        self.parsed_depths()
        if self.seed >= 2**32:
            raise ValueError(f"`--seed` is {self.seed}. Give less than {2**32}.")

    def parsed_lengths(self) -> list[int]:
        """Return the numbers of `--lengths` in rising order, or none if it was not given."""
        return sorted({_parse_length(word) for word in _words("lengths", self.lengths)})

    def parsed_depths(self) -> list[float]:
        """Return the fractions of `--depths` in rising order."""
        return sorted({_parse_depth(word) for word in _words("depths", self.depths)} or DEFAULT_DEPTHS)


@dataclass(frozen=True)
class EvaluateDeviceOptions(Options):
    """The flags for the device. `train` has those of the same names from `TrainingArguments`."""

    title = "the ranks"

    use_cpu: bool = flag(False, "Run on the CPU, even if there are GPUs.")
    bf16: bool | None = flag(None, "Compute in bf16, or with --no_bf16 in fp32. Default: bf16 only on GPUs.")


def _words(name: str, values: list[str] | None) -> list[str]:
    """Split a flag's values at commas. A `--config` file may give numbers."""
    words = [word for value in values or () for word in str(value).replace(",", " ").split()]
    if values and not words:
        raise ValueError(f"`--{name}` has no value. Give some, or leave it out.")
    return words


def _parse_length(word: str) -> int:
    match = _LENGTH.fullmatch(word.lower())
    if not match:
        raise ValueError(f"`--lengths` has {word!r}. Give numbers of tokens, such as 4096 or 8k. Commas separate them.")
    return int(match[1].replace("_", "")) * _UNITS[match[2]]


def _parse_depth(word: str) -> float:
    match = _DEPTH.fullmatch(word)
    depth = float(match[1]) / (100 if match[2] else 1) if match else None
    if depth is None or depth > 1:
        raise ValueError(f"`--depths` has {word!r}. Give fractions from 0 to 1, or percentages such as 50%.")
    return depth
