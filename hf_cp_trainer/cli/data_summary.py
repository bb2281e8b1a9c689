"""What `train` and `inspect` print about the data."""

from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter

from transformers import PreTrainedTokenizerBase

from hf_cp_trainer.data.conversation import Piece
from hf_cp_trainer.data.files import ExampleId
from hf_cp_trainer.data.mixture import Portion, Unit, examples_of
from hf_cp_trainer.data.preferences import PreferenceCollator
from hf_cp_trainer.data.survey import Survey
from hf_cp_trainer.plan.batch import IGNORE
from hf_cp_trainer.tuning.dataset import Data
from hf_cp_trainer.tuning.progress import print_field

MAX_SOURCES_LISTED = 30
MIN_ABBREVIATED_REPEATS = 4  # of one token
SHOWN_CHARACTERS = 150  # at each end of the first example


def print_survey(data: Data, survey: Survey) -> None:
    """Print the summary of the data: what is trained on, and all that is left out."""
    lengths = survey.known_lengths
    limit = data.collator.max_length
    num_rows = len(survey.kept_rows)
    portions = data.portions(survey) if survey.lengths else []
    files = f" in {data.rows.num_files:,} files" if data.rows.num_files > 1 else ""
    print_field("Data", f"{num_rows:,} rows{files}; layout: {', '.join(survey.layouts)}")
    pieces = [example for example in survey.lengths if isinstance(example.cut, Piece)]
    num_long_texts = len({piece.row for piece in pieces})
    if pieces:
        origin = f"from {num_long_texts:,} long text(s); each counts as a row below"
        print_field("Pieces", f"{len(pieces):,} of up to {limit:,} tokens, {origin}")
    if isinstance(data.collator, PreferenceCollator):
        print_field("Answers", f"{len(survey.lengths):,}, each an example with its prompt")
    elif len(survey.lengths) - len(pieces) > num_rows - num_long_texts:
        print_field("Split", f"into {len(survey.lengths):,} examples, so that each answer keeps its reasoning")
    if len(portions) > 1 or any(portion.ingredient.name.suffix for portion in portions):
        _print_sources(portions, survey)
    shares = f"{survey.share('labelled'):.1%} labelled, {survey.share('media'):.1%} media"
    num_unread = len(survey.lengths) - len(lengths)
    unread = f", without {num_unread:,} examples with media" if num_unread else ""
    print_field("Tokens", f"{sum(lengths):,}{unread}; {shares}; the longest example has {max(lengths, default=0):,}")
    if shared := survey.shared_tokens(data.options.pack_length):
        remedy = (
            "which packs can compute once" if data.options.pack_length else "which `--pack_length` can compute once"
        )
        print_field(
            "Shared", f"{shared:,} tokens ({shared / sum(lengths):.0%}) repeat another example's start, {remedy}"
        )
    if survey.counts["video"]:
        print_field("Video", data.collator.videos.describe())
    if survey.ignored:
        print_field("Ignored", f"the keys {', '.join(sorted(survey.ignored))}")
    for note in data.rows.notes:
        print_field("Ignored", note)
    if survey.bad_rows:
        print_field("Skipped", "\n  ".join([f"{len(survey.bad_rows):,} bad row(s)", *survey.report()]))
    if survey.dropped:
        first = data.rows.where(survey.dropped[0])
        print_field("Dropped", f"{len(survey.dropped):,} rows of more than {limit:,} tokens; the first is {first}")
    if survey.counts["cut"]:
        print_field("Truncated", f"{survey.counts['cut']:,} examples end at the limit of {limit:,} tokens")
    if survey.counts["escapes"]:
        print_field("Note", f"{survey.counts['escapes']:,} row(s) spell control tokens, which are read as plain text")
    template = data.collator.template
    if data.collator.processor.chat_template and template.openings:
        stop_token = template.answer_stop_token
        print_field("Note", f"the template closes no answer, so the model learns to stop with {stop_token}")


