"""A text or Markdown file is one document, alone or in a folder."""

import pickle

import psutil
import pyarrow
import pytest

from hf_cp_trainer import read_chats

TEXT = "# Ça va\n\nTwo lines,\u2028and 😀.\n"


def texts(data, **options):
    return [row.fields["text"] for row in read_chats(data, **options)]


def fill(folder, *names):
    """Write files whose text is their name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f'{{"text": "{name}"}}' if name.endswith(".jsonl") else name)


@pytest.mark.parametrize("name", ["a.txt", "a.MD", "a.Txt.gz", "a.md.ZST"])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_a_file_is_one_row_however_it_was_saved(tmp_path, name, encoding, newline):
    codec = {"gz": "gzip", "ZST": "zstd"}.get(name.split(".")[-1])
    with pyarrow.output_stream(tmp_path / name, codec) as file:
        file.write(TEXT.replace("\n", newline).encode(encoding))
    assert texts(tmp_path / name) == texts(tmp_path) == [TEXT]
    assert pickle.loads(pickle.dumps(read_chats(tmp_path)))[0].fields == {"text": TEXT}


def test_a_folder_lists_all_that_it_leaves_out_but_its_card(tmp_path):
    books = ["The Test.txt", "dev.md", "guide/README.md", "the_train_robbery.txt"]
    fill(tmp_path, *books, "README.md", "LICENSE.txt")
    (tmp_path / "blank.txt").write_bytes(b"\xef\xbb\xbf \r\n")
    assert texts(tmp_path) == books and texts(tmp_path, streamed_rows=2) == books[:2]
    notice, empty = read_chats(tmp_path).notes
    assert notice.startswith("the files LICENSE.txt;") and empty == f"the empty files {tmp_path / 'blank.txt'}"
    with pytest.raises(ValueError, match=r"no rows in .*blank\.txt"):
        read_chats(tmp_path / "blank.txt")


@pytest.mark.parametrize(
    ("train", "validation"),
    [
        ("train.txt", "valid.txt"),
        ("wiki.train.txt", "wiki.valid.txt"),
        ("train/The Test.txt", "dev/a.md"),
        ("a.txt", "validation/b.txt"),
        ("a.txt", "val.jsonl"),
    ],
)
def test_documents_have_splits(tmp_path, train, validation):
    fill(tmp_path, train, validation)
    assert texts(tmp_path) == [train] and texts(tmp_path, split="validation") == [validation]


def test_a_document_of_no_split_beside_splits_is_refused(tmp_path):
    fill(tmp_path, "train.txt", "valid.txt", "notes.txt")
    with pytest.raises(ValueError, match=r"notes\.txt is named for no split"):
        read_chats(tmp_path)


def test_the_files_that_a_card_names_are_documents_too(tmp_path):
    fill(tmp_path, "b.txt")
    (tmp_path / "a.txt").write_text("One\nTwo")
    (tmp_path / "README.md").write_text("---\nconfigs:\n- config_name: default\n  data_files: a.txt\n---")
    assert texts(tmp_path) == ["One\nTwo"] and read_chats(tmp_path).notes[0].startswith("the files b.txt")


def test_json_rows_in_a_text_file_are_never_a_document(tmp_path):
    (tmp_path / "rows.txt").write_text('{"text": "a"}\n{"text": "b"}')
    assert texts(tmp_path / "rows.txt") == ["a", "b"]
    with pytest.raises(ValueError, match=r"rows\.txt: it begins as JSON rows do"):
        read_chats(tmp_path)


@pytest.mark.parametrize("data", ["café".encode("cp1252"), b"binary\0data"])
def test_a_file_that_is_not_utf8_is_named(tmp_path, data):
    (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(ValueError, match=r"a\.txt: it is not UTF-8"):
        read_chats(tmp_path)


def test_a_document_that_changes_during_a_run_is_refused(tmp_path):
    fill(tmp_path, "a.txt")
    rows = read_chats(tmp_path)
    (tmp_path / "a.txt").write_text("other")
    with pytest.raises(ValueError, match="has changed"):
        rows[0]


def test_many_documents_keep_no_file_open(tmp_path):
    for number in range(200):
        with pyarrow.output_stream(tmp_path / f"{number:03}.txt.gz", "gzip") as file:
            file.write(b"%d" % number)
    before = psutil.Process().num_fds()
    rows = read_chats(tmp_path)
    assert [row.fields["text"] for row in rows] == list(map(str, range(200)))
    assert psutil.Process().num_fds() <= before
