"""`hf-cp-trainer evaluate`: check the flags, the models and the data, measure on each rank, and print the results."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import fields
from pathlib import Path

import torch.distributed as dist

from hf_cp_trainer.cli.data_summary import print_survey
from hf_cp_trainer.cli.notes import extend_or_note, note, note_if_not_scaled
from hf_cp_trainer.cli.startup import starting, survey_on_all_ranks
from hf_cp_trainer.data.survey import Survey
from hf_cp_trainer.distributed.agreement import together
from hf_cp_trainer.distributed.mesh import Splits
from hf_cp_trainer.errors import CHOICES
from hf_cp_trainer.evaluation.haystack import sentences_of
from hf_cp_trainer.evaluation.needle import NeedleGrid, NeedleTest, default_lengths
from hf_cp_trainer.evaluation.positions import LossTest
from hf_cp_trainer.evaluation.results import Report
from hf_cp_trainer.evaluation.run import Evaluator, device_arguments
from hf_cp_trainer.evaluation.subject import Subject, flags_of_compared
from hf_cp_trainer.evaluation.table import as_text
from hf_cp_trainer.layers.parallel.sizes import check_splits
from hf_cp_trainer.options.data import DataOptions
from hf_cp_trainer.options.evaluate import EvaluateDeviceOptions, EvaluateOptions, NeedleOptions
from hf_cp_trainer.options.run import RankOptions
from hf_cp_trainer.tuning.context import limit_of
from hf_cp_trainer.tuning.launcher import is_launched
from hf_cp_trainer.tuning.progress import print_field

_NEEDLE_FLAGS = ("lengths", "depths", "trials", "loss")
_PROMPT_FLAGS = ("chat_template", "processor_options")  # the options for data that the needle's prompts follow
# Those that decide which text is read. The others make examples, which only the loss needs.
_READING_FLAGS = (
    "dataset_config",
    "dataset_split",
    "streamed_rows",
    "columns",
    "ignore_columns",
    "bad_rows",
    "media_dir",
    "media_first",
)


def run(flags: argparse.Namespace) -> int:
    """Start the ranks, or evaluate if this process is one."""
    options = EvaluateOptions.from_flags(flags)
    _check_flags(flags)
    with starting(flags) as startup:
        with _stdout_to_stderr():
            if not is_launched():
                _check_plot(options)
            subjects = _find_subjects(flags)
            if startup.ranks_to_start:  # the ranks would find it too, but only after the data check
                for subject in subjects:
                    check_splits(subject.parts, Splits(flags.tp, flags.ep), startup.ranks_to_start)
            _survey_in_this_process(subjects, flags, startup.payload)
            if startup.ranks_to_start:
                for subject in subjects:
                    subject.check_length()
        if startup.ranks_to_start:
            surveys = [subject.loss_test.survey.to_json() for subject in subjects if subject.loss_test]
            return startup.start_ranks({"surveys": surveys})
        with _stdout_to_stderr():
            report = _evaluate(subjects, flags, options)
    if int(os.environ.get("RANK", 0)) == 0:
        _show(report, options)
    return 0


# Before the weights load


def _measures_loss(flags: argparse.Namespace) -> bool:
    return bool(flags.data) and (flags.loss or not flags.needle)


def _check_flags(flags: argparse.Namespace) -> None:
    """Refuse a flag that would be ignored. One in a `--config` file is passed over, so that a file serves all."""
    NeedleOptions.from_flags(flags)
    if not flags.data and not flags.needle:
        raise ValueError("Give DATA after MODEL to measure the loss, or `--needle`, or both.")
    data_flags = {option.name for option in fields(DataOptions)} - {*_PROMPT_FLAGS}
    reasons: dict[str, str] = {}
    if not flags.needle:
        reasons |= dict.fromkeys(_NEEDLE_FLAGS, "is for the needle test. Add `--needle`")
    if not _measures_loss(flags):
        remedy = "Leave `--no_loss` out" if flags.data else "Give DATA"
        unused = {*data_flags - {*_READING_FLAGS}, "bins", "share_prefixes"}
        if flags.rope_scaling:
            unused.remove("max_length")  # it sets the factor
        reasons |= dict.fromkeys(unused, f"is for the loss of DATA, which is not measured. {remedy}")
    if not flags.data:
        reasons |= dict.fromkeys((*_READING_FLAGS, "loss"), "is for DATA. Give DATA")
    for flag in (word.partition("=")[0] for word in flags.words if word.startswith("--")):
        if reason := reasons.get(flag[2:].replace("-", "_").removeprefix("no_")):
            raise ValueError(f"`{flag}` {reason}, or leave `{flag}` out.")


def _check_plot(options: EvaluateOptions) -> None:
    if options.plot is not None:
        from hf_cp_trainer.evaluation import plot

        plot.check_file(Path(options.plot))


def _find_subjects(flags: argparse.Namespace) -> list[Subject]:
    """Return `MODEL` and the model of `--compare`, with their needle tests."""
    subjects = [Subject.from_flags(flags)]
    if flags.compare is not None:
        subjects.append(Subject.from_flags(flags_of_compared(flags)))
    if flags.needle:
        options = NeedleOptions.from_flags(flags)
        limit = limit_of(subjects[0].source.extended_to(flags.max_length or 0).config())
        lengths = options.parsed_lengths() or default_lengths(limit)
        grid = NeedleGrid(lengths, options.parsed_depths(), options.trials, options.seed)
        for subject in subjects:
            sentences = sentences_of(subject.data) if subject.data else None
            subject.needle_test = NeedleTest(subject.processor, grid, sentences)
    return subjects


def _survey_in_this_process(
    subjects: list[Subject], flags: argparse.Namespace, payload: dict[str, list[dict]] | None
) -> None:
    """Check the rows, or take the result from our launcher. Under another launcher, that is left to the ranks."""
    for number, subject in enumerate(subjects):
        if subject.data is None or not _measures_loss(flags):
            continue
        if payload:
            subject.loss_test = LossTest(subject.data, Survey.from_json(payload["surveys"][number], subject.data.rows))
        elif not is_launched():
            subject.loss_test = LossTest(subject.data, subject.data.survey())
            subject.data.split(subject.loss_test.survey)  # raises if no row is left


def _extend(subjects: list[Subject], flags: argparse.Namespace) -> None:
    """Apply the flags for RoPE to the first model. Say which sequences are past a model's limit."""
    for subject in subjects:
        subject.check_length()
    first, *others = subjects
    longest = first.longest_example
    extended = extend_or_note(first.source, longest, max(flags.max_length or 0, longest))
    note_if_not_scaled(first.source, extended)
    first.source = extended
    for subject in others:
        limit = limit_of(subject.source.config())
        if limit and subject.longest_example > limit:
            note(f"The compared model goes past its limit of {limit:,} tokens, to {subject.longest_example:,}.")


