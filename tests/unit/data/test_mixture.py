"""Several sources give an epoch of the asked size, which shares no row with the evaluation."""

import json
import random
from collections import Counter
from pathlib import Path

import chats
import datasets
import huggingface_hub.utils._cache_assets as assets
import pytest

from hf_cp_trainer.data.amounts import DataName
from hf_cp_trainer.data.mixture import apportion
from hf_cp_trainer.model.loading import Pretrained
from hf_cp_trainer.options.data import DataOptions, HeldOutOptions
from hf_cp_trainer.tuning.data_names import data_paths
from hf_cp_trainer.tuning.dataset import Data


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(assets, "HF_ASSETS_CACHE", tmp_path / "cache")
    chats.tokenizer().save_pretrained("model")
    for name, count in (("a", 40), ("b", 20), ("set/train", 30), ("set/dev", 4), ("set/test", 2)):
        Path(name).parent.mkdir(exist_ok=True)
        Path(f"{name}.jsonl").write_text("\n".join(json.dumps({"text": f"{name} {i}"}) for i in range(count)))
    return tmp_path


def read(names, eval_data=None, eval_rows=None, **options):
    held_out = HeldOutOptions(eval_data and eval_data.split(), eval_rows)
    return Data.read(Pretrained("model"), names.split(), DataOptions(**options), held_out)


def split(data):
    """The texts of the rows to train on, and of those to evaluate on."""
    return [[row.fields["text"] for row in data.rows.select(ids)] for ids in data.split(data.survey())]


def by_file(texts):
    return Counter(text.split()[0] for text in texts)


def test_a_suffix_is_a_count_or_a_weight_unless_the_path_exists():
    Path("take#2").touch()
    names = ["a.jsonl#5", "set:0.5", "org/name:2", "take#2", "take#2:3"]
    assert [DataName.parse(name).count(10) for name in names] == [5, 5, 20, 10, 30]
    assert data_paths(names, HeldOutOptions(["b.jsonl#1"])) == "a.jsonl set org/name take#2 take#2 b.jsonl".split()


@pytest.mark.parametrize("suffix", ["#0", ":0.0", ":-1", "#1.5", ":nan", ":", ":0,5"])
def test_a_bad_suffix_is_refused(suffix):
    with pytest.raises(ValueError, match="no count and no weight"):
        DataName.parse(f"a.jsonl{suffix}")


