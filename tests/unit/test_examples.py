"""The examples' readers and the launch configs."""

import chat_collator
import chat_rows
import pytest
import tiny
import torch
from files import CONFIGS, write_media, write_rows


def test_labels_lie_on_the_assistants_turns(tmp_path):
    turns = [
        ("user", write_media(tmp_path)["image"]),
        ("assistant", "w30 w31"),
        ("user", "w30 w31"),
        ("assistant", "w32"),
    ]
    rows = chat_rows.Rows([{"messages": [{"role": role, "content": x} for role, x in turns]}], "rows", tmp_path)
    labels = chat_collator.ChatCollator(tiny.llava_processor())([rows[0]])["labels"][0]
    assert labels[labels != -100].tolist() == [30, 31, 2, 32, 2] and len(labels) == 27


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "not JSON"),
        ('{"text": "a"}', '"messages" list'),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no assistant text"),
        ('{"messages": [{"role": "assistant", "content": "a"}], "images": ["b.png"]}', "b.png does not exist"),
    ],
)
def test_a_bad_row_is_named(tmp_path, line, cause):
    good = write_rows(tmp_path, "w20").read_text()
    (tmp_path / "rows.jsonl").write_bytes(f"{good}\r\n\r\n{line}\r\n".encode("utf-8-sig"))
    with pytest.raises(ValueError, match=f"Row 3 of .*{cause}"):
        chat_rows.load(str(tmp_path / "rows.jsonl"))


@pytest.mark.parametrize("file", sorted(CONFIGS.glob("*.yaml")), ids=lambda file: file.stem)
def test_each_configs_mesh_fills_its_processes(file):
    from accelerate.commands.config.config_args import load_config_from_file

    config = load_config_from_file(str(file))
    sizes = [size for name, size in config.parallelism_config.items() if name.endswith("_size")]
    assert torch.tensor(sizes).prod() == config.num_processes
