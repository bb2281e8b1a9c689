"""The options of `generate`."""

from dataclasses import dataclass

from hf_cp_trainer.options.base import Options, flag


@dataclass(frozen=True)
class GenerateOptions(Options):
    """The flags of `generate`."""

    title = "the answers"

    max_new_tokens: int = flag(256, "The most tokens in an answer.")
    temperature: float = flag(0.0, "Sample at this temperature. With 0, always take the likeliest token.")
    top_p: float | None = flag(
        None, "Sample from the likeliest tokens of this total probability. Default: the model's."
    )
    seed: int = flag(42, "For sampling.", minimum=0)
    use_cpu: bool = flag(False, "Run on the CPU, in fp32, even if there are GPUs.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.temperature >= 0:
            raise ValueError(f"`--temperature` is {self.temperature:g}. Give 0 or more.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"`--top_p` is {self.top_p:g}. Give more than 0, and at most 1.")
        if self.top_p not in (None, 1) and not self.temperature:
            raise ValueError("`--top_p` is for sampling. Give a `--temperature` too.")
