"""Show what would be trained, without loading the weights."""

import argparse
import json
from collections import Counter
from itertools import groupby
from typing import Any

from hf_cp_trainer.cli.flags import add_fields, silence_libraries
from hf_cp_trainer.data.survey import Survey
from hf_cp_trainer.sequence.batch import IGNORE
from hf_cp_trainer.tuning.dataset import Data, DataOptions
from hf_cp_trainer.tuning.progress import fact

BAR = 40  # characters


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
    shown, histogram = list(survey.lengths)[: args.show], _histogram(survey.known_lengths)
    if args.json:
        examples = (data.collator.encode(data.rows[index]) for index in shown)
        print(json.dumps({
            "layouts": survey.layouts, "row_count": len(survey.lengths), "dropped_rows": len(survey.dropped),
            "tokens": sum(survey.known_lengths), "histogram": histogram, "labelled_share": survey.share("labelled"),
            "media_share": survey.share("media"),
            "rows": [{key: example[key].tolist() for key in ("input_ids", "labels")} for example in examples],
        }))  # fmt: skip
        return 0
    print_survey(data, survey)
    for most, count in histogram.items():
        print(f"  up to {most:>9,} {count:>9,} {'#' * -(-BAR * count // max(histogram.values()))}")
    for index in shown:
        print(f"\n{data.rows[index].where}, with the labelled text in [[ ]]:\n{marked(data, index)}")
    return 0


def print_survey(data: Data, survey: Survey) -> None:
    lengths, limit = survey.known_lengths, data.collator.max_length
    fact("Data", f"{len(survey.lengths):,} rows; layout: {', '.join(survey.layouts)}")
    shares = f"{survey.share('labelled'):.1%} labelled, {survey.share('media'):.1%} media"
    unread = f", without {count:,} rows with media" if (count := len(survey.lengths) - len(lengths)) else ""
    fact("Tokens", f"{sum(lengths):,}{unread}; {shares}; the longest row has {max(lengths, default=0):,}")
    if survey.dropped:
        first = data.rows[survey.dropped[0]].where
        fact("Dropped", f"{len(survey.dropped):,} rows of more than {limit:,} tokens; the first is {first}")
    if survey.counts["cut"]:
        fact("Truncated", f"{survey.counts['cut']:,} rows end at the limit of {limit:,} tokens")
    if data.collator.processor.chat_template and not data.collator.template.closings:
        fact("Note", "the template closes no answer, so stopping is not learnt; `--chat-template` can give another")


def marked(data: Data, index: int) -> str:
    """A row's text, with each long run of one token written once."""
    example = data.collator.tokens(data.rows[index], checks_videos=False)
    decode = data.collator.tokenizer.decode

    def text(pairs: Any) -> str:
        runs = [list(run) for _, run in groupby(token for token, _ in pairs)]
        return "".join(
            "".join(f"{decode(run[:1])}*{len(run)}" for run in group)
            if is_long
            else decode([x for run in group for x in run])
            for is_long, group in groupby(runs, lambda run: len(run) > 3)
        )

    spans = groupby(
        zip(example["input_ids"].tolist(), example["labels"].tolist(), strict=True), lambda x: x[1] != IGNORE
    )
    return "".join(f"[[{text(pairs)}]]" if is_labelled else text(pairs) for is_labelled, pairs in spans)


def _histogram(lengths: list[int]) -> dict[int, int]:
    """The count of rows up to each power of two."""
    counts = Counter((length - 1).bit_length() for length in lengths)
    return {2**power: counts[power] for power in range(min(counts, default=1), max(counts, default=0) + 1)}
