"""`hf-cp-trainer train`: check the flags, the model and the data, and then train on each rank."""

import argparse
from importlib import import_module
from pathlib import Path

from hf_cp_trainer.cli.data_summary import print_training_data
from hf_cp_trainer.cli.notes import note_if_not_scaled
from hf_cp_trainer.cli.startup import starting, survey_on_all_ranks
from hf_cp_trainer.data.survey import Survey
from hf_cp_trainer.distributed.mesh import Splits
from hf_cp_trainer.integrations.accelerate.fp8 import launcher_asks_for_fp8
from hf_cp_trainer.layers.parallel.sizes import check_splits
from hf_cp_trainer.model.loading import skeleton
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.model.probe import check_model
from hf_cp_trainer.options.data import HeldOutOptions
from hf_cp_trainer.options.run import RankOptions, RunOptions
from hf_cp_trainer.tuning.arguments import argument_values, build_arguments
from hf_cp_trainer.tuning.checks import check_flags, check_fp8
from hf_cp_trainer.tuning.context import SCALINGS, may_pass_the_limit, past_the_limit
from hf_cp_trainer.tuning.data_names import data_paths
from hf_cp_trainer.tuning.dataset import Data
from hf_cp_trainer.tuning.launcher import is_launched
from hf_cp_trainer.tuning.lora import check_lora_options, with_lora_defaults
from hf_cp_trainer.tuning.methods import Method, method_class
from hf_cp_trainer.tuning.output import check_inputs_not_replaced, check_users_files_not_replaced
from hf_cp_trainer.tuning.run import Run
from hf_cp_trainer.tuning.source import ModelSource
from hf_cp_trainer.tuning.towers import check_tower_options


def run(flags: argparse.Namespace) -> int:
    """Start the ranks, or train if this process is one."""
    with starting(flags) as startup:
        source = ModelSource.from_flags(flags)
        if source.adapter and flags.lora is None:
            flags.lora = True
        flags.fp8 = flags.fp8 or launcher_asks_for_fp8()
        options = RunOptions.from_flags(flags)
        method = method_class(flags.method)(flags)
        method.check_arguments()
        check_flags(flags, has_gpus=startup.num_gpus > 0)
        _check_folders(flags, source, options)
        if options.lora:
            import_module("peft")  # so that its absence shows before the data check
        source.extended_to(flags.max_length or 0)  # so that a bad flag for RoPE shows before it too
        parts = ModelParts.of(skeleton(source.config()))
        check_model(parts)
        if options.fp8:
            check_fp8(flags, source, parts, has_gpus=startup.num_gpus > 0)
        if startup.ranks_to_start:  # the ranks would find it too, but only after the data check
            check_splits(parts, Splits(flags.tp, flags.ep), startup.ranks_to_start)
        check_lora_options(parts.model, source, options)
        check_tower_options(parts, options)
        options = with_lora_defaults(options, source)
        data = method.read_data(source)

        survey = Survey.from_json(startup.payload, data.rows) if startup.payload else None
        if not is_launched():
            survey = data.survey()
            print_training_data(data, survey)
            if startup.ranks_to_start:
                method.check_survey(data, survey)
                _extended(source, method, data, survey)
                return startup.start_ranks(survey.to_json())
        values = argument_values(method, data, parts)
        args = build_arguments(flags.method, values)
        if options.fp8:
            args.mixed_precision = "fp8"
        if survey is None:
            survey = survey_on_all_ranks(data, args)
            if args.process_index == 0:
                print_training_data(data, survey)
        method.check_survey(data, survey)
        extended = _extended(source, method, data, survey)
        note_if_not_scaled(source, extended)
        return Run(extended, parts, data, survey, options, RankOptions.from_flags(flags), args, method, values).train()


def _extended(source: ModelSource, method: Method, data: Data, survey: Survey) -> ModelSource:
    """Return the model as the flags for RoPE extend it. Refuse sequences that are past its limit without them."""
    if source.options.rope_scaling in SCALINGS and None in survey.lengths.values() and not data.options.max_length:
        raise ValueError("With `--no_check_media`, the longest sequence is not known. Give `--max_length` to scale to.")
    longest = data.longest_example(survey)
    source = source.extended_to((data.options.max_length or longest) + method.generated_tokens)
    refusal = past_the_limit(source.config(), longest + method.generated_tokens)
    if refusal and not may_pass_the_limit(source.options):
        flags = "a lower `--max_completion_length`" if method.generated_tokens else "`--max_length` and `--long_rows`"
        raise ValueError(f"{refusal} For shorter sequences, give {flags}.")
    return source


def _check_folders(flags: argparse.Namespace, source: ModelSource, options: RunOptions) -> None:
    """Refuse an output folder in which the run would replace the user's files."""
    inputs = [
        ("MODEL", source.name),
        ("adapter", source.adapter),
        ("chat template", flags.chat_template),
        *(("DATA", name) for name in data_paths(flags.data, HeldOutOptions.from_flags(flags))),
    ]
    folder = Path(flags.output_dir)
    names_checkpoint = str(flags.resume_from_checkpoint or "false").lower() != "false"
    check_inputs_not_replaced(folder, inputs, keeps_checkpoints=names_checkpoint)
    check_users_files_not_replaced(folder, merges=options.merge, pushes=flags.push_to_hub)
