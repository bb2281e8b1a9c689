"""The data check is not repeated unless something that it depends on changes."""

import os
import shutil

import chats
import datasets
import footage
import huggingface_hub.utils._cache_assets as assets
import PIL.Image
import pytest
from chats import said, write

from hf_cp_trainer.data import cache
from hf_cp_trainer.data.survey import Survey, Surveyor
from hf_cp_trainer.data.video import VideoFile
from hf_cp_trainer.model.loading import Pretrained
from hf_cp_trainer.options.data import DataOptions
from hf_cp_trainer.tuning import dataset
from hf_cp_trainer.tuning.dataset import Data

ROWS = [{"messages": [said("user", "<image>Who?"), said("assistant", "Me")], "images": ["p.png"]}, {"text": "Rain"}]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(assets, "HF_ASSETS_CACHE", tmp_path / "cache")
    chats.processor().save_pretrained("model")
    (tmp_path / "data").mkdir()
    PIL.Image.new("RGB", (16, 16), "red").save("data/p.png")
    write(tmp_path / "data", *ROWS)
    return tmp_path


@pytest.fixture
def checks(monkeypatch):
    """Gets an entry each time that rows are really checked."""
    calls = []
    survey = Surveyor.survey
    monkeypatch.setattr(Surveyor, "survey", lambda *args: calls.append(args) or survey(*args))
    return calls


def data(name="data/rows.jsonl", **options):
    return Data.read(Pretrained("model"), [name], DataOptions(**options))


def test_a_second_start_repeats_no_check_and_neither_does_a_rank(checks):
    first = data().survey()
    assert data().survey() == first and len(checks) == 1
    for _ in range(2):
        assert Survey.joined([data().survey(rank, 3) for rank in range(3)]) == first
    assert len(checks) == 4


def other_tokenizer():
    processor = chats.processor()
    processor.tokenizer.add_tokens(["Rain"])
    processor.save_pretrained("model")


CHANGES = {
    "row": lambda folder, _: write(folder / "data", ROWS[0], {"text": "Snow"}),
    "image": lambda *_: PIL.Image.new("RGB", (16, 16), "blue").save("data/p.png"),
    "tokenizer": lambda *_: other_tokenizer(),
    "template": lambda *_: chats.processor(" " + chats.TEMPLATE).save_pretrained("model"),
    "setting": lambda *_: {"processor_options": '{"patch_size": 2}'},
    "option": lambda *_: {"max_length": 1000},
    "library": lambda _, patch: patch.setattr(dataset, "_version", lambda name: "9" if name == "transformers" else ""),
    "code": lambda _, patch: patch.setattr(cache, "_code", list),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_misses_the_cache(folder, monkeypatch, checks, change):
    data().survey()
    options = CHANGES[change](folder, monkeypatch)
    data(**options if isinstance(options, dict) else {}).survey()
    assert len(checks) == 2


def test_a_missing_file_is_found_though_the_check_was_cached():
    data().survey()
    os.remove("data/p.png")
    with pytest.raises(ValueError, match=r"p\.png does not exist"):
        data().survey()


@pytest.mark.parametrize("damage", [lambda text: text[:50], lambda text: "[]", lambda text: text.replace("5", "6")])
def test_a_corrupt_cache_is_a_miss(folder, damage):
    first = data().survey()
    for file in (folder / "cache").rglob("*.json"):
        file.write_text(damage(file.read_text()))
    assert data().survey() == first


def test_a_cache_that_cannot_be_written_is_no_error(folder):
    (folder / "cache").write_text("a file")
    assert len(data().survey().lengths) == 2 and data().fingerprint


def test_the_fingerprint_follows_the_content_and_not_its_place(folder):
    fingerprint = data().fingerprint
    shutil.copytree("data", "moved", copy_function=shutil.copy)
    assert data("moved/rows.jsonl", max_length=99).fingerprint == fingerprint
    PIL.Image.new("RGB", (16, 16), "blue").save("moved/p.png")
    write(folder / "data", ROWS[0], {"text": "Snow"})
    assert len({fingerprint, data("moved/rows.jsonl").fingerprint, data().fingerprint}) == 3


def test_absolute_paths_do_not_count_but_which_file_a_row_uses_does(folder):
    def fingerprint(place, names):
        write(folder / place, *[ROWS[0] | {"images": [str(folder / place / name)]} for name in names])
        return data(f"{place}/rows.jsonl").fingerprint

    PIL.Image.new("RGB", (16, 16), "blue").save("data/q.png")
    shutil.copytree("data", "moved")
    names = ["p.png", "q.png", "p.png"]
    assert fingerprint("data", names) == fingerprint("moved", names) != fingerprint("data", ["p.png", "q.png", "q.png"])


def test_the_fingerprint_never_changes_since_checkpoints_record_it(folder):
    (folder / "data/v.mp4").write_bytes(bytes(range(251)) * 10_000)
    write(folder / "data", footage.asking("v.mp4"), {"text": "Rain", "id": 1.5})
    footage.processor("qwen3_vl").save_pretrained("model")
    assert data().fingerprint == "5adfcc61c786547dc5fae7d8f9b22d1c4c445f356f6ac53b8d80b5b83209901e"


def test_a_saved_data_set_is_cached_and_has_a_fingerprint(checks):
    for name, text in (("a", "Rain"), ("b", "Rain"), ("c", "Snow")):
        datasets.Dataset.from_list([{"text": text}]).save_to_disk(name)
    assert data("a").survey() == data("a").survey() and len(checks) == 1
    assert data("a").fingerprint == data("b").fingerprint != data("c").fingerprint


def test_the_check_decodes_a_video_once_and_keeps_no_pixels(folder, monkeypatch):
    footage.processor("qwen3_vl").save_pretrained("model")
    write(folder / "data", footage.asking(footage.film(folder / "a.mp4")))
    receivers = []
    monkeypatch.setattr(VideoFile, "read", lambda _, numbers, receive: receivers.append(receive))
    assert data().survey().share("media") > 0 and receivers == [None]
