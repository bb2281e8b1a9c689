"""Batches whose sequences share prefixes."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode

from hf_cp_trainer.engine import call, decoder


def words(draw, count):
    return [draw.randrange(3, 240) for _ in range(count)]


def random_documents(draw, count, longest_branch=30):
    """Each document continues a random prefix of an earlier one. Some repeat one, end inside one, or begin afresh."""
    documents = [words(draw, draw.randint(longest_branch, 2 * longest_branch))]
    while len(documents) < count:
        earlier = draw.choice(documents)
        kept = draw.choice([0, len(earlier), *(draw.randint(len(earlier) // 2, len(earlier)) for _ in range(4))])
        tail = draw.choice([0, 1, draw.randint(1, longest_branch), draw.randint(1, longest_branch)])
        documents.append(earlier[:kept] + words(draw, max(tail, 2 - kept)))
    draw.shuffle(documents)
    return documents


def two_levels(draw):
    """A prompt of 40 tokens with two questions, one of which has two answers. And a document that shares nothing."""
    prompt, question = words(draw, 40), words(draw, 2)
    tails = [question + words(draw, 9), words(draw, 14), question + words(draw, 7)]
    return [prompt + tails[0], words(draw, 47), prompt + tails[1], prompt + tails[2]]


def labels_of(document, unlabelled):
    return torch.tensor(document).masked_fill(torch.arange(len(document)) < min(unlabelled, len(document) - 1), -100)


def padded(documents, unlabelled=1, left=0):
    """Pad on the right, and with `left` tokens on the left, as prompts of one length are."""
    ids = [torch.tensor([0] * left + document) for document in documents]
    labels = [torch.cat([torch.full([left], -100), labels_of(document, unlabelled)]) for document in documents]
    masks = [(torch.arange(len(x)) >= left).long() for x in ids]
    return {
        "input_ids": pad_sequence(ids, True),
        "labels": pad_sequence(labels, True, -100),
        "attention_mask": pad_sequence(masks, True),
    }


def packed(documents, unlabelled=1):
    """Return one pack, and its documents as batches of their own."""
    apart = [{"input_ids": torch.tensor([x]), "labels": labels_of(x, unlabelled)[None]} for x in documents]
    pack = {key: torch.cat([batch[key] for batch in apart], 1) for key in ("input_ids", "labels")}
    return pack | {"position_ids": torch.cat([torch.arange(len(x)) for x in documents])[None]}, apart


def asked_twice(family, other_media=False):
    """A family's batch, and the same sequences again with other last tokens. The second time the pixels may differ."""
    first, second = family.batch(0, 71), family.batch(0, 71)
    for key, x in second.items():
        if other_media and x.is_floating_point() and x.ndim > 1 and "mask" not in key:
            second[key] = x * 1.5
    last = first["attention_mask"].sum(1, keepdim=True) - 1
    for key in ("input_ids", "labels"):
        second[key] = second[key].scatter(1, last, 5)
    return {key: torch.cat([x, second[key]]) for key, x in first.items()}


@contextmanager
def watching():
    """Yield the trees that run, and the reasons that are logged for running none."""
    trees, reasons = [], []
    with (
        mock.patch.object(decoder, "log_first_saving", lambda _, tree: trees.append(tree)),
        mock.patch.object(call, "warn_once", reasons.append),
    ):
        yield trees, reasons


class LinearWork(TorchDispatchMode):
    """Counts the multiplications of linear layers."""

    total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            first, second = args[-2:]
            self.total += first.numel() * second.shape[-1]
        return function(*args, **kwargs or {})
