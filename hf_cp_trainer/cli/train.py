"""Tune a chat model on a data file. It starts its own ranks, unless a launcher has."""

import argparse
import os
from importlib import import_module
from pathlib import Path

import torch
import transformers
from accelerate.utils import gather_object
from transformers import TrainingArguments

from hf_cp_trainer.cli.data_summary import add_data_argument, mark_labels, print_survey
from hf_cp_trainer.cli.flags import silence_libraries
from hf_cp_trainer.compat.python import environment_defaults
from hf_cp_trainer.data.conversation import RowError
from hf_cp_trainer.data.survey import Survey
from hf_cp_trainer.model.loading import skeleton
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.model.probe import check_model
from hf_cp_trainer.tuning.arguments import FLAG_DEFAULTS, build_training_arguments
from hf_cp_trainer.tuning.checks import check_flags
from hf_cp_trainer.tuning.dataset import Data, DataOptions, held_out
from hf_cp_trainer.tuning.launcher import is_launched, is_our_rank, join_launcher, launch
from hf_cp_trainer.tuning.lora import check_adapter_folders, check_lora_targets
from hf_cp_trainer.tuning.options import RunOptions
from hf_cp_trainer.tuning.output import check_inputs_not_replaced, check_users_files_not_replaced
from hf_cp_trainer.tuning.progress import print_field
from hf_cp_trainer.tuning.ranks import count_ranks, nccl_environment
from hf_cp_trainer.tuning.run import Run

SHOWN_CHARACTERS = 150  # at each end of the first example


class _TrainingFlags(TrainingArguments):
    """Gives the flags of `TrainingArguments` a title of their own in the help."""

    _argument_group_name = "TrainingArguments"


FLAG_GROUPS = [DataOptions, RunOptions, _TrainingFlags]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL DATA [options]"
    parser.allow_abbrev = False
    add_data_argument(parser)
    parser.add_argument("--config", type=Path, help="A YAML file of any of these options. Flags override it.")
    parser.add_argument(
        "--no_lora",
        "--no-lora",
        dest="lora",
        action="store_false",
        help="Train all the weights, even if the --config file has LoRA options.",
    )
    parser.set_defaults(**FLAG_DEFAULTS)


def run(flags: argparse.Namespace) -> int:
    """Check the flags, the model and the data. Then start the ranks, or train if this process is one."""
    launchers_survey = join_launcher() if is_our_rank() else None
    num_gpus = 0 if flags.use_cpu else torch.cuda.device_count()
    options = RunOptions.from_flags(flags)
    check_flags(flags, options, has_gpus=num_gpus > 0)
    _check_folders(flags, options)
    if options.lora:
        import_module("peft")  # so that its absence shows before the data check
    transformers.logging.disable_progress_bar()
    if int(os.environ.get("RANK", 0)) > 0:  # the first rank says the same
        silence_libraries()
    num_ranks = 1 if is_launched() else count_ranks(options, flags.parallelism_config, num_gpus)
    parts = ModelParts.of(skeleton(flags.model.config()))
    check_model(parts)
    check_lora_targets(parts.model, options)
    data = Data.read(flags.model, flags.data, DataOptions.from_flags(flags))

    survey = Survey.from_json(launchers_survey, data.rows) if launchers_survey else None
    with environment_defaults(nccl_environment(num_gpus)):
        if not is_launched():
            survey = data.survey()
            _print_data_summary(data, survey, options)
            if num_ranks > 1:
                environment = {} if num_gpus else {"CUDA_VISIBLE_DEVICES": ""}
                return launch(["-m", "hf_cp_trainer.cli", *flags.words], num_ranks, environment, survey.to_json())
        args = build_training_arguments(flags, data, parts)
        survey = survey or _survey_on_all_ranks(data, args, options)
        chooses_workers = flags.dataloader_num_workers is None
        return Run(flags.model, parts, data, survey, options, args, chooses_workers).train()


def _check_folders(flags: argparse.Namespace, options: RunOptions) -> None:
    """Refuse an adapter in the wrong place, and an output folder in which the run would replace the user's files."""
    check_adapter_folders(flags.model.name, options)
    inputs = {
        "MODEL": flags.model.name,
        "DATA": flags.data,
        "chat template": flags.chat_template,
        "config file": flags.config,
        "adapter": options.lora_from,
    }
    folder = Path(flags.output_dir)
    names_checkpoint = str(flags.resume_from_checkpoint or "false").lower() != "false"
    check_inputs_not_replaced(folder, inputs, keeps_checkpoints=names_checkpoint)
    check_users_files_not_replaced(folder, merges=options.merge, pushes=flags.push_to_hub)


def _print_data_summary(data: Data, survey: Survey, options: RunOptions) -> None:
    """Print the survey, the labels of the first example, and the number of held-out rows."""
    train_examples, eval_examples = held_out(survey, options.eval_rows)
    print_survey(data, survey)
    text = mark_labels(data, train_examples[0]).replace("\n", "\\n")
    if len(text) >= 2 * SHOWN_CHARACTERS:
        text = f"{text[:SHOWN_CHARACTERS]} ... {text[-SHOWN_CHARACTERS:]}"
    print_field("Labels", text)
    num_eval_rows = len({example.row for example in eval_examples})
    print_field("Held out", f"the last {num_eval_rows:,} row(s)" if num_eval_rows else "none")


def _survey_on_all_ranks(data: Data, args: TrainingArguments, options: RunOptions) -> Survey:
    """Check the data under another launcher, where each rank takes a share of the rows."""
    try:
        own_result: Survey | RowError = data.survey(args.process_index, args.world_size)
    except RowError as error:
        own_result = error
    results = gather_object([own_result])
    for result in results:
        if isinstance(result, RowError):
            raise result
    survey = Survey.joined(results)
    if args.process_index == 0:
        _print_data_summary(data, survey, options)
    return survey
