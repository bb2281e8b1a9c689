"""A file as people really save it gives what a clean one gives."""

import csv
import json
import random
import tracemalloc

import chats
import datasets
import pytest
from chats import marked, said, write

from hf_cp_trainer import ChatCollator, read_chats
from hf_cp_trainer.data import text_files
from hf_cp_trainer.data.survey import Surveyor

ROWS = [{"instruction": 'Ça va,\n"toi"?\u2028', "output": "NA"}, {"instruction": "007", "output": "[1] 😀"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["\r\n\r\n".join(["", *LINES, " "]), "\r".join(LINES), json.dumps(ROWS, indent=2)])
def test_json(tmp_path, text, encoding):
    (tmp_path / "odd.json").write_bytes(text.encode(encoding))
    assert marked(tmp_path / "odd.json") == marked(write(tmp_path, *ROWS))


def test_tables_and_folders(tmp_path):
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([ROWS[0], [], *(row.values() for row in ROWS)])
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "folder/train.parquet")
    for name in ("rows.csv", "saved", "folder", "folder/train.parquet"):
        assert marked(tmp_path / name) == marked(write(tmp_path, *ROWS)), name
    assert [row.fields for row in read_chats(tmp_path / "folder", streamed_rows=1)] == ROWS[:1]


@pytest.mark.parametrize(("delimiter", "encoding"), [(",", "utf-8-sig"), (";", "utf-8"), ("\t", "utf-16")])
def test_a_spreadsheets_table(tmp_path, delimiter, encoding):
    with (tmp_path / "rows.csv").open("w", encoding=encoding, newline="\r\n") as file:
        lines = [[], ["Instruction", " output", ""], *([*row.values(), ""] for row in ROWS), ["", "", ""]]
        csv.writer(file, delimiter=delimiter, lineterminator="\n", quoting=csv.QUOTE_ALL).writerows(lines)
    assert [row.fields for row in read_chats(tmp_path / "rows.csv")] == ROWS


@pytest.mark.parametrize("text", ['prompt,completion\n"a,b", c', 'prompt, completion\n"a,b", " c"'])
def test_a_space_after_a_comma_is_text_unless_the_first_line_has_it_too(tmp_path, text):
    (tmp_path / "rows.csv").write_text(text)
    assert marked(tmp_path / "rows.csv") == ["a,b{ c</s>}"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("a,b\n1,2\nYes, so,3", "Row 2 .* 3 cells"), ("a,b\n1", "Row 1 .* 1 cells"), ('a\n"1\n2', "Row 1 .* not CSV")],
)
def test_a_table_that_would_lose_text_is_refused(tmp_path, text, cause):
    (tmp_path / "rows.csv").write_text(text)
    with pytest.raises(ValueError, match=cause):
        read_chats(tmp_path / "rows.csv")


def test_a_folders_files_are_read_as_each_is_alone(tmp_path):
    rows = [{"instruction": "2024-01-01", "output": 1}, {"instruction": "2024-01-02", "output": 1.5}]
    for name, row in zip(("train-1.jsonl", "train-2.jsonl", "test.jsonl"), (*rows, {}), strict=True):
        (tmp_path / name).write_text(json.dumps(row))
    found = read_chats(tmp_path)
    assert repr([row.fields for row in found]) == repr(rows) and found[1].where.endswith("train-2.jsonl")


def test_a_row_that_changes_during_a_run_is_refused(tmp_path):
    rows = read_chats(write(tmp_path, *ROWS))
    write(tmp_path, ROWS[0], ROWS[0])
    assert rows[0].fields == ROWS[0]
    with pytest.raises(ValueError, match=r"Row 2 .* has changed"):
        rows[1]


def test_arrows_nulls_do_not_reach_a_calls_arguments(tmp_path):
    calls = [{"name": "f", "arguments": {key: 1}} for key in "ab"]
    rows = [{"messages": [said("user", "Hi"), said("assistant", "", tool_calls=[call])]} for call in calls]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
    assert marked(tmp_path / "rows.parquet") == marked(datasets.Dataset.from_list(rows)) == marked(rows)


@pytest.mark.parametrize("seed", range(5))
def test_an_array_is_read_whatever_its_blocks(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    rows = [{"text": "".join(rng.choices('a"\\]},é😀', k=rng.randrange(40))), "id": rng.random()} for _ in range(30)]
    (tmp_path / "rows.json").write_text(json.dumps(rows, indent=rng.choice([None, 1])))
    monkeypatch.setattr(text_files, "_BLOCK", rng.randrange(2, 50))
    assert [row.fields for row in read_chats(tmp_path / "rows.json")] == rows


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b'{"text": "a"}\n\n{', "Row 3 .* not JSON"), (b'{"text": "\xe9"}', "UTF-8"), (b"\n", "no rows")],
)
def test_a_broken_file_is_named(tmp_path, data, cause):
    (tmp_path / "rows.jsonl").write_bytes(data)
    with pytest.raises(ValueError, match=cause):
        read_chats(tmp_path / "rows.jsonl")


def test_a_file_is_not_held_in_memory(tmp_path):
    file = write(tmp_path, *[{"text": "a" * 10_000}] * 3000)
    tracemalloc.start()
    count, peak = len(read_chats(file)), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 3000 and peak < file.stat().st_size / 5


def test_workers_survey_as_one_process_does_and_name_the_first_bad_row():
    rows = [{"text": "a" * (1 + i % 50)} for i in range(200)]
    surveyor = Surveyor(read_chats(rows), ChatCollator(chats.tokenizer(), max_length=50), True, True)
    alone = surveyor.part(range(200))
    assert surveyor.survey(range(200), False, False) == alone and alone.dropped == [49, 99, 149, 199]
    rows[70] = rows[150] = {}
    with pytest.raises(ValueError, match="Row 71 "):
        surveyor.survey(range(200), False, False)
