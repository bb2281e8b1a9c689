"""Turning the characters that are to be learnt into labels."""

from collections.abc import Iterator
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor
from transformers import BatchEncoding, PreTrainedTokenizerBase

from hf_cp_trainer.data.answers import Span
from hf_cp_trainer.data.conversation import PlainText
from hf_cp_trainer.plan.batch import IGNORE, Inputs

HEADER_TOKENS = 3  # of a turn's opening, matched along with an answer to tell it from the same words elsewhere


def plain_example(tokenizer: PreTrainedTokenizerBase, text: PlainText) -> Inputs:
    """Return `input_ids` that end in EOS, and `labels` for all but the prompt."""
    if tokenizer.eos_token is None:
        raise ValueError("plain text must end in the tokenizer's `eos_token`, and it has none. Set one.")
    encoded = tokenizer(text.prompt + text.completion, return_offsets_mapping=bool(text.prompt), verbose=False)
    ids = encoded["input_ids"]
    first = 0
    if text.prompt:
        first = next((i for i, (_, end) in enumerate(encoded["offset_mapping"]) if end > len(text.prompt)), len(ids))
    if ids[-1:] != [tokenizer.eos_token_id]:
        ids.append(tokenizer.eos_token_id)
    input_ids = torch.tensor(ids)
    return {"input_ids": input_ids, "labels": input_ids.masked_fill(torch.arange(len(ids)) < first, IGNORE)}


def chat_labels(input_ids: Tensor, plain: BatchEncoding, answers: list[Span], media_ids: Tensor) -> Tensor:
    """Return the labels of a conversation.

    Args:
        input_ids: Its tokens, with those of its media.
        plain: The tokens of its rendered text, where media have only their placeholders, and their offsets.
        answers: In characters of that text.
        media_ids: The tokens that stand for media.
    """
    starts, ends = np.array(plain["offset_mapping"]).T
    spans = []
    for start, end, is_labelled in answers:
        first = int(np.searchsorted(ends, start, "right"))
        stop = int(np.searchsorted(starts, end, "left"))
        if first < stop:
            spans.append(Span(first, stop, is_labelled))
    if (expanded := input_ids.tolist()) != plain["input_ids"]:
        spans = list(_moved_by_media(spans, plain["input_ids"], expanded, set(media_ids.tolist())))
    labels = torch.full_like(input_ids, IGNORE)
    for first, stop, is_labelled in spans:
        labels[first:stop] = input_ids[first:stop] if is_labelled else IGNORE
    return labels


def _moved_by_media(spans: list[Span], plain: list[int], expanded: list[int], media_ids: set[int]) -> Iterator[Span]:
    """Find each answer again, from the last to the first, among the tokens that the processor gave."""
    line = _as_text(expanded)
    limit = len(expanded)
    for first, end, is_labelled in reversed(spans):
        before = plain[max(0, first - HEADER_TOKENS) : first]
        header = len(list(takewhile(lambda token: token not in media_ids, reversed(before))))
        if (found := line.rfind(_as_text(plain[first - header : end]), 0, limit)) < 0:
            raise ValueError("the processor changes the tokens of an answer. Take markup out of the answer.")
        limit = found + header
        yield Span(limit, limit + end - first, is_labelled)


def _as_text(ids: list[int]) -> str:
    """A character for each token, so that a run of them can be searched for."""
    return "".join(map(chr, ids))
