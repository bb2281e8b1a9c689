"""Tune a chat model on a data file. It starts its own ranks, unless a launcher has."""

import argparse
import os
import pickle
import tempfile
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import gather_object, patch_environment

from hf_cp_trainer.cli.flags import add_fields
from hf_cp_trainer.cli.inspect import add_data_arguments, marked, print_survey
from hf_cp_trainer.data.conversation import RowError
from hf_cp_trainer.data.survey import Survey
from hf_cp_trainer.integrations.launcher import end_with_parent, is_launched, launch
from hf_cp_trainer.model.loading import skeleton
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.model.probe import check_model
from hf_cp_trainer.tuning.dataset import Data, DataOptions, held_out
from hf_cp_trainer.tuning.options import RunOptions
from hf_cp_trainer.tuning.progress import fact
from hf_cp_trainer.tuning.ranks import ranks_to_start
from hf_cp_trainer.tuning.run import DEFAULTS, DEPENDENT, Run, training_arguments

HANDOVER = "HF_CP_TRAINER_HANDOVER"  # names the file in which the command leaves its id and its survey for its ranks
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
    values, options = vars(args), RunOptions.of(vars(args))
    if options.lora:
        import_module("peft")
    transformers.logging.disable_progress_bar()
    if int(os.environ.get("RANK", 0)):  # the first rank says the same
        warnings.simplefilter("ignore")
        transformers.logging.set_verbosity_error()
    survey = _handed_over()
    ranks = 1 if is_launched() else ranks_to_start(options, args.parallelism_config, _gpus(args))
    parts = ModelParts.of(skeleton(args.model.config()))
    check_model(parts)
    data = Data.read(args.model, args.data, DataOptions.of(values))
    if not is_launched():
        survey = _shown(data, data.survey(), options)
    if ranks > 1:
        return _launch(args, ranks, survey)
    arguments = training_arguments(values, options, data, parts)
    survey = survey or _surveyed_together(data, arguments, options)
    Run(args.model, parts, data, survey, options, arguments, args.dataloader_num_workers is None).train()
    return 0


def _gpus(args: argparse.Namespace) -> int:
    return 0 if args.use_cpu else torch.cuda.device_count()


def _shown(data: Data, survey: Survey, options: RunOptions) -> Survey:
    train, evaluation = held_out(survey, options.eval_rows)
    print_survey(data, survey)
    row = marked(data, train[0]).replace("\n", "\\n")
    fact("Labels", row if len(row) < 2 * SHOWN else f"{row[:SHOWN]} ... {row[-SHOWN:]}")
    fact("Held out", f"the last {len({x.row for x in evaluation}):,} row(s)" if evaluation else "none")
    return survey


def _launch(args: argparse.Namespace, ranks: int, survey: Survey | None) -> int:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "handover")).write_bytes(pickle.dumps((os.getpid(), survey)))
        with patch_environment(**{HANDOVER: file}, **{} if _gpus(args) else {"CUDA_VISIBLE_DEVICES": ""}):
            return launch("hf_cp_trainer.cli", args.words, ranks, Path(folder))


def _handed_over() -> Survey | None:
    if HANDOVER not in os.environ:
        return None
    parent, survey = pickle.loads(Path(os.environ[HANDOVER]).read_bytes())
    end_with_parent(parent)
    return survey


def _surveyed_together(data: Data, arguments: Any, options: RunOptions) -> Survey:
    """Under another launcher, each rank checks a share of the rows."""
    try:
        share: Survey | RowError = data.survey(arguments.process_index, arguments.world_size)
    except RowError as error:
        share = error
    for error_or_share in (shares := gather_object([share])):
        if isinstance(error_or_share, RowError):
            raise error_or_share
    return Survey.joined(shares) if arguments.process_index else _shown(data, Survey.joined(shares), options)