# On each rank


def _evaluate(subjects: list[Subject], flags: argparse.Namespace, options: EvaluateOptions) -> Report:
    starts_process_group = not dist.is_initialized()
    args = device_arguments(EvaluateDeviceOptions.from_flags(flags), flags.seed)
    for subject in subjects:
        if subject.data and _measures_loss(flags) and not subject.loss_test:
            subject.loss_test = LossTest(subject.data, survey_on_all_ranks(subject.data, args))
    _extend(subjects, flags)
    CHOICES.disabled = True  # the summary says what was chosen
    evaluator = Evaluator(subjects, RankOptions.from_flags(flags), args)
    world = evaluator.accelerator.mesh.world
    with together(world):
        if world.rank == 0:  # the only one that draws
            _check_plot(options)
            print_field("Ranks", evaluator.describe())
    results = []
    for subject in subjects:
        if world.rank == 0:
            _print_tests(subject)
        results.append(evaluator.evaluate(subject))
    if starts_process_group:
        evaluator.accelerator.end_training()
    return Report(results, options.bins)


def _print_tests(subject: Subject) -> None:
    print_field("Testing", subject.name)
    if subject.loss_test:
        print_survey(subject.loss_test.data, subject.loss_test.survey)
    if test := subject.needle_test:
        tokens = sum(trial.length for trial in test.trials)
        form = "in the chat template" if subject.processor.chat_template else "as plain text"
        print_field("Needles", f"{len(test.trials):,} prompts {form}, with {tokens:,} tokens in all")
        if len(test.haystack) < max(test.grid.lengths):
            note(f"DATA has only {len(test.haystack):,} tokens of text, so it repeats in the longer prompts.")


def _show(report: Report, options: EvaluateOptions) -> None:
    """Print the results, and then draw them. So a failure to draw loses nothing."""
    if len({result.losses.tokens for result in report.results if result.losses}) > 1:
        note("The two models have different labelled tokens, so their losses cannot be compared exactly.")
    print(json.dumps(report.to_json()) if options.json else as_text(report), flush=True)
    if options.plot is not None:
        from hf_cp_trainer.evaluation import plot

        plot.save(report, Path(options.plot))


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep stdout for the results. Gloo and NCCL write to its descriptor, so that is redirected too."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
