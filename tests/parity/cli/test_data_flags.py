"""The flags and the summary for data, as a user sees them in `inspect` and `train`."""

import json
from pathlib import Path

import footage
import pytest
import tiny
from chats import said, write
from harness import on_ranks
from zoo import FAMILIES

from hf_cp_trainer import ChatCollator, cli


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    footage.processor("qwen3_vl").save_pretrained("model")
    return tmp_path


def inspect(capsys, flags="", status=0):
    capsys.readouterr()
    assert cli.main(f"inspect model rows.jsonl {flags}".split()) == status
    printed = capsys.readouterr()
    return printed.err if status else printed.out


def test_columns_are_named_then_mapped_or_ignored(folder, capsys):
    write(folder, *[{"question": "2 + 2?", "completion": "4", "hint": "Count on", "id": 1}] * 3)
    (line,) = inspect(capsys, status=2).splitlines()
    assert "`hint`, `question` would be left out" in line and "2 other row(s): 2, 3" in line
    output = inspect(capsys, "--columns question=instruction --columns completion=output --ignore_columns hint")
    assert "<s>user 2 + 2?</s><s>assistant [[4</s>]]" in output and "the keys hint, id" in output
    assert "OLD=NEW" in inspect(capsys, "--columns question", status=2)


def test_bad_rows_are_skipped_and_counted_also_from_the_cache(folder, capsys):
    (folder / "rows.jsonl").write_text('{"text": "a</s>b"}\n{"text"\n{"prompt": "a"}\n')
    assert len(inspect(capsys, status=2).splitlines()) == 2
    output = inspect(capsys, "--bad_rows skip")
    assert "2 bad row(s)" in output and "Row 3 of rows.jsonl" in output and "1 row(s) spell control tokens" in output
    assert inspect(capsys, "--bad_rows skip") == output


def test_video_flags_and_several_media_folders(folder, capsys):
    for name in "ab":
        (folder / name).mkdir()
        footage.film(folder / name / f"{name}.mp4")
    write(folder, footage.asking("a.mp4"), footage.asking("b.mp4"))
    assert "2 frame(s) a second, and 768 of an hour; at most 12,288 tokens" in inspect(capsys, "--media_dir a b")
    found = json.loads(inspect(capsys, "--media_dir a --media_dir b --video_fps 4 --video_tokens 8 --json"))
    assert found["row_count"] == 2 and round(found["media_share"] * found["tokens"]) == 2 * 8
    assert "Give one of them" in inspect(capsys, "--video_fps 4 --video_frames 2", status=2)


def test_the_processor_option_asks_for_the_sound_track(folder, capsys):
    footage.processor("qwen2_5_omni").save_pretrained("model")
    write(folder, footage.asking(footage.film(folder / "a.mp4", seconds=1)))
    assert "<audio>" not in inspect(capsys)
    assert "<audio>*25" in inspect(capsys, '--processor_options {"load_audio_from_video":true}')


@on_ranks(1)
def test_train_packs_the_examples_of_split_conversations_one_by_one():
    tokenizer = tiny.tokenizer()
    shown = "{{ m.role }} {{ m.reasoning_content if loop.last }} "
    tokenizer.chat_template = tiny.TEMPLATE.replace("{{ m.role }} ", shown)
    tokenizer.save_pretrained("text")
    FAMILIES["llama"].build().save_pretrained("text")
    exchange = [said("user", "w10"), said("assistant", "w11", reasoning_content="w12")]
    write(Path(), *[{"messages": exchange * 2}] * 3)
    trained = []
    collate = ChatCollator.__call__

    def collate_and_record(*args):
        trained.append(collate(*args))
        return trained[-1]

    ChatCollator.__call__ = collate_and_record
    flags = "--pack_length 14 --eval_rows 0 --dataloader_num_workers 0 --output_dir out"
    assert cli.main(f"train text rows.jsonl {flags}".split()) == 0
    assert max(batch["input_ids"].numel() for batch in trained) <= 14
    assert sum(int((batch["labels"] == 12).sum()) for batch in trained) == 6


def test_inspect_checks_and_shows_each_source(folder, capsys):
    write(folder, *[{"text": f"row {i}"} for i in range(4)])
    (folder / "book.txt").write_text("abcdefghij" * 5)
    (folder / "held.jsonl").write_text('{"text": "held"}\n{"text"')
    flags = "book.txt:0.5 --eval_data held.jsonl --max_length 10"
    refusal = inspect(capsys, flags, status=2)
    assert "The text of book.txt" in refusal and "`--long_rows split`" in refusal and "Row 2 of held.jsonl" in refusal
    flags += " --long_rows split --bad_rows skip"
    output = inspect(capsys, f"{flags} --show 5")
    assert "6 of up to 10 tokens, from 1 long text(s)" in output and "book.txt:0.5: 6 rows; an epoch takes 3" in output
    assert "The text of book.txt, tokens 1 to 10" in output and "Row 1 of held.jsonl, for evaluation" in output
    found = json.loads(inspect(capsys, f"{flags} --json"))
    counts = [(source["train_row_count"], source["eval_row_count"]) for source in found["sources"]]
    assert counts == [(4, 0), (3, 0), (0, 1)] and len(found["eval_rows"][0]["input_ids"]) == 5


@on_ranks(1)
def test_train_takes_a_mixture_with_a_book_and_resumes_no_other():
    tiny.tokenizer().save_pretrained("text")
    FAMILIES["llama"].build().save_pretrained("text")
    write(Path(), *[{"text": "w10 w11"}] * 3)
    Path("book.txt").write_text(" ".join(["w12"] * 100))
    Path("held.md").write_text(" ".join(["w13"] * 20))
    labels = []
    collate = ChatCollator.__call__

    def collate_and_record(*args):
        batch = collate(*args)
        labels.extend(batch["input_ids"].flatten().tolist())
        return batch

    ChatCollator.__call__ = collate_and_record
    flags = "--eval_data held.md --pack_length 14 --long_rows split --dataloader_num_workers 0 --output_dir out"
    assert cli.main(f"train text rows.jsonl:2 book.txt {flags}".split()) == 0
    assert [labels.count(token) for token in (10, 12, 13)] == [6, 100, 2 * 20]
    assert cli.main(f"train text rows.jsonl#6 book.txt {flags} --resume".split()) == 2
