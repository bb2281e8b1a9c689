"""Show what would be trained, without loading the weights."""

import argparse
import json
import math
from collections import Counter
from itertools import groupby

from transformers import PreTrainedTokenizerBase

from hf_cp_trainer.cli.flags import add_fields, silence_libraries
from hf_cp_trainer.data.conversation import WHOLE
from hf_cp_trainer.data.files import ExampleId
from hf_cp_trainer.data.survey import Survey
from hf_cp_trainer.plan.batch import IGNORE
from hf_cp_trainer.tuning.dataset import Data, DataOptions
from hf_cp_trainer.tuning.progress import fact

BAR = 40  # characters
LONG_RUN = 4  # tokens


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="a JSON, JSON Lines, Parquet or CSV file, a folder or a hub name")
    add_fields(parser, "data", DataOptions)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--show", type=int, default=1, metavar="N", help="print the first N rows (default: 1)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_data_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.show < 0:
        raise ValueError(f"`--show` is {args.show}. Give 0 or more.")
    silence_libraries()
    data = Data.read(args.model, args.data, DataOptions.of(vars(args)))
    survey = data.survey()
    first_rows = set(survey.kept_rows[: args.show])
    shown = [example for example in survey.lengths if example.row in first_rows]
    if args.json:
        print(json.dumps(_as_json(data, survey, shown)))
        return 0
    print_survey(data, survey)
    histogram = _histogram(survey.known_lengths)
    for most, count in histogram.items():
        bar = "#" * math.ceil(BAR * count / max(histogram.values()))
        print(f"  up to {most:>9,} {count:>9,} {bar}")
    for example in shown:
        turns = "" if example.cut == WHOLE else f", up to turn {example.cut.stop}"
        print(f"\n{data.rows.where(example.row)}{turns}, with the labelled text in [[ ]]:\n{marked(data, example)}")
    return 0


def _as_json(data: Data, survey: Survey, shown: list[ExampleId]) -> dict[str, object]:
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
        "histogram": _histogram(survey.known_lengths),
        "labelled_share": survey.share("labelled"),
        "media_share": survey.share("media"),
        "rows": [{key: example[key].tolist() for key in ("input_ids", "labels")} for example in examples],
    }


def print_survey(data: Data, survey: Survey) -> None:
    """Print the summary of the data: what is trained on, and all that is left out."""
    lengths = survey.known_lengths
    limit = data.collator.max_length
    num_rows = len(survey.kept_rows)
    files = f" in {len(data.rows.sources):,} files" if len(data.rows.sources) > 1 else ""
    fact("Data", f"{num_rows:,} rows{files}; layout: {', '.join(survey.layouts)}")
    if len(survey.lengths) > num_rows:
        fact("Split", f"into {len(survey.lengths):,} examples, so that each answer keeps its reasoning")
    shares = f"{survey.share('labelled'):.1%} labelled, {survey.share('media'):.1%} media"
    num_unread = len(survey.lengths) - len(lengths)
    unread = f", without {num_unread:,} examples with media" if num_unread else ""
    fact("Tokens", f"{sum(lengths):,}{unread}; {shares}; the longest example has {max(lengths, default=0):,}")
    if survey.counts["video"]:
        fact("Video", data.collator.videos.describe())
    if survey.ignored:
        fact("Ignored", f"the keys {', '.join(sorted(survey.ignored))}")
    for note in data.rows.notes:
        fact("Ignored", note)
    if survey.bad_rows:
        fact("Skipped", "\n  ".join([f"{len(survey.bad_rows):,} bad row(s)", *survey.report()]))
    if survey.dropped:
        first = data.rows.where(survey.dropped[0])
        fact("Dropped", f"{len(survey.dropped):,} rows of more than {limit:,} tokens; the first is {first}")
    if survey.counts["cut"]:
        fact("Truncated", f"{survey.counts['cut']:,} examples end at the limit of {limit:,} tokens")
    if survey.counts["escapes"]:
        fact("Note", f"{survey.counts['escapes']:,} row(s) spell control tokens, which are read as plain text")
    if data.collator.processor.chat_template and (openings := data.collator.template.openings):
        fact("Note", f"the template closes no answer, so the model learns to stop with {openings.after_text.strip()}")


def marked(data: Data, example_id: ExampleId) -> str:
    """Return an example's text, with its labelled tokens in brackets."""
    ((_, example),) = data.collator.examples(data.rows[example_id], "skip")
    pairs = zip(example["input_ids"].tolist(), example["labels"].tolist(), strict=True)
    pieces = []
    for is_labelled, span in groupby(pairs, lambda pair: pair[1] != IGNORE):
        text = _decoded([token for token, _ in span], data.collator.tokenizer)
        pieces.append(f"[[{text}]]" if is_labelled else text)
    return "".join(pieces)


def _decoded(ids: list[int], tokenizer: PreTrainedTokenizerBase) -> str:
    """Decode tokens, and write a long run of one token once, with its length."""
    runs = [list(run) for _, run in groupby(ids)]
    pieces = []
    for is_long, group in groupby(runs, lambda run: len(run) >= LONG_RUN):
        if is_long:
            pieces += [f"{tokenizer.decode(run[:1])}*{len(run)}" for run in group]
        else:
            pieces.append(tokenizer.decode([token for run in group for token in run]))
    return "".join(pieces)


def _histogram(lengths: list[int]) -> dict[int, int]:
    """Count the examples up to each power of two."""
    counts = Counter((length - 1).bit_length() for length in lengths)
    return {2**power: counts[power] for power in range(min(counts, default=1), max(counts, default=0) + 1)}
