"""`hf-cp-trainer generate`: answer each row's last question, on one process."""

import argparse
import json

import torch
import transformers

from hf_cp_trainer.cli.notes import extend_or_note, note, silence_libraries
from hf_cp_trainer.data.prompts import PLAIN_PROMPT, PromptCollator, reference_of
from hf_cp_trainer.options.data import DataOptions
from hf_cp_trainer.options.generate import GenerateOptions
from hf_cp_trainer.tuning.answering import Answerer, check_cache_fits
from hf_cp_trainer.tuning.context import has_position_table, past_the_limit
from hf_cp_trainer.tuning.dataset import Data
from hf_cp_trainer.tuning.source import ModelSource


def run(flags: argparse.Namespace) -> int:
    """Print a line of JSON for each row, as soon as it is answered."""
    options = GenerateOptions.from_flags(flags)
    data_options = DataOptions.from_flags(flags)
    if data_options.long_rows not in ("error", "drop"):
        raise ValueError("A cut would take the end off a question. Give `--long_rows drop`.")
    silence_libraries()
    source = ModelSource.from_flags(flags)
    data = Data.read(source, flags.data, data_options, collator_class=PromptCollator)
    survey = data.survey()
    for bad_rows in survey.report():
        note(f"Skipped {bad_rows}")
    if survey.dropped:
        note(f"Dropped {len(survey.dropped):,} rows of more than {data_options.max_length:,} tokens.")
    if survey.ignored:
        note(f"These keys are no part of the prompts: {', '.join(sorted(survey.ignored))}.")
    if survey.layouts[PLAIN_PROMPT] and data.collator.processor.chat_template:
        note(
            f"{survey.layouts[PLAIN_PROMPT]:,} row(s) are plain text, which is continued without the chat template. "
            "To ask a `prompt` as a question, give `--columns prompt=instruction`."
        )
    examples, _ = data.split(survey)
    longest = data.longest_example(survey) + options.max_new_tokens
    source = extend_or_note(
        source, longest, data_options.max_length and data_options.max_length + options.max_new_tokens
    )
    if (refusal := past_the_limit(source.config(), longest)) and has_position_table(source.config()):
        raise ValueError(f"{refusal} Lower `--max_new_tokens`, or give `--max_length` with `--long_rows drop`.")
    on_gpu = torch.cuda.is_available() and not options.use_cpu
    check_cache_fits(source.config(), longest, on_gpu)

    answerer = Answerer(source, data.collator, options, on_gpu)
    transformers.set_seed(options.seed)
    for example in examples:
        row = data.rows[example]
        answer = answerer.answer(row)
        line = {"row": row.where, **answer._asdict(), "reference": reference_of(row)}
        if isinstance(row.fields, dict) and isinstance(row.fields.get("id"), str | int):
            line["id"] = row.fields["id"]
        print(json.dumps(line), flush=True)
    return 0
