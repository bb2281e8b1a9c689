"""Show what would be trained, without loading the weights."""

import argparse
import json
from collections import Counter

from hf_cp_trainer.cli.data_summary import count_tokens, mark_labels, print_survey
from hf_cp_trainer.cli.notes import extend_or_note, silence_libraries
from hf_cp_trainer.data.files import ExampleId
from hf_cp_trainer.data.mixture import Portion, examples_of
from hf_cp_trainer.data.survey import Survey
from hf_cp_trainer.integrations.trainer.output_folder import CONFIG
from hf_cp_trainer.model.loading import find_file
from hf_cp_trainer.options.reports import InspectOptions
from hf_cp_trainer.tensors import ceil_div
from hf_cp_trainer.tuning.dataset import Data
from hf_cp_trainer.tuning.methods import method_class
from hf_cp_trainer.tuning.source import ModelSource

BAR_WIDTH = 40  # characters


def run(flags: argparse.Namespace) -> int:
    """Check the data, and print a summary, a histogram of lengths and the first rows."""
    options = InspectOptions.from_flags(flags)
    silence_libraries()
    source = ModelSource.from_flags(flags)
    data = method_class(flags.method)(flags).read_data(source)
    survey = data.survey()
    if find_file(source.name, CONFIG):  # a folder with only a processor can be inspected too
        extend_or_note(source, max(survey.known_lengths, default=0), data.options.max_length)
    portions = data.portions(survey) if survey.lengths else []
    rows = [unit for portion in portions if not portion.ingredient.evaluates for unit in portion.kept]
    eval_rows = [unit for portion in portions if portion.ingredient.evaluates for unit in portion.evaluation]
    shown = examples_of(rows[: options.show])
    shown_for_evaluation = examples_of(eval_rows[: options.show])
    if options.json:
        encoded = {"rows": _encoded(data, shown), "eval_rows": _encoded(data, shown_for_evaluation)}
        print(json.dumps(_as_json(data, survey, portions) | encoded))
        return 0
    print_survey(data, survey)
    histogram = _histogram(survey.known_lengths)
    for max_length, count in histogram.items():
        bar = "#" * ceil_div(BAR_WIDTH * count, max(histogram.values()))
        print(f"  up to {max_length:>9,} {count:>9,} {bar}")
    for examples, purpose in ((shown, ""), (shown_for_evaluation, ", for evaluation")):
        for example in examples:
            print(f"\n{_name(data, example)}{purpose}, with the labelled text in [[ ]]:")
            print(mark_labels(data, example))
    return 0


def _name(data: Data, example: ExampleId) -> str:
    where = data.rows.where(example.row)
    part = data.collator.describe(data.rows[example])
    return f"{where}, {part}" if part else where


def _encoded(data: Data, shown: list[ExampleId]) -> list[dict[str, list[int]]]:
    """Return the examples' tokens and labels."""
    examples = (data.collator.encode(data.rows[example]) for example in shown)
    return [{key: example[key].tolist() for key in ("input_ids", "labels")} for example in examples]


def _as_json(data: Data, survey: Survey, portions: list[Portion]) -> dict[str, object]:
    """Return the summary, for `--json`."""
    return {
        "layouts": survey.layouts,
        "row_count": len(survey.kept_rows),
        "example_count": len(survey.lengths),
        "dropped_rows": len(survey.dropped),
        "bad_rows": [bad._asdict() for bad in survey.bad_rows.values()],
        "ignored_keys": sorted(survey.ignored),
        "passed_over": data.rows.notes,
        "video": data.collator.videos.describe() if survey.counts["video"] else None,
        "tokens": sum(survey.known_lengths),
        "shared_tokens": survey.shared_tokens(data.options.pack_length),
        "histogram": _histogram(survey.known_lengths),
        "labelled_share": survey.share("labelled"),
        "media_share": survey.share("media"),
        "sources": [_source_as_json(portion, survey) for portion in portions],
    }


def _source_as_json(portion: Portion, survey: Survey) -> dict[str, object]:
    return {
        "name": str(portion.ingredient.name),
        "split": portion.ingredient.split,
        "row_count": len(portion.kept),
        "train_row_count": len(portion.train),
        "train_tokens": count_tokens(portion.train, survey),
        "eval_row_count": len(portion.evaluation),
        "eval_tokens": count_tokens(portion.evaluation, survey),
    }


def _histogram(lengths: list[int]) -> dict[int, int]:
    """Count the examples in buckets that each end at a power of two."""
    counts = Counter((length - 1).bit_length() for length in lengths)
    powers = range(min(counts, default=1), max(counts, default=0) + 1)
    return {2**power: counts[power] for power in powers}
