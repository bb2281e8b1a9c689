"""The subcommands, and the options that each has. Each is run by the module of its name in this package."""

from dataclasses import Field, dataclass, fields
from typing import Literal

from hf_cp_trainer.options.base import Options
from hf_cp_trainer.options.data import DataOptions, HeldOutOptions
from hf_cp_trainer.options.evaluate import EvaluateDeviceOptions, EvaluateOptions, NeedleOptions
from hf_cp_trainer.options.generate import GenerateOptions
from hf_cp_trainer.options.methods import MethodOptions
from hf_cp_trainer.options.model import LoadOptions, ModelOptions
from hf_cp_trainer.options.reports import InspectOptions, PlanOptions, VerifyOptions
from hf_cp_trainer.options.run import RankOptions, RunOptions

TRAIN_EPILOG = """\
every field of TrainingArguments is a flag too. --help-all lists them. The usual ones, with their defaults:
  --output_dir outputs               --num_train_epochs 1, or --max_steps N
  --learning_rate 2e-5               2e-4 with --lora; for another --method, 1e-6 and 1e-5
  --lr_scheduler_type linear         --warmup_steps 0
  --per_device_train_batch_size 1    --gradient_accumulation_steps 1
  --save_steps 500                   --eval_steps N, to evaluate on the way too
  --seed 42                          --report_to none
  --use_cpu                          on GPUs, --bf16 and --activation_checkpointing are on"""


@dataclass(frozen=True)
class Command:
    """A subcommand.

    Args:
        summary: What it does, for the help.
        groups: Its options.
        data: Whether it takes `DATA` after `MODEL`.
        without: Flags of those groups that it does not have.
        trains: The fields of the method's `TrainingArguments` are flags too.
    """

    summary: str
    groups: tuple[type[Options], ...]
    data: Literal["required", "optional", "none"] = "required"
    without: tuple[str, ...] = ()
    trains: bool = False

    def flags_of(self, group: type[Options]) -> list[Field]:
        """Return those fields of a group that are flags of this command."""
        return [option for option in fields(group) if option.name not in self.without]

    @property
    def flags(self) -> dict[str, Field]:
        """The command's own flags, by name."""
        return {option.name: option for group in self.groups for option in self.flags_of(group)}


_MODEL = (ModelOptions, LoadOptions)
COMMANDS = {
    "train": Command(
        "Tune a model on data files. It starts its own ranks, unless a launcher has.",
        (*_MODEL, RunOptions, MethodOptions, DataOptions, HeldOutOptions, RankOptions),
        trains=True,
    ),
    "evaluate": Command(
        "Measure the loss by position, or how well the model finds a fact in a long text.",
        (EvaluateOptions, NeedleOptions, *_MODEL, DataOptions, RankOptions, EvaluateDeviceOptions),
        data="optional",
        without=("packing",),  # a batch is one example, or one pack
    ),
    "generate": Command(
        "Answer the last question of each row, and print a line of JSON for it.",
        (GenerateOptions, *_MODEL, DataOptions),
        without=("pack_length", "packing"),
    ),
    "inspect": Command(
        "Show what would be trained, without loading the weights.",
        (InspectOptions, *_MODEL, MethodOptions, DataOptions, HeldOutOptions),
    ),
    "plan": Command(
        "Estimate each rank's memory for every split of the GPUs, and print the command for the best.",
        (PlanOptions, ModelOptions),
        data="none",
    ),
    "verify": Command(
        "Compare the loss and every gradient on several ranks with those of one process.",
        (VerifyOptions, ModelOptions),
        data="none",
    ),
}
