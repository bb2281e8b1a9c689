"""What `train` and `inspect` print about the data."""

from itertools import groupby
from operator import itemgetter

from transformers import PreTrainedTokenizerBase

from hf_cp_trainer.data.files import ExampleId
from hf_cp_trainer.data.survey import Survey
from hf_cp_trainer.plan.batch import IGNORE
from hf_cp_trainer.tuning.dataset import Data
from hf_cp_trainer.tuning.progress import print_field

MIN_ABBREVIATED_REPEATS = 4  # of one token
SHOWN_CHARACTERS = 150  # at each end of the first example


def print_survey(data: Data, survey: Survey) -> None:
    """Print the summary of the data: what is trained on, and all that is left out."""
    lengths = survey.known_lengths
    limit = data.collator.max_length
    num_rows = len(survey.kept_rows)
    files = f" in {len(data.rows.sources):,} files" if len(data.rows.sources) > 1 else ""
    print_field("Data", f"{num_rows:,} rows{files}; layout: {', '.join(survey.layouts)}")
    if len(survey.lengths) > num_rows:
        print_field("Split", f"into {len(survey.lengths):,} examples, so that each answer keeps its reasoning")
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


def print_training_data(data: Data, survey: Survey) -> None:
    """Print the survey, the labels of the first example, and the number of held-out rows."""
    train_examples, eval_examples = data.split(survey)
    print_survey(data, survey)
    text = mark_labels(data, train_examples[0]).replace("\n", "\\n")
    if len(text) >= 2 * SHOWN_CHARACTERS:
        text = f"{text[:SHOWN_CHARACTERS]} ... {text[-SHOWN_CHARACTERS:]}"
    print_field("Labels", text)
    num_eval_rows = len({example.row for example in eval_examples})
    print_field("Held out", f"the last {num_eval_rows:,} row(s)" if num_eval_rows else "none")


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