@pytest.mark.parametrize("seed", range(12))
def test_any_mixture_has_its_amounts_and_trains_on_no_held_out_row(seed):
    rng = random.Random(seed)
    Path("link.jsonl").symlink_to("a.jsonl")
    paths = rng.choices(["a.jsonl", "link.jsonl", "b.jsonl", "set", "set/train.jsonl"], k=rng.randint(1, 4))
    suffixes = rng.choices(["", "#7", "#95", ":0.3", ":2", ":2.5"], k=len(paths))
    eval_rows = rng.choice([None, 0, 1, 9])
    names = " ".join(map("".join, zip(paths, suffixes, strict=True)))
    data = read(names, eval_rows=eval_rows)
    train, evaluation = split(data)
    assert not set(train) & set(evaluation) and len(set(evaluation)) == len(evaluation)
    assert eval_rows in (None, len(evaluation)) and split(read(names, eval_rows=eval_rows)) == [train, evaluation]
    for suffix, portion in zip(suffixes, data.portions(data.survey()), strict=False):
        left = [unit for unit in portion.kept if data.rows[unit[0]].fields["text"] not in evaluation]
        wanted = int(suffix[1:]) if "#" in suffix else round(float(suffix[1:] or 1) * len(left))
        uses = Counter(portion.train)
        assert len(portion.train) == wanted and {uses[unit] - wanted // len(left) for unit in left} <= {0, 1}


def test_the_seed_chooses_the_sample():
    assert split(read("a.jsonl#9"))[0] != split(read("a.jsonl#9", sample_seed=1))[0]


def test_each_source_holds_out_its_last_rows():
    assert split(read("a.jsonl b.jsonl"))[1] == ["a 36", "a 37", "a 38", "a 39", "b 18", "b 19"]
    assert apportion(5, [1000, 2, 1, 0]) == [4, 1, 0, 0] and apportion(1, [1, 1, 1]) == [0, 0, 1]


def test_only_the_first_rows_of_each_source_are_streamed():
    assert split(read("a.jsonl set", streamed_rows=2)) == [["a 0", "a 1", "set/train 0", "set/train 1"], []]


def test_a_validation_split_stands_in_for_held_out_rows():
    data = read("set b.jsonl")
    assert list(map(by_file, split(data))) == [{"set/train": 30, "b": 18}, {"b": 2, "set/dev": 4}]
    assert data.rows.notes == ["the files test.jsonl"]
    assert by_file(split(read("set", eval_rows=1))[1]) == {"set/train": 1}
    assert len(Data.read(Pretrained("model"), ["set"], DataOptions()).rows) == 30


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_validation_split_that_datasets_reads(is_saved):
    if is_saved:
        splits = {name: datasets.Dataset.from_list([{"text": name}]) for name in ("train", "val")}
        datasets.DatasetDict(splits).save_to_disk("other")
    else:
        Path("other").mkdir()
        Path("other/0.jsonl").write_text('{"text": "train"}')
        Path("other/1.jsonl").write_text('{"text": "val"}')
        files = [{"split": "train", "path": "0.jsonl"}, {"split": "val", "path": "1.jsonl"}]
        Path("other/README.md").write_text(f"---\nconfigs:\n- config_name: default\n  data_files: {files}\n---")
    assert split(read("other")) == [["train"], ["val"]]


def test_eval_data_replaces_the_default_and_is_never_trained_on():
    assert list(map(by_file, split(read("set", "b.jsonl#5")))) == [{"set/train": 30}, {"b": 5}]
    assert list(map(by_file, split(read("a.jsonl b.jsonl", "b.jsonl set")))) == [{"a": 40}, {"b": 20, "set/dev": 4}]
    with pytest.raises(ValueError, match="none is left to train on"):
        split(read("a.jsonl", "./a.jsonl"))
    with pytest.raises(ValueError, match="would repeat"):
        split(read("a.jsonl", "b.jsonl:2"))
    with pytest.raises(ValueError, match="Every row that set has for evaluation"):
        split(read("a.jsonl", "set", max_length=6, long_rows="drop"))


def test_one_book_holds_out_its_last_pieces():
    Path("book.txt").write_text("abcdefghij" * 30)
    data = read("book.txt book.txt:2", max_length=10, long_rows="split")
    train, evaluation = data.split(data.survey())
    assert [example.cut.start for example in evaluation] == [280, 290, 299] and data.count_held_out(data.survey()) == 3
    assert Counter(example.cut.start for example in train) == dict.fromkeys(range(0, 280, 10), 3)


def test_the_settings_tell_mixtures_apart():
    mixtures = ["a.jsonl b.jsonl", "a.jsonl:2 b.jsonl", "a.jsonl b.jsonl:2", "a.jsonl#2 b.jsonl", "b.jsonl a.jsonl"]
    assert len({json.dumps(read(names).settings) for names in mixtures}) == len(mixtures)


@pytest.mark.parametrize(
    ("names", "eval_data"), [("a.jsonl#9 b.jsonl:1.5", None), ("set:2 b.jsonl", None), ("a.jsonl", "b.jsonl#3")]
)
def test_the_flags_repeat_a_mixture_in_another_folder(folder, monkeypatch, names, eval_data):
    data = read(names, eval_data)
    expected = split(data), data.settings
    flags = data.flags_to_repeat(names.split(), data.survey())
    monkeypatch.chdir("set")
    held_out = HeldOutOptions(flags.pop("eval_data"), flags.pop("eval_rows"))
    again = Data.read(Pretrained(str(folder / "model")), flags.pop("data"), DataOptions(**flags), held_out)
    assert (split(again), again.settings) == expected
