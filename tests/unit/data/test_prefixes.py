"""The packer's groups of examples with a common prefix, and media that repeat in a batch."""

import pickle
import random
import shutil

import footage
import pytest
import torch
from trees import packed, words

from hf_cp_trainer import ChatCollator, PackingSampler
from hf_cp_trainer.data.prefixes import MAX_EXPANSION, prefix_key
from hf_cp_trainer.data.video import VideoFile
from hf_cp_trainer.distributed.repeated import RepeatedMedia
from hf_cp_trainer.plan.batch import segments_of
from hf_cp_trainer.plan.tree import PrefixTree

NO_MEDIA = torch.tensor([], dtype=torch.long)


def sampler_of(documents, budget, **options):
    keys = [prefix_key(torch.tensor(document), NO_MEDIA, []) for document in documents]
    return PackingSampler(list(map(len, documents)), budget, prefixes=keys, **options)


def computed_tokens(documents):
    batch, _ = packed(documents)
    tree = PrefixTree.find(segments_of(batch), [batch["input_ids"]])
    return batch["input_ids"].numel() if tree is None else len(tree.sources)


@pytest.mark.parametrize("seed", range(25))
def test_each_example_is_packed_once_and_the_engine_computes_no_more_than_the_budget(seed):
    draw = random.Random(seed)
    system = words(draw, draw.choice([0, 20, 90]))
    documents = []
    for _ in range(draw.randint(1, 12)):
        text = system + words(draw, draw.randint(1, 400))
        documents += [text + words(draw, draw.randint(1, 60)) for _ in range(draw.choice([1, 2, 5, 40]))]
    draw.shuffle(documents)
    budget = draw.randint(550, 2000)
    packs = list(sampler_of(documents, budget, seed=seed))
    assert sorted(example for pack in packs for example in pack) == list(range(len(documents)))
    for pack in packs:
        assert computed_tokens([documents[example] for example in pack]) <= budget
        assert sum(len(documents[example]) for example in pack) <= MAX_EXPANSION * budget


def test_the_questions_on_a_document_share_a_pack():
    draw = random.Random(0)
    texts = [words(draw, 5000) for _ in range(3)]
    documents = [text + words(draw, 30) for _ in range(8) for text in texts]
    assert sorted(map(sorted, sampler_of(documents, 5600))) == [list(range(first, 24, 3)) for first in range(3)]


def test_short_documents_are_shared_in_a_large_pack():
    draw = random.Random(0)
    texts = [words(draw, 150) for _ in range(50)]
    documents = [text + words(draw, 10) for text in texts for _ in range(4)]
    assert len(sampler_of(documents, 16384)) == 1


def test_data_without_long_common_prefixes_are_packed_as_without_keys():
    draw = random.Random(0)
    documents = [[5] * 40 + words(draw, draw.randint(1, 200)) for _ in range(60)]
    with_keys = sampler_of(documents, 512, replicas=4)
    plain = PackingSampler(list(map(len, documents)), 512, replicas=4)
    assert list(with_keys) == list(plain) and with_keys.describe() == plain.describe()


def test_a_key_follows_a_videos_content_and_span_and_not_its_path(tmp_path):
    first = footage.film(tmp_path / "a.mp4")
    moved = str(shutil.copy(first, tmp_path / "b.mp4"))
    collator = ChatCollator(footage.processor("qwen3_vl"))
    rows = [footage.asking(first), footage.asking(moved), footage.asking(first, video_end=100)]
    keys = collator.prefixes(rows)
    assert keys[0] and keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm2", "nemotron_omni"])
def test_a_video_is_decoded_and_stored_once_in_a_batch(tmp_path, monkeypatch, family, packing):
    videos = [footage.film(tmp_path / f"{seconds}.mp4", seconds=seconds) for seconds in (2, 2.1)]
    rows = [footage.asking(videos[number], nframes=2) for number in (0, 1, 0, 0)]
    collator = ChatCollator(footage.processor(family), packing, share_media=True)
    want = [collator.encode(row) for row in rows]
    reads = []
    read = VideoFile.read
    monkeypatch.setattr(VideoFile, "read", lambda *args: reads.append(read(*args)))
    batch = pickle.loads(pickle.dumps(collator(rows)))
    assert len(reads) == 2
    key = "pixel_values" if family == "smolvlm2" else "pixel_values_videos"
    assert 2 * batch[key].distinct.numel() == batch[key].numel()
    assert batch[key].clone().flatten().equal(torch.cat([example[key].flatten() for example in want]))


OPERATIONS = [
    lambda x: x[2:7],
    lambda x: x[3],
    lambda x: x[None].flatten(0, 1)[torch.tensor([6, 0])][None],
    lambda x: x[None].flatten(0, 1).flatten(1).any(1),
    lambda x: x.to(torch.bfloat16)[1:],
    lambda x: x.to(torch.bool).float(),
    lambda x: x.view(3, 3, 6)[1:, 1],
    lambda x: x[:, 1],
    lambda x: x.transpose(0, 2),
    lambda x: x.view(-1),
    lambda x: x.flatten(0, 1)[None, 4:11],
    lambda x: x[x[:, 0, 0] > 0],
    lambda x: torch.cat(x.split(4)[::-1]) * 2,
]


@pytest.mark.parametrize("is_inference", [False, True])
def test_repeated_media_behave_as_the_tensor_that_they_stand_for(is_inference):
    torch.manual_seed(0)
    parts = [torch.randn(2, 3, 2), torch.randn(3, 3, 2)]
    parts[0][1] = 0
    media = RepeatedMedia.concatenate(parts, [0, 1, 0, 0])
    full = torch.cat([parts[0], parts[1], parts[0], parts[0]])
    with torch.inference_mode(is_inference):
        for operation in OPERATIONS:
            torch.testing.assert_close(operation(media).clone(), operation(full))
        assert isinstance(media[None].flatten(0, 1)[torch.tensor([6, 0])].to(torch.bfloat16), RepeatedMedia)
        assert isinstance(media.flatten(0, 1)[None, 4:11], RepeatedMedia)
    with pytest.raises(ValueError, match="Change a copy"):
        media[1:].mul_(2)
