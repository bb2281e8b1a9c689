"""Seeded properties of the zigzag layout and of documents."""

import torch
from harness import draws

from hf_cp_trainer.plan.batch import FILLS
from hf_cp_trainer.plan.boundaries import read_segments
from hf_cp_trainer.plan.layout import Zigzag
from hf_cp_trainer.plan.pieces import Pieces


def test_shard_and_unshard_are_inverse_and_causal_work_is_even():
    for rng in draws():
        rows, length, size = rng.randint(1, 3), rng.randint(1, 90), rng.randint(1, 8)
        x = torch.arange(rows * length).view(rows, length)
        layouts = [Zigzag(rows, length, size, rank) for rank in range(size)]
        parts = torch.stack([layout.shard(x, fill=-1) for layout in layouts])
        assert layouts[0].unshard(parts).equal(x)
        assert (parts == -1).sum() == rows * (layouts[0].padded_length - length) < rows * 2 * size
        assert len(layouts[0].indices.sum(1).unique()) == 1


def test_every_way_to_mark_documents_agrees():
    for rng in draws():
        sizes = torch.tensor([rng.choice([1, 1, 2, 7, 33]) for _ in range(rng.randint(1, 6))])
        ids, edges = torch.repeat_interleave(sizes)[None], torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
        positions = torch.arange(ids.numel()) - edges[ids]
        forms = {"position_ids": positions, "cu_seq_lens_q": edges, "seq_idx": ids}
        for batch in (forms, *({key: value} for key, value in forms.items())):
            documents = read_segments(batch, ids.shape)
            assert (
                documents.ids.equal(ids) and documents.offsets.equal(positions) and documents.end.equal(edges[ids + 1])
            )


def test_each_key_has_its_own_fill():
    layout, x = Zigzag(1, 5, cp_size=2), torch.tensor([[1, 1, 0, 1, 1]])
    filled = {key: layout.pad(x, fill=fill)[0, 5:].tolist() for key, fill in FILLS.items()}
    fills = {"labels": -100, "shift_labels": -100, "attention_mask": 0, "loss_mask": 0, "padding_mask": 1}
    assert filled == {key: [fill] * 3 for key, fill in fills.items()}


def test_the_ranks_pieces_cover_each_document_once():
    for rng in draws():
        rows, length, size = rng.randint(1, 3), rng.randint(2, 60), rng.randint(1, 5)
        starts = torch.tensor([[i == 0 or rng.random() < 0.15 for i in range(length)] for _ in range(rows)])
        positions = torch.arange(length) - (torch.arange(length) * starts).cummax(1).values
        documents = read_segments({"position_ids": positions}, positions.shape)
        found = []
        for layout in (Zigzag(rows, length, size, rank) for rank in range(size)):
            for piece in Pieces(layout, documents).local:
                columns = layout.local_indices[piece.local].tolist()
                found += [
                    (piece.sequence, x, piece.document, piece.offset + i) for i, x in enumerate(columns) if x < length
                ]
        numbers = (starts.flatten().cumsum(0) - 1).view_as(starts)
        want = [(r, c, int(numbers[r, c]), int(positions[r, c])) for r in range(rows) for c in range(length)]
        assert sorted(found) == want
