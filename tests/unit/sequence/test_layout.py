"""Seeded properties of the zigzag layout and of documents."""

import torch
from harness import draws

from hf_cp_trainer.sequence.batch import FILLS
from hf_cp_trainer.sequence.documents import read_documents
from hf_cp_trainer.sequence.zigzag import Zigzag


def test_shard_and_unshard_are_inverse_and_causal_work_is_even():
    for rng in draws():
        rows, length, size = rng.randint(1, 3), rng.randint(1, 90), rng.randint(1, 8)
        x = torch.arange(rows * length).view(rows, length)
        layouts = [Zigzag(rows, length, size, rank) for rank in range(size)]
        parts = torch.stack([layout.shard(x, fill=-1) for layout in layouts])
        assert layouts[0].unshard(parts).equal(x)
        assert (parts == -1).sum() == rows * (layouts[0].padded - length) < rows * 2 * size
        assert len(layouts[0].columns.sum(1).unique()) == 1


def test_every_way_to_mark_documents_agrees():
    for rng in draws():
        sizes = torch.tensor([rng.choice([1, 1, 2, 7, 33]) for _ in range(rng.randint(1, 6))])
        ids, edges = torch.repeat_interleave(sizes)[None], torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
        positions = torch.arange(ids.numel()) - edges[ids]
        forms = {"position_ids": positions, "cu_seq_lens_q": edges, "seq_idx": ids}
        for batch in (forms, *({key: value} for key, value in forms.items())):
            documents = read_documents(batch, ids.shape)
            assert (
                documents.ids.equal(ids) and documents.offsets.equal(positions) and documents.end.equal(edges[ids + 1])
            )


def test_each_key_has_its_own_fill():
    layout, x = Zigzag(1, 5, size=2), torch.tensor([[1, 1, 0, 1, 1]])
    filled = {key: layout.pad(x, fill=fill)[0, 5:].tolist() for key, fill in FILLS.items()}
    fills = {"labels": -100, "shift_labels": -100, "attention_mask": 0, "loss_mask": 0, "padding_mask": 1}
    assert filled == {key: [fill] * 3 for key, fill in fills.items()}
