"""The options of a run that are not `TrainingArguments`."""

from dataclasses import dataclass

from hf_cp_trainer.options.base import Options, flag


@dataclass(frozen=True)
class RankOptions(Options):
    """The flags for the ranks and the engine."""

    title = "the ranks"

    cp: int | None = flag(None, "Ranks that split each sequence. Default: the fewest at which the longest batch fits.")
    tp: int = flag(1, "Ranks that split each attention layer and MLP. A replica has --cp times --tp ranks.")
    sequence_parallel: bool = flag(False, "Give those ranks different tokens outside attention and the MLPs.")
    ep: int = flag(1, "Ranks that share out each layer's experts. It takes no ranks of its own.")
    num_processes: int | None = flag(None, "Ranks to start. Default: one on each GPU, or on the CPU the fewest.")
    fused_kernels: bool = flag(True, "Run the layers' own code instead of their fused forms, which is slower.")
    share_prefixes: bool = flag(True, "Pack and compute every example in full, even if it begins like another.")


@dataclass(frozen=True)
class RunOptions(Options):
    """The flags that say which weights are trained and how, and where the run starts."""

    title = "what is trained"

    lora: bool | None = flag(None, "Train LoRA adapters instead of all the weights. An adapter as MODEL implies it.")
    lora_r: int | None = flag(None, "LoRA rank. Default: 16.")
    lora_alpha: int | None = flag(None, "LoRA alpha. Updates are scaled by alpha / r. Default: 32.")
    lora_dropout: float | None = flag(None, "Dropout probability of the adapters' input. Default: 0.")
    lora_target_modules: list[str] | None = flag(
        None, "The layers to adapt, or all-linear. Default: the decoder's linear layers.", metavar="NAME"
    )
    lora_modules_to_save: list[str] | None = flag(
        None, "Modules to train in full beside the adapters, such as embed_tokens.", metavar="NAME"
    )
    merge: bool = flag(False, "Also save the model with the adapters merged in, in OUTPUT_DIR/merged.")
    freeze_towers: bool = flag(False, "Do not train the vision and audio encoders, or their projectors.")
    tower_learning_rate: float | None = flag(None, "The learning rate of those. Default: --learning_rate.")
    fp8: bool = flag(False, "Run the decoder's linear layers in FP8, and the rest in bf16. Needs the fp8 extra.")
    resume: bool = flag(False, "Resume from the last complete checkpoint in --output_dir, if there is one.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.merge and not self.lora:
            raise ValueError("`--merge` merges LoRA adapters. Add `--lora`, or leave it out.")
        if self.lora_flags and self.lora is None:  # an explicit `--no_lora` may overrule a config file that has them
            raise ValueError(f"`--{self.lora_flags[0]}` is for LoRA, and all the weights would be tuned. Add `--lora`.")
        if self.lora_dropout is not None and not 0 <= self.lora_dropout < 1:
            raise ValueError(f"`--lora_dropout` is {self.lora_dropout}. Give at least 0, and less than 1.")
        if self.tower_learning_rate is not None and not self.tower_learning_rate > 0:
            raise ValueError(
                f"`--tower_learning_rate` is {self.tower_learning_rate}. Give more than 0, or `--freeze_towers`."
            )
        if self.tower_learning_rate and self.freeze_towers:
            raise ValueError("Frozen towers have no learning rate. Keep `--freeze_towers` or `--tower_learning_rate`.")

    @property
    def lora_flags(self) -> list[str]:
        """The names of the `--lora_...` flags that were given."""
        return [name for name, value in vars(self).items() if name.startswith("lora_") and value is not None]
