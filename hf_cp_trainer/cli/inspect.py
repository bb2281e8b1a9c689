"""Show what would be trained, without loading the weights."""

import argparse
import json
from collections import Counter

from hf_cp_trainer.cli.data_summary import mark_labels, print_survey
from hf_cp_trainer.cli.notes import extend_or_note, silence_libraries
from hf_cp_trainer.data.conversation import WHOLE
from hf_cp_trainer.data.files import ExampleId
from hf_cp_trainer.data.survey import Survey
from hf_cp_trainer.options.data import DataOptions, HeldOutOptions
from hf_cp_trainer.options.reports import InspectOptions
from hf_cp_trainer.tensors import ceil_div
from hf_cp_trainer.tuning.dataset import Data
from hf_cp_trainer.tuning.source import ModelSource

BAR_WIDTH = 40  # characters


def run(flags: argparse.Namespace) -> int:
    """Check the data, and print a summary, a histogram of lengths and the first rows."""
    options = InspectOptions.from_flags(flags)
    silence_libraries()
    source = ModelSource.from_flags(flags)
    data = Data.read(source, flags.data, DataOptions.from_flags(flags), HeldOutOptions.from_flags(flags))
    survey = data.survey()
    extend_or_note(source, max(survey.known_lengths, default=0), data.options.max_length)
    first_rows = set(survey.kept_rows[: options.show])
    shown = [example for example in survey.lengths if example.row in first_rows]
    if options.json:
        print(json.dumps(_as_json(data, survey, shown)))
        return 0
    print_survey(data, survey)
    histogram = _histogram(survey.known_lengths)
    for max_length, count in histogram.items():
        bar = "#" * ceil_div(BAR_WIDTH * count, max(histogram.values()))
        print(f"  up to {max_length:>9,} {count:>9,} {bar}")
    for example in shown:
        turns = "" if example.cut == WHOLE else f", up to turn {example.cut.stop}"
        print(f"\n{data.rows.where(example.row)}{turns}, with the labelled text in [[ ]]:")
        print(mark_labels(data, example))
    return 0


def _as_json(data: Data, survey: Survey, shown: list[ExampleId]) -> dict[str, object]:
    """Return the summary, and the tokens and labels of the `shown` examples, for `--json`."""
    examples = (data.collator.encode(data.rows[example]) for example in shown)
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
        "rows": [{key: example[key].tolist() for key in ("input_ids", "labels")} for example in examples],
    }


def _histogram(lengths: list[int]) -> dict[int, int]:
    """Count the examples in buckets that each end at a power of two."""
    counts = Counter((length - 1).bit_length() for length in lengths)
    powers = range(min(counts, default=1), max(counts, default=0) + 1)
    return {2**power: counts[power] for power in powers}
