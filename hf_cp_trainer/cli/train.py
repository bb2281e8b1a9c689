"""Tune a chat model on a data file. It starts its own ranks, unless a launcher has."""

import argparse
import os
import warnings
from importlib import import_module
from pathlib import Path

import torch
import transformers
from accelerate.utils import gather_object

from hf_cp_trainer.cli.flags import add_fields
from hf_cp_trainer.cli.inspect import add_data_arguments, marked, print_survey
from hf_cp_trainer.data.conversation import RowError
from hf_cp_trainer.data.survey import Survey
from hf_cp_trainer.model.loading import skeleton
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.model.probe import check_model
from hf_cp_trainer.tuning.arguments import DEFAULTS, DEPENDENT, check_flags, training_arguments
from hf_cp_trainer.tuning.dataset import Data, DataOptions, held_out
from hf_cp_trainer.tuning.launcher import is_launched, is_our_rank, join_launcher, launch
from hf_cp_trainer.tuning.model import check_lora_targets
from hf_cp_trainer.tuning.options import RunOptions
from hf_cp_trainer.tuning.output import check_apart
from hf_cp_trainer.tuning.progress import fact
from hf_cp_trainer.tuning.ranks import ranks_to_start
from hf_cp_trainer.tuning.run import Run

SHOWN = 150  # characters at each end of a row


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.allow_abbrev = "%(prog)s MODEL DATA [options]", False
    parser.add_argument("--config", type=Path, help="a YAML file of any of these options; flags override it")
    add_data_arguments(parser)
    add_fields(parser, "the run", RunOptions)
    parser.add_argument("--no_lora", "--no-lora", dest="lora", action="store_false", help=argparse.SUPPRESS)
    add_fields(parser, "TrainingArguments", transformers.TrainingArguments)
    parser.set_defaults(**DEFAULTS | dict.fromkeys(DEPENDENT))


def run(args: argparse.Namespace) -> int:
    handover = join_launcher() if is_our_rank() else None
    values, options = vars(args), RunOptions.of(vars(args))
    check_flags(values)
    inputs = {"MODEL": args.model.name, "DATA": args.data, "chat template": args.chat_template}
    check_apart(Path(args.output_dir), inputs, resumes=bool(args.resume_from_checkpoint))
    if options.lora:
        import_module("peft")
    transformers.logging.disable_progress_bar()
    if int(os.environ.get("RANK", 0)):  # the first rank says the same
        warnings.simplefilter("ignore")
        transformers.logging.set_verbosity_error()
    ranks = 1 if is_launched() else ranks_to_start(options, args.parallelism_config, _gpus(args))
    parts = ModelParts.of(skeleton(args.model.config()))
    check_model(parts)
    check_lora_targets(parts.model, options)
    data = Data.read(args.model, args.data, DataOptions.of(values))
    survey = Survey.from_json(handover, data.rows) if handover else None
    if not is_launched():
        survey = _shown(data, data.survey(), options)
        if ranks > 1:
            environment = {} if _gpus(args) else {"CUDA_VISIBLE_DEVICES": ""}
            return launch(["-m", "hf_cp_trainer.cli", *args.words], ranks, environment, survey.to_json())
    arguments = training_arguments(values, options, data, parts)
    survey = survey or _surveyed_together(data, arguments, options)
    return Run(args.model, parts, data, survey, options, arguments, args.dataloader_num_workers is None).train()


def _gpus(args: argparse.Namespace) -> int:
    return 0 if args.use_cpu else torch.cuda.device_count()


def _shown(data: Data, survey: Survey, options: RunOptions) -> Survey:
    train, evaluation = held_out(survey, options.eval_rows)
    print_survey(data, survey)
    row = marked(data, train[0]).replace("\n", "\\n")
    fact("Labels", row if len(row) < 2 * SHOWN else f"{row[:SHOWN]} ... {row[-SHOWN:]}")
    fact("Held out", f"the last {len({x.row for x in evaluation}):,} row(s)" if evaluation else "none")
    return survey


def _surveyed_together(data: Data, arguments: transformers.TrainingArguments, options: RunOptions) -> Survey:
    """Under another launcher, each rank checks a share of the rows."""
    try:
        share: Survey | RowError = data.survey(arguments.process_index, arguments.world_size)
    except RowError as error:
        share = error
    for error_or_share in (shares := gather_object([share])):
        if isinstance(error_or_share, RowError):
            raise error_or_share
    return Survey.joined(shares) if arguments.process_index else _shown(data, Survey.joined(shares), options)
