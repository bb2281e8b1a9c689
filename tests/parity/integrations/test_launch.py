"""The examples and the launch configs, under the real `accelerate launch`."""

import json
import os
import re
import socket
import subprocess
import sys

import peft
import published
import pytest
import tiny
import transformers
import yaml
from files import CONFIGS, ROOT, write_media, write_rows
from harness import examples_of, pad_examples, plain_step
from zoo import FAMILIES


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(*words, config=CONFIGS / "cpu_2.yaml", port=None):
    command = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", config]
    command += ["--main_process_ip", "127.0.0.1", "--main_process_port", port or free_port(), *words]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(
        list(map(str, command)), env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def finish(process, succeeds=True, timeout=400):
    try:
        output = process.communicate(timeout=timeout)[0]
    finally:
        process.terminate()  # the launcher ends its ranks
    assert (process.returncode == 0) == succeeds, output[-4000:]
    return output


def losses(output):
    """Return the evaluation losses that an example prints: before training, and after it."""
    before, after = output.split("Evaluation loss: ")[1].split(" after")[0].split(" before, ")
    return float(before), float(after)


@pytest.mark.full
def test_train_with_packing_learns_and_its_adapter_loads(tmp_path):
    FAMILIES["llava"].build().save_pretrained(tmp_path / "model")
    tiny.llava_processor().save_pretrained(tmp_path / "model")
    rows = write_rows(tmp_path, *[write_media(tmp_path)["image"], "w20 w21"] * 6)
    options = ["--model", tmp_path / "model", "--dataset", rows, "--output_dir", tmp_path / "out", "--packing"]
    before, after = losses(finish(start(ROOT / "examples/train.py", *options, "--per_device_train_batch_size", 2)))
    assert after < before
    model = peft.PeftModel.from_pretrained(FAMILIES["llava"].build(), tmp_path / "out")
    assert all(x.any() for name, x in model.named_parameters() if "lora_B" in name)


@pytest.mark.full
@pytest.mark.parametrize("is_published", [True, False])
def test_nemotron_omni_on_images_video_audio_and_text(tmp_path, is_published):
    published.nemotron_3_nano_omni(tmp_path / "model")
    model = ["--model", tmp_path / "model"] if is_published else ["--tiny"]
    rows = write_rows(tmp_path, *[*write_media(tmp_path).values(), "w20"] * 2)
    options = [*model, "--dataset", rows, "--output_dir", tmp_path, "--video_frames", 4]
    before, after = losses(finish(start(ROOT / "examples/nemotron_omni.py", *options)))
    assert after < before


@pytest.mark.full
@pytest.mark.parametrize("script", ["trl_sft.py", "trl_dpo.py"])
def test_trl_examples(tmp_path, script):
    FAMILIES["llama"].build().save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    finish(start(ROOT / "examples" / script, "--model", tmp_path / "model", "--output_dir", tmp_path / "out"))
    assert (tmp_path / "out/adapter_model.safetensors").exists()


@pytest.mark.full
def test_the_accelerate_loop_learns_and_its_model_loads(tmp_path):
    FAMILIES["llama"].build().save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "book.txt").write_text(tiny.sentence(0, 300))
    options = ["--model", tmp_path / "model", "--text", tmp_path / "book.txt", "--length", 64]
    output = finish(start(ROOT / "examples/accelerate_loop.py", *options, "--output_dir", tmp_path / "out"))
    before, after = losses(output)
    assert after < before and "split over 2 rank" in output
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").num_parameters()


@pytest.mark.full
def test_the_grpo_examples_reward_rises(tmp_path):
    output = finish(start(ROOT / "examples/trl_grpo.py", "--output_dir", tmp_path), timeout=900)
    first, last = map(float, re.search(r"Reward: (\S+) at first, (\S+) at last", output).groups())
    assert last > first + 0.1


@pytest.mark.full
def test_the_distillation_example_learns(tmp_path):
    before, after = losses(finish(start(ROOT / "examples/distill.py", "--output_dir", tmp_path), timeout=900))
    assert after < before / 2


@pytest.mark.full
def test_the_readmes_example_on_the_real_checkpoint(tmp_path):
    before, after = losses(finish(start(ROOT / "examples/train.py", "--output_dir", tmp_path), timeout=900))
    assert after < before / 2


SCRIPT = """
import atexit, json, os, signal, sys, time
sys.path.insert(0, {tests!r})
import torch, transformers
from harness import pad_examples, examples_of
from zoo import FAMILIES
from hf_cp_trainer import ContextParallelTrainer

model = FAMILIES["llama"].build()
args = transformers.TrainingArguments(
    {folder!r}, max_steps=4, save_steps=2, logging_steps=1, per_device_train_batch_size=2,
    train_sampling_strategy="sequential",
)
if "late" in sys.argv:
    atexit._clear()  # other libraries' handlers may happen to release the interpreter's lock
trainer = ContextParallelTrainer(model, args, pad_examples, examples_of(8))
if "die" in sys.argv and args.process_index == 1:
    model.model.layers[1].register_forward_hook(
        lambda *_: os.kill(os.getpid(), signal.SIGKILL) if trainer.state.global_step == 2 else None
    )
trainer.train(resume_from_checkpoint="resume" in sys.argv or None)
if args.process_index == 0:
    print("RESULT", json.dumps([trainer.get_cp_size(), [log["loss"] for log in trainer.state.log_history[:-1]]]))
if "late" in sys.argv:  # keep that lock while a gloo thread is left to free a tensor
    sys.stdout.flush()
    sys.setswitchinterval(100)
    torch.distributed.all_reduce(torch.ones(1), async_op=True)
    end = time.monotonic() + 2
    while time.monotonic() < end:
        pass
"""


def write_script(folder):
    (folder / "job.py").write_text(SCRIPT.format(tests=str(ROOT / "tests/support"), folder=str(folder)))
    return folder / "job.py"


def assert_trained(output):
    cp, history = json.loads(output.split("RESULT ")[1].splitlines()[0])
    assert cp == 2 and len(history) == 4
    assert history[0] == pytest.approx(
        plain_step(FAMILIES["llama"].build(), [pad_examples(examples_of(2))])[0], rel=1e-5
    )


def changed_config(folder, name, **changes):
    """Write a copy of a launch config, for two ranks."""
    config = yaml.safe_load((CONFIGS / name).read_text()) | changes
    config["parallelism_config"]["parallelism_config_cp_size"] = 2
    (folder / name).write_text(yaml.safe_dump(config))
    return folder / name


@pytest.mark.full
def test_a_killed_rank_ends_the_job_and_the_resumed_one_exits_cleanly_after_a_last_collective(tmp_path):
    finish(start(write_script(tmp_path), "die"), succeeds=False, timeout=150)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]
    assert_trained(finish(start(write_script(tmp_path), "resume", "late")))


@pytest.mark.full
def test_two_nodes_over_loopback(tmp_path):
    config = changed_config(tmp_path, "two_nodes.yaml", num_processes=2, mixed_precision="no")
    port = free_port()
    nodes = [start("--machine_rank", rank, write_script(tmp_path), config=config, port=port) for rank in range(2)]
    try:
        first, _ = map(finish, nodes)
    finally:
        nodes[1].terminate()
    assert_trained(first)
    assert "ring of 2" in first


def test_a_cp_size_that_the_launcher_drops_is_named(tmp_path):
    config = changed_config(tmp_path, "cpu_2.yaml", distributed_type="MULTI_CPU", use_cpu=True, fsdp_config={})
    assert "dropped on the way" in finish(start(write_script(tmp_path), config=config), succeeds=False)
