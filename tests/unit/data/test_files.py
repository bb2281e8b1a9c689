"""A file as people really save it gives what a clean one gives."""

import csv
import json
import pickle
import random
import tracemalloc

import chats
import datasets
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest
from chats import marked, said, write

from hf_cp_trainer import ChatCollator, read_chats
from hf_cp_trainer.data import json_files, text_files

ROWS = [{"instruction": 'Ça va,\n"toi"?\u2028', "output": "NA"}, {"instruction": "007", "output": "[1] 😀"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "\r\n\r\n".join(["", *LINES, " "]),
        "\r".join(LINES),
        "\n".join(["{}", LINES[0], '{"instruction": "", "output": null}', LINES[1]]),
        json.dumps(ROWS, indent=2),
        json.dumps([{}, *(row | {"input": float("nan")} for row in ROWS), None]),
        "\r\n".join(json.dumps(row | {"meta": [{}, {"a": {}}]}, indent=0) for row in ROWS),
        LINES[0] + "\n" + json.dumps(ROWS[1], indent=2),
        '{"meta": {"a": 1}\n, ' + "\n".join(LINES)[1:],
    ],
    ids=range(8),
)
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
        lines = [
            ["Answers; autumn, draft"],
            [],
            ["Instruction", " output", ""],
            *([*row.values(), ""] for row in ROWS),
            ["", "", ""],
        ]
        csv.writer(file, delimiter=delimiter, lineterminator="\n", quoting=csv.QUOTE_ALL).writerows(lines)
    assert [row.fields for row in read_chats(tmp_path / "rows.csv")] == ROWS
    assert read_chats(tmp_path / "rows.csv").notes == [f"1 line(s) above the header of {tmp_path / 'rows.csv'}"]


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


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "\n" * 40 + 'text\n"a, b"\nc'),
        ("a.csv", 'text,id\n"a, b",1\n\ufefftext,id\nc,2'),
        ("a.csv", "text;id;size, in cm\na, b;1;\nc;2;"),
        ("a.tsv", "text\na, b\nc"),
    ],
    ids=["blank lines", "joined", "comma in a name", "one column"],
)
def test_a_tables_header_is_found_and_is_no_row(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    assert marked(tmp_path / name) == ["{a, b</s>}", "{c</s>}"]


def test_a_parquet_files_empty_rows_are_passed_over(tmp_path):
    rows = [ROWS[0] | {"images": []}, {"instruction": "", "images": []}, {}, ROWS[1]]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    found = read_chats(tmp_path / "a.parquet")
    assert marked(found) == marked(ROWS) and found[1].where.startswith("Row 4")


def test_files_that_a_card_or_a_link_hides_are_listed(tmp_path):
    for name in ("a.jsonl", "b.jsonl"):
        (tmp_path / name).write_text(json.dumps({"text": name}))
    (tmp_path / "metadata.csv").write_text("text\nc")
    (tmp_path / "more").symlink_to(chats.REAL)
    assert len(read_chats(tmp_path)) == 3 and read_chats(tmp_path).notes == ["the files more"]
    (tmp_path / "README.md").write_text("---\nconfigs:\n- config_name: default\n  data_files: a.jsonl\n---")
    assert read_chats(tmp_path).notes == ["the files b.jsonl, metadata.csv, more"]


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
    monkeypatch.setattr(json_files, "BLOCK", rng.randrange(4, 50))
    assert [row.fields for row in read_chats(tmp_path / "rows.json")] == rows


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"text": "a"}\n\n{', "Row 3 .* not JSON"),
        (b'{"text": "\xe9"}', "UTF-8"),
        (b"\n", "no rows"),
        (b'[{"text": "a", "text": "b"}]', "`text` twice"),
    ],
)
def test_a_broken_file_is_named(tmp_path, data, cause):
    (tmp_path / "rows.jsonl").write_bytes(data)
    with pytest.raises(ValueError, match=cause):
        read_chats(tmp_path / "rows.jsonl")


@pytest.mark.parametrize("is_array", [False, True])
def test_a_file_is_not_held_in_memory(tmp_path, is_array):
    rows = [{"text": "a" * 10_000}] * 3000
    file = write(tmp_path, *[rows] if is_array else rows)
    tracemalloc.start()
    count, peak = len(read_chats(file)), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 3000 and peak < file.stat().st_size / 5


@pytest.mark.parametrize(("name", "codec"), [("a.jsonl.gz", "gzip"), ("a.json.zst", "zstd"), ("a.CSV.GZ", "gzip")])
def test_a_compressed_file_is_read_also_after_a_pickle(tmp_path, name, codec):
    texts = {"a.jsonl.gz": '{"text": "é"}\n{"text": "b"}', "a.json.zst": '[{"text": "é"}, {"text": "b"}]'}
    with pyarrow.output_stream(tmp_path / name, codec) as file:
        file.write(texts.get(name, "Text\né\nb").encode())
    assert marked(pickle.loads(pickle.dumps(read_chats(tmp_path / name)))) == ["{é</s>}", "{b</s>}"]
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-6])
    with pytest.raises(ValueError, match=f"Cannot read .*{name}"):
        read_chats(tmp_path / name)


