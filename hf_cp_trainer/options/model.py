"""The options that say which model a command loads, and how."""

from dataclasses import dataclass

from hf_cp_trainer.options.base import Options, flag


@dataclass(frozen=True)
class ModelOptions(Options):
    """The flags that every command has."""

    title = "the model"

    trust_remote_code: bool = flag(False, "Run the checkpoint's own code.")
    lora_from: str | None = flag(None, "An adapter to put on MODEL, in place of the base that it names.", metavar="DIR")


@dataclass(frozen=True)
class LoadOptions(Options):
    """The flags that change the model as it loads."""

    title = "the model"

    rope_scaling: str | None = flag(
        None,
        "Extend the context to --max_length, or to the longest sequence: yarn, linear, llama3, or RoPE parameters as "
        "JSON. With none, go past the model's limit unscaled.",
        metavar="TYPE",
    )
    rope_theta: float | None = flag(None, "Another base for RoPE's frequencies. It also lifts the model's limit.")
    load_in_4bit: bool = flag(False, "Quantize the decoder's weights to NF4 with bitsandbytes.")
