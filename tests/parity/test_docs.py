"""The docs' Python snippets run as they are written, their links lead somewhere, and the API page is current."""

import json
import os
import re
from pathlib import Path

import api_reference
import pytest
import tiny
import torch
import transformers
from accelerate import ParallelismConfig
from harness import arguments, examples_of, pad_examples, rank, repeat, run, with_lora, world_size
from zoo import FAMILIES

import hf_cp_trainer

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
RANKS = {"api.md": [1, 2], "loops.md": [2], "training.md": [2], "scaling.md": [8]}  # the others run on one process


def write_what_the_snippets_read():
    """A folder that is named like a hub model takes that model's place, so nothing is downloaded."""
    text_model = FAMILIES["llama"].build(vocab_size=1024)
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "path/to/model"):
        text_model.save_pretrained(name)
        tiny.tokenizer().save_pretrained(name)
    vision_model = FAMILIES["llava"].build()
    vision_model.save_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    tiny.llava_processor().save_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    with_lora(vision_model).save_pretrained("outputs/train")
    Path("chats.jsonl").write_text(json.dumps({"messages": tiny.turn("user", 0, 5) + tiny.turn("assistant", 1, 5)}))


def names_that_a_reader_has():
    model = FAMILIES["llama"].build()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return {
        "model": model,
        "optimizer": optimizer,
        "schedule": transformers.get_constant_schedule(optimizer),
        "loader": torch.utils.data.DataLoader(examples_of(2), collate_fn=pad_examples),
    }


def names_that_the_api_page_imports():
    same_length = [{"input_ids": list(range(1, 20)), "labels": list(range(1, 20))}] * 2
    model = FAMILIES["llama"].build(vocab_size=1024)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    exported = {name: getattr(hf_cp_trainer, name) for name in hf_cp_trainer.__all__}
    libraries = {
        "torch": torch,
        "ParallelismConfig": ParallelismConfig,
        "TrainingArguments": transformers.TrainingArguments,
    }
    return exported | libraries | {"dataset": same_length, "model": model, "optimizer": optimizer}


def run_snippets(page, folder):
    os.chdir(folder)
    names = names_that_a_reader_has()
    if page.name == "scaling.md":
        names["args"] = arguments()
    if page.name == "api.md":
        names |= names_that_the_api_page_imports()
    for snippet in SNIPPET.findall(page.read_text()):
        if page.name == "api.md" and ("verify(" in snippet) == (world_size() > 1):  # `verify` starts its own ranks
            continue
        exec(compile(snippet, f"{page.name}, on rank {rank()}", "exec"), names)
    return True


@pytest.mark.parametrize(
    "page",
    [repeat(page) if page.name == "scaling.md" else page for page in sorted(PAGES) if SNIPPET.search(page.read_text())],
    ids=lambda page: page.name,
)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_what_the_snippets_read()
    for ranks in RANKS.get(page.name, [1]):
        assert all(run(ranks, run_snippets, page, tmp_path))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_the_design_page_names_files_that_exist():
    paths = re.findall(r"`((?:\w+/)+\w+\.py|(?:\w+/){2,})`", (ROOT / "docs/design.md").read_text())
    assert paths
    assert not [path for path in paths if not (ROOT / "hf_cp_trainer" / path).exists()]


def test_the_api_page_is_current():
    assert api_reference.PAGE.read_text() == api_reference.page(), "Run `python tools/api_reference.py`."
