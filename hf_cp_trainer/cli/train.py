"""`hf-cp-trainer train`: check the flags, the model and the data, and then train on each rank."""

import argparse
from importlib import import_module
from pathlib import Path

from hf_cp_trainer.cli.data_summary import print_training_data
from hf_cp_trainer.cli.startup import starting, survey_on_all_ranks
from hf_cp_trainer.data.survey import Survey
from hf_cp_trainer.model.loading import skeleton
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.model.probe import check_model
from hf_cp_trainer.options.data import DataOptions, HeldOutOptions
from hf_cp_trainer.options.run import RankOptions, RunOptions
from hf_cp_trainer.tuning.arguments import argument_values, build_arguments
from hf_cp_trainer.tuning.checks import check_flags
from hf_cp_trainer.tuning.context import past_the_limit
from hf_cp_trainer.tuning.dataset import Data
from hf_cp_trainer.tuning.launcher import is_launched
from hf_cp_trainer.tuning.lora import check_lora_options, with_lora_defaults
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
        options = RunOptions.from_flags(flags)
        check_flags(flags, has_gpus=startup.num_gpus > 0)
        _check_folders(flags, source, options)
        if options.lora:
            import_module("peft")  # so that its absence shows before the data check
        source.extended_to(flags.max_length or 0)  # so that a bad flag for RoPE shows before it too
        parts = ModelParts.of(skeleton(source.config()))
        check_model(parts)
        check_lora_options(parts.model, source, options)
        check_tower_options(parts, options)
        options = with_lora_defaults(options, source)
        data = Data.read(source, flags.data, DataOptions.from_flags(flags), HeldOutOptions.from_flags(flags))

        survey = Survey.from_json(startup.payload, data.rows) if startup.payload else None
        if not is_launched():
            survey = data.survey()
            print_training_data(data, survey)
            if startup.ranks_to_start:
                _extended(source, data, survey)
                return startup.start_ranks(survey.to_json())
        values = argument_values(flags, data, parts)
        args = build_arguments(flags.method, values)
        if survey is None:
            survey = survey_on_all_ranks(data, args)
            if args.process_index == 0:
                print_training_data(data, survey)
        source = _extended(source, data, survey)
        return Run(source, parts, data, survey, options, RankOptions.from_flags(flags), args, flags, values).train()


def _extended(source: ModelSource, data: Data, survey: Survey) -> ModelSource:
    """Return the model as the flags for RoPE extend it. Refuse sequences that are past its limit without them."""
    longest = data.longest_example(survey)
    source = source.extended_to(data.options.max_length or longest)
    refusal = past_the_limit(source.config(), longest)
    if refusal and source.options.rope_scaling != "none":
        raise ValueError(f"{refusal} To shorten the rows instead, give `--max_length` and `--long_rows`.")
    return source


def _check_folders(flags: argparse.Namespace, source: ModelSource, options: RunOptions) -> None:
    """Refuse an output folder in which the run would replace the user's files."""
    inputs = [
        ("MODEL", source.name),
        ("adapter", source.adapter),
        ("chat template", flags.chat_template),
        *(("DATA", name) for name in flags.data),
    ]
    folder = Path(flags.output_dir)
    names_checkpoint = str(flags.resume_from_checkpoint or "false").lower() != "false"
    check_inputs_not_replaced(folder, inputs, keeps_checkpoints=names_checkpoint)
    check_users_files_not_replaced(folder, merges=options.merge, pushes=flags.push_to_hub)
