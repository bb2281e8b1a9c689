"""A long text's pieces have each of its tokens once, and it is not tokenized for each."""

import random
import shutil

import chats
import huggingface_hub.utils._cache_assets as assets
import pytest
import torch
from chats import said
from torch.utils.data import DataLoader

from hf_cp_trainer import ChatCollator, read_chats
from hf_cp_trainer.data import collator as collating
from hf_cp_trainer.data.documents import Documents
from hf_cp_trainer.data.inventory import fingerprint_rows


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(assets, "HF_ASSETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache"


def splitting(limit, tokenizer=None):
    return ChatCollator(tokenizer or chats.tokenizer(), max_length=limit, split_text=True)


def tokens(collator, rows):
    return [collator.encode(row)["input_ids"].tolist() for row in rows]


@pytest.fixture
def books(tmp_path):
    (tmp_path / "books").mkdir()
    for number in range(3):
        (tmp_path / f"books/{number}.txt").write_text("".join(random.Random(number).choices("abc ", k=500)))
    return read_chats(tmp_path / "books")


@pytest.fixture
def count_calls(tmp_path, monkeypatch):
    """Counts a function's calls, also in forked processes."""

    def count(owner, name):
        function = getattr(owner, name)
        log = tmp_path / f"{name}.log"
        log.touch()

        def logged(*args):
            with log.open("a") as file:
                file.write(".")
            return function(*args)

        monkeypatch.setattr(owner, name, logged)
        return lambda: log.stat().st_size

    return count


@pytest.mark.parametrize("seed", range(4))
def test_the_pieces_join_to_the_text(seed):
    rng = random.Random(seed)
    tokenizer = chats.tokenizer()
    tokenizer.add_tokens(["ab", "ab a"])
    for _ in range(15):
        limit = rng.randrange(3, 12)
        collator = splitting(limit, tokenizer)
        row = {"text": "x" + "".join(rng.choices(["a", "b", " ", "\n", "😀", "</s>"], k=rng.randrange(40)))}
        (whole,) = tokens(ChatCollator(tokenizer), [row])
        rows = collator.split([row])
        pieces = tokens(collator, rows)
        assert [token for piece in pieces for token in piece] == whole
        assert whole.index(tokenizer.eos_token_id) == len(whole) - 1
        assert all(2 <= len(piece) <= limit for piece in pieces) and len(pieces) == -(-len(whole) // limit)
        assert all(example["labels"].equal(example["input_ids"]) for example in map(collator.encode, rows))


def test_a_last_piece_of_one_token_takes_another():
    assert splitting(4).lengths(splitting(4).split([{"text": "a" * 8}])) == [4, 3, 2]
    with pytest.raises(ValueError, match="3 tokens or more"):
        splitting(2)


@pytest.mark.parametrize(
    "row",
    [{"messages": [said("user", "a" * 50), said("assistant", "b")]}, {"prompt": "a" * 50, "completion": "b"}],
)
def test_an_answer_is_not_split_from_its_question(row):
    with pytest.raises(ValueError, match=r"Only plain text can be split.*--max_length"):
        splitting(20).encode(row)


def test_shuffled_pieces_in_workers_read_and_tokenize_no_book_again(books, count_calls):
    rows = splitting(10).split(books)
    collator = splitting(10)
    expected = sorted(tokens(collator, rows))
    tokenized = count_calls(collating, "plain_example")
    read = count_calls(Documents, "fields")
    loader = DataLoader(rows, shuffle=True, num_workers=2, collate_fn=collator, multiprocessing_context="fork")
    assert sorted(batch["input_ids"][0].tolist() for batch in loader) == expected
    assert len(collator.prefixes(rows)) == len(collator.split(rows)) == 3 * 51
    assert fingerprint_rows(rows) != fingerprint_rows(rows[::-1])
    assert tokenized() == read() == 0


@pytest.mark.parametrize("fate", ["deleted", "damaged", "unwritable"])
def test_without_the_cache_each_book_is_tokenized_once(books, cache, count_calls, fate):
    rows = splitting(10).split(books)
    rows = rows.select(torch.randperm(len(rows), generator=torch.Generator().manual_seed(0)).tolist())
    expected = tokens(splitting(10), rows)
    for file in cache.rglob("tokens/*/*"):
        file.write_bytes(file.read_bytes()[::-1])
    if fate != "damaged":
        shutil.rmtree(cache)
    if fate == "unwritable":
        cache.write_text("a file")
    tokenized = count_calls(collating, "plain_example")
    assert tokens(splitting(10), rows) == expected and tokenized() == 3


def test_pieces_of_another_tokenizer_are_refused(books):
    other = chats.tokenizer()
    other.add_tokens(["ab"])
    with pytest.raises(ValueError, match="split with another tokenizer"):
        splitting(10, other).encode(splitting(10).split(books)[0])
