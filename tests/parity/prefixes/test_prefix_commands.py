"""Questions on one video or document, through the commands."""

import json
from pathlib import Path

import footage
import tiny
import torch
from chats import said, write
from harness import on_ranks
from safetensors.torch import load_file
from trees import watching
from zoo import FAMILIES

from hf_cp_trainer import cli
from hf_cp_trainer.data.video import VideoFile

FLAGS = "--eval_rows 0 --dataloader_num_workers 0 --optim sgd --learning_rate 0.1"


def save_video_model():
    processor = footage.processor("qwen3_vl")
    processor.save_pretrained("model")
    family = FAMILIES["qwen3_vl"]
    token = processor.tokenizer.convert_tokens_to_ids
    family.build(
        vision_config=family.config["vision_config"] | {"patch_size": 16},
        text_config=family.config["text_config"] | {"vocab_size": len(processor.tokenizer)},
        **{f"{name}_token_id": token(f"<{name}>") for name in ("image", "video", "vision_start", "vision_end")},
    ).save_pretrained("model")


def questions_on(content, count):
    asked = [[*content, {"type": "text", "text": f"w{10 + number}"}] for number in range(count)]
    return [{"messages": [said("user", parts), said("assistant", f"w{20 + len(parts)}")]} for parts in asked]


def write_documents():
    tiny.tokenizer().save_pretrained("model")
    FAMILIES["llama"].build().save_pretrained("model")
    texts = [[{"type": "text", "text": tiny.sentence(seed, 150) + " "}] for seed in range(3)]
    write(Path(), *(row for text in texts for row in questions_on(text, 4)))


@on_ranks(1)
def test_the_questions_on_a_video_are_one_pack_with_one_decoding():
    save_video_model()
    video = footage.film(Path("a.mp4").absolute(), seconds=8)
    write(Path(), *questions_on([{"type": "video", "video": video}], 6))
    reads = []
    read = VideoFile.read
    VideoFile.read = lambda *args: reads.append(read(*args))
    with watching() as (trees, _):
        assert cli.main(f"train model rows.jsonl {FLAGS} --pack_length 300 --output_dir shared".split()) == 0
    assert len(trees) == 1 and trees[0].saved_fraction > 0.75 and len(trees[0].indices) > 300
    assert len(reads) <= 2  # in the check, unless a worker has made that, and for the step

    one_step = "--no_share_prefixes --gradient_accumulation_steps 6"
    assert cli.main(f"train model rows.jsonl {FLAGS} {one_step} --output_dir apart".split()) == 0
    torch.testing.assert_close(load_file("shared/model.safetensors"), load_file("apart/model.safetensors"))


@on_ranks(1)
def test_a_resumed_run_keeps_the_packs_that_it_began_with():
    write_documents()
    flags = f"train model rows.jsonl {FLAGS} --pack_length 260 --save_steps 2"
    assert cli.main(f"{flags} --no_share_prefixes --output_dir apart".split()) == 0
    assert cli.main(f"{flags} --output_dir again --resume_from_checkpoint apart/checkpoint-4".split()) == 0
    torch.testing.assert_close(load_file("again/model.safetensors"), load_file("apart/model.safetensors"))

    assert cli.main(f"{flags} --output_dir shared".split()) == 0
    assert json.loads(Path("shared/trainer_state.json").read_text())["global_step"] == 3
    assert cli.main(f"{flags} --no_share_prefixes --output_dir shared --resume".split()) == 2


def test_inspect_and_plan_show_the_saving(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_documents()
    assert cli.main(["inspect", "model", "rows.jsonl"]) == 0
    assert "repeat another example's start, which `--pack_length` can compute once" in capsys.readouterr().out
    assert cli.main(["inspect", "model", "rows.jsonl", "--pack_length", "260", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["shared_tokens"] == 9 * 144
    assert cli.main(["plan", "model", "--length", "8000", "--gpus", "2", "--shared", "0.75", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == 2000