@pytest.mark.parametrize("form", ["{}", "[{}]"])
def test_numbers_stay_as_written(tmp_path, form):
    call = '{"role": "tool_call", "content": {"name": "f", "arguments": {"v": [1.10, 1, 1e-05]}}}'
    turns = f'{{"role": "user", "content": 3.10}}, {call}, {{"role": "tool", "content": {{"v": 0.50}}}}'
    (tmp_path / "a.json").write_text(form.format(f'{{"messages": [{turns}]}}'))
    want = '<s>user 3.10</s><s>assistant {(f {"v": [1.10, 1, 1e-05]})</s>}<s>tool {"v": 0.50}</s>'
    assert marked(tmp_path / "a.json") == marked(tmp_path / "a.json", chats.processor()) == [want]


@pytest.mark.parametrize("as_json", [False, True])
def test_a_parquet_files_arguments_keep_whole_numbers_and_nulls(tmp_path, as_json):
    calls = [{"name": "f", "arguments": {"a": a, "b": None, "c": 2.0}} for a in (1, 1.5)]
    if as_json:
        calls.append({"name": "f", "arguments": {"a": None}})
    rows = [{"messages": [said("user", "Hi"), said("assistant", "", tool_calls=[call])]} for call in calls]
    if as_json:
        datasets.Dataset.from_list(rows, on_mixed_types="use_json").to_parquet(tmp_path / "a.parquet")
    else:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert marked(tmp_path / "a.parquet") == marked(rows)


def test_a_data_set_with_media_is_not_rewritten(tmp_path):
    rows = [{"instruction": "<image>", "output": "Me", "images": [PIL.Image.new("RGB", (8, 8), "red")]}]
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "saved")
    files = sorted(tmp_path.rglob("*"))
    (row,) = read_chats(tmp_path / "saved")
    encode = ChatCollator(chats.processor()).encode
    assert encode(row)["pixel_values"].equal(encode(rows[0])["pixel_values"]) and sorted(tmp_path.rglob("*")) == files


def test_no_file_of_a_folder_is_passed_over_unseen(tmp_path):
    for name in ("a_training.jsonl", "b.jsonl", "dataset_info.json", "notes.txt", "README.md", "p.png"):
        (tmp_path / name).write_text(json.dumps({"text": name}))
    (tmp_path / "c.csv").write_text("text\nc")
    datasets.Dataset.from_list([{"text": "d"}]).to_parquet(tmp_path / "more/d.parquet")
    rows = read_chats(tmp_path)
    assert [row.fields["text"] for row in rows] == ["a_training.jsonl", "b.jsonl", "c", "d"]
    assert rows.notes == ["the files dataset_info.json, notes.txt; to train on such a text file, name it as DATA"]
    (tmp_path / "val.jsonl").write_text('{"text": "v"}')
    assert [row.fields["text"] for row in read_chats(tmp_path, split="validation")] == ["v"]
    with pytest.raises(ValueError, match=r"b\.jsonl is named for no split"):
        read_chats(tmp_path)


def test_a_path_that_two_media_folders_have_is_refused(tmp_path):
    for colour in ("red", "blue"):
        (tmp_path / colour).mkdir()
        PIL.Image.new("RGB", (8, 8), colour).save(tmp_path / colour / "p.png")
    row = {"instruction": "<image>", "output": "Me", "images": ["p.png"]}
    with pytest.raises(ValueError, match=r"could be .*red.* or .*blue"):
        marked(read_chats([row], media_dir=[tmp_path / "red", tmp_path / "blue"]), chats.processor())


@pytest.mark.parametrize("form", ['{{"text": "a"}}\n{}\n{{"text": "b"}}', '[{{"text": "a"}}, {}]'])
@pytest.mark.parametrize(
    ("value", "cause"),
    [("[" * 200 + "]" * 200, "nested"), ("[" * 10**5, "nested"), (f'"{"a" * 10**6}"', "longer than the limit")],
    ids=["deep", "deeper", "long"],
)
def test_a_row_past_the_limits_is_refused_in_one_line(tmp_path, monkeypatch, form, value, cause):
    for module in (json_files, text_files):
        monkeypatch.setattr(module, "MAX_ROW_BYTES", 200_000)
    (tmp_path / "a.json").write_text(form.format(f'{{"text": {value}}}'))
    with pytest.raises(ValueError, match=f"^Row 2 of .*a.json: it is {cause}[^\n]*$"):
        read_chats(tmp_path / "a.json")