def count_tokens(units: Iterable[Unit], survey: Survey) -> int:
    """Return the tokens of these rows, without the examples whose media were not measured."""
    return sum(survey.lengths[example] or 0 for example in examples_of(units))


def _print_sources(portions: list[Portion], survey: Survey) -> None:
    """Print a line for each `DATA` argument, and for each source for evaluation."""
    train = [portion for portion in portions if not portion.ingredient.evaluates]
    all_tokens = max(1, sum(count_tokens(portion.train, survey) for portion in train))
    for portion in train[:MAX_SOURCES_LISTED]:
        counts = [f"{len(portion.kept):,} rows"]
        if portion.evaluation:
            counts.append(f"{len(portion.evaluation):,} held out")
        if portion.shared:
            counts.append(f"{portion.shared:,} left out as rows of the evaluation")
        share = count_tokens(portion.train, survey) / all_tokens
        taken = f"an epoch takes {len(portion.train):,}, with {share:.1%} of its tokens"
        print_field("Source", f"{portion.ingredient.name}: {', '.join(counts)}; {taken}")
    if len(train) > MAX_SOURCES_LISTED:
        print_field("Source", f"and {len(train) - MAX_SOURCES_LISTED:,} more, which `inspect --json` lists")
    for portion in portions[len(train) :]:
        split = f", split {portion.ingredient.split}" if portion.ingredient.split else ""
        taken = f"{len(portion.evaluation):,} for evaluation, with {count_tokens(portion.evaluation, survey):,} tokens"
        print_field("Source", f"{portion.ingredient.name}{split}: {len(portion.kept):,} rows; {taken}")


def print_training_data(data: Data, survey: Survey) -> None:
    """Print the survey, the labels of the first example, and the number of held-out rows."""
    portions = data.portions(survey)
    print_survey(data, survey)
    first_row = next(portion.train[0] for portion in portions if portion.train)
    text = mark_labels(data, first_row[0]).replace("\n", "\\n")
    if len(text) >= 2 * SHOWN_CHARACTERS:
        text = f"{text[:SHOWN_CHARACTERS]} ... {text[-SHOWN_CHARACTERS:]}"
    print_field("Labels", text)
    print_field("Held out", _describe_evaluation(portions))


def _describe_evaluation(portions: list[Portion]) -> str:
    last = [len(portion.evaluation) for portion in portions if portion.evaluation and not portion.ingredient.evaluates]
    given = sum(len(portion.evaluation) for portion in portions if portion.ingredient.evaluates)
    kinds = []
    if last:
        kinds.append(
            f"the last {sum(last):,} row(s)" + (f" of {len(last):,} sources together" if len(last) > 1 else "")
        )
    if given:
        kinds.append(f"{given:,} row(s) of evaluation data")
    return ", and ".join(kinds) or "none"


def mark_labels(data: Data, example_id: ExampleId) -> str:
    """Return an example's text, with its labelled tokens in double brackets."""
    ((_, example),) = data.collator.examples(data.rows[example_id], "skip")
    tokens = zip(example["input_ids"].tolist(), (example["labels"] != IGNORE).tolist(), strict=True)
    pieces = []
    for is_labelled, span in groupby(tokens, key=itemgetter(1)):
        text = _decode_abbreviated([token for token, _ in span], data.collator.tokenizer)
        pieces.append(f"[[{text}]]" if is_labelled else text)
    return "".join(pieces)


def _decode_abbreviated(token_ids: list[int], tokenizer: PreTrainedTokenizerBase) -> str:
    """Decode tokens, and write many repeats of one token as `token*count`."""

    def is_long(repeats: list[int]) -> bool:
        return len(repeats) >= MIN_ABBREVIATED_REPEATS

    all_repeats = [list(repeats) for _, repeats in groupby(token_ids)]
    pieces = []
    for are_long, group in groupby(all_repeats, key=is_long):
        if are_long:
            pieces += [f"{tokenizer.decode(repeats[:1])}*{len(repeats)}" for repeats in group]
        else:
            pieces.append(tokenizer.decode([token for repeats in group for token in repeats]))
    return "".join(pieces)
