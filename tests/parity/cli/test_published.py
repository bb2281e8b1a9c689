"""`train` on checkpoints as they are published."""

import json
import os
from pathlib import Path
from unittest import mock

import peft
import published
import pytest
import tiny
import torch
import transformers
from accelerate import Accelerator
from commands import weights_in
from files import write_media, write_rows
from harness import assert_same_tensors, on_ranks, repeat, run

from hf_cp_trainer import Pretrained, cli

TRAIN = "rows.jsonl --optim sgd --learning_rate 0.1 --max_steps 2 --eval_rows 0"
IDS = torch.arange(10, 40)[None]


def train(folder, line):
    """Run as under `torchrun`. Return the device to which this rank loaded the weights."""
    os.chdir(folder)
    os.environ["HF_MODULES_CACHE"] = transformers.dynamic_module_utils.HF_MODULES_CACHE = str(folder / "modules")
    devices = []
    load = Pretrained.model

    def load_and_record(*args, **kwargs):
        model = load(*args, **kwargs)
        devices.append(model.device.type)
        return model

    Pretrained.model = load_and_record
    with mock.patch.object(Accelerator, "end_training"):  # which would end the process group
        assert cli.main(f"train {line}".split()) == 0
    return devices[0]


def logits(model):
    return model.eval()(input_ids=IDS).logits.detach()


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        repeat("head_stored_twice", ""),
        ("fp8", "--lora --merge"),
        repeat("mxfp4", ""),
        repeat("head_stored_twice", "--lora --merge"),
        repeat("fp8", ""),
        ("mxfp4", "--lora --merge"),
    ],
)
def test_it_trains_on_two_ranks_as_its_plain_twin_does_on_one(tmp_path, kind, flags):
    model = getattr(published, kind)(tmp_path / "published")
    model.save_pretrained(tmp_path / "plain")
    tiny.tokenizer().save_pretrained(tmp_path / "plain")
    write_rows(tmp_path, tiny.sentence(0, 9), tiny.sentence(1, 20))
    run(1, train, tmp_path, f"plain {TRAIN} {flags} --output_dir want")
    assert run(2, train, tmp_path, f"published {TRAIN} {flags} --output_dir got --cp 2") == ["cpu", "meta"]
    saved = "merged" if flags else "."
    got = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "got" / saved)
    want = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "want" / saved)
    torch.testing.assert_close(logits(got), logits(want), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(logits(got), logits(model), atol=1e-3)


def test_a_quantization_that_transformers_would_ignore_is_refused(tmp_path):
    published.fp8(tmp_path)
    published.edit_json(tmp_path / "config.json", quantization_config={"quant_method": "unheard_of"})
    with pytest.raises(ValueError, match="unheard_of"):
        Pretrained(str(tmp_path)).model()


@on_ranks(1)
def test_a_checkpoints_own_code_runs_only_if_it_is_trusted():
    published.own_code(Path("model"))
    write_rows(Path(), "w20", "w21")
    assert cli.main(f"train model {TRAIN}".split()) == 2
    assert not any(Path().glob("outputs/*"))
    train(Path.cwd(), f"model {TRAIN} --trust_remote_code")
    assert Path("outputs/mine.py").exists()


def test_nemotron_omnis_files_load_as_transformers_own_model_and_processor(tmp_path):
    want = published.nemotron_3_nano_omni(tmp_path).state_dict()
    source = Pretrained(str(tmp_path))
    torch.testing.assert_close(source.model(dtype=torch.float32).state_dict(), want, rtol=0, atol=0)
    processor = source.processor(max_num_patches=32)
    assert list(processor.image_processor.image_std) == list(processor.video_processor.norm_std) == [0.25] * 3
    assert (processor.image_processor.max_num_patches, processor.video_processor.video_target_num_patches) == (32, 16)


@pytest.mark.full
@pytest.mark.parametrize("flags", ["--lora", repeat("")])
def test_nemotron_omni_trains_on_images_video_and_sound(tmp_path, flags):
    before = logits(published.nemotron_3_nano_omni(tmp_path / "model"))
    write_rows(tmp_path, *write_media(tmp_path).values())
    run(2, train, tmp_path, f"model {TRAIN} --max_steps 3 --cp 2 {flags}")
    saved = tmp_path / "outputs"
    if flags:
        model = peft.PeftModel.from_pretrained(Pretrained(str(tmp_path / "model")).model(dtype=torch.float32), saved)
    else:
        model = transformers.AutoModelForImageTextToText.from_pretrained(saved)
    assert not torch.allclose(logits(model), before, atol=1e-4)
    assert transformers.AutoProcessor.from_pretrained(saved).video_processor.video_target_num_patches == 16


@pytest.mark.parametrize("ranks", [2, repeat(4)])
def test_the_nemotron_omni_recipe_trains_as_on_one_process(tmp_path, ranks):
    published.nemotron_3_nano_omni(tmp_path / "model")
    config = json.loads((tmp_path / "model/config.json").read_text())
    # The masks of the audio tower's dropout depend on which replica gets a row.
    config["sound_config"] |= dict.fromkeys(("dropout", "layerdrop", "activation_dropout", "attention_dropout"), 0.0)
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    write_rows(tmp_path, *write_media(tmp_path).values(), *write_media(tmp_path).values())
    line = f"model {TRAIN} --config {Path(__file__).parents[3] / 'examples/nemotron_omni.yaml'} --max_steps 3"
    run(ranks, train, tmp_path, f"{line} --ep {ranks} --output_dir split")
    alone = f"--cp 1 --ep 1 --num_processes 1 --gradient_accumulation_steps {ranks // 2} --output_dir alone"
    run(1, train, tmp_path, f"{line} {alone}")
    assert_same_tensors(weights_in(tmp_path / "split"), weights_in(tmp_path / "alone"))
