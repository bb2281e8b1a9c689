"""A large model's sharded checkpoints, and output folders that the ranks do not share."""

import os
import re
import resource
import shlex
import signal
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate.commands.merge import merge_command, merge_command_parser
from commands import command, weights_in, write_chats, write_model
from harness import (
    arguments,
    examples_of,
    on,
    on_ranks,
    pad_examples,
    rank,
    repeat,
    thresholds,
    weights,
    with_lora,
)
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelConfig, ContextParallelTrainer, Pretrained
from hf_cp_trainer.integrations.trainer import shared_folder
from hf_cp_trainer.tuning import ranks as tuning_ranks

LLAMA = FAMILIES["llama"]
SHARDED = {"pytorch_model_fsdp_0", "optimizer_0"}
FULL = {"pytorch_model_fsdp.bin", "optimizer.bin"}
MODEL = {"model.safetensors"}


def build(folder, model=None, limit=0, callbacks=None, **changes):
    settings = {"output_dir": str(folder), "optim": "adamw_torch", "save_strategy": "steps", "save_steps": 1}
    args = arguments(**settings | changes)
    config = ContextParallelConfig(**thresholds(full_checkpoint_bytes=limit))
    rows = examples_of(2)
    model = model or LLAMA.build()
    return ContextParallelTrainer(model, args, pad_examples, rows, rows, callbacks=callbacks, cp_config=config)


def saved_in(checkpoint):
    dist.barrier()
    return {path.name for path in checkpoint.iterdir()} & (SHARDED | FULL | MODEL)


def merge_as_told(message):
    words = shlex.split(re.search("`accelerate merge-weights (.*?)`", message)[1])
    dist.barrier()
    merge_command(merge_command_parser().parse_args(words))
    dist.barrier()


@on_ranks(2)
def test_only_a_large_model_with_our_own_settings_is_sharded(tmp_path):
    with_moments = 3 * sum(x.nbytes for x in LLAMA.build().parameters())
    named = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "FULL_STATE_DICT"}}
    cases = [
        ({"limit": with_moments - 1}, SHARDED),
        ({"limit": with_moments + 1000}, FULL | MODEL),
        ({"model": with_lora(LLAMA.build())}, FULL),
        ({"save_only_model": True}, MODEL),
        (named, FULL | MODEL),
    ]
    for number, (settings, want) in enumerate(cases):
        build(tmp_path / str(number), **settings).train()
        assert saved_in(tmp_path / f"{number}/checkpoint-1") == want, settings


@pytest.mark.parametrize(
    ("name", "optim"),
    [
        ("llama", "adamw_torch"),
        repeat("llava", "adamw_torch"),
        repeat("qwen3_moe", "adafactor"),
        repeat("gpt_oss", "rmsprop"),
        repeat("qwen2_5_vl", "sgd"),
        repeat("gemma3", "adagrad"),
    ],
)
@on_ranks(2)
def test_a_sharded_checkpoint_resumes_merges_and_is_loaded_as_the_best(tmp_path, name, optim):
    def trainer(folder, **changes):
        return build(tmp_path / folder, FAMILIES[name].build(), optim=optim, **{"max_steps": 2} | changes)

    seen = []
    best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "greater_is_better": True}
    straight = trainer("straight", callbacks=[on(step_end=lambda *given: seen.append(weights(given[2])))], **best)
    straight.train()
    straight.save_model()
    want = seen[straight.state.best_global_step - 1]
    torch.testing.assert_close(Pretrained(str(tmp_path / "straight")).model().state_dict(), want, rtol=0, atol=0)

    first = tmp_path / "straight/checkpoint-1"
    assert saved_in(first) == SHARDED
    resumed = trainer("resumed")
    resumed.train(str(first))
    torch.testing.assert_close(weights(resumed.model), seen[1], rtol=0, atol=0)

    with pytest.raises(ValueError, match=r"other settings.*from_pretrained") as refusal:
        trainer("refused", learning_rate=0.5).train(str(first))
    merge_as_told(str(refusal.value))
    torch.testing.assert_close(Pretrained(str(first)).model().state_dict(), seen[0], rtol=0, atol=0)


@on_ranks(2)
def test_the_commands_sharded_checkpoint_becomes_a_model(tmp_path):
    os.chdir(tmp_path)
    if rank() == 0:
        write_model("llama")
        write_chats(2)
    dist.barrier()
    flags = "rows.jsonl --cp 2 --use_cpu --eval_rows 0 --max_steps 1"
    with mock.patch.object(
        tuning_ranks, "ContextParallelConfig", partial(ContextParallelConfig, **thresholds(full_checkpoint_bytes=0))
    ):
        command(f"train model {flags} --output_dir first --learning_rate 0.01")
    assert saved_in(Path("first/checkpoint-1")) == SHARDED
    line = f"train first/checkpoint-1 {flags} --output_dir next --learning_rate 0"
    merge_as_told(command(line, status=2).err)
    command(line)
    dist.barrier()
    torch.testing.assert_close(weights_in("next"), weights_in("first"), rtol=0, atol=0)


@pytest.mark.full
@on_ranks(2)
def test_a_rank_that_cannot_write_its_shards_fails_all_with_its_error(tmp_path):
    def fill_disk(*_):
        if rank() == 1:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))

    with pytest.raises((OSError, RuntimeError), match=r"too large|unexpected pos"):
        build(tmp_path, callbacks=[on(step_end=fill_disk)]).train()


@on_ranks(2)
def test_ranks_that_do_not_share_the_output_folder():
    """The harness gives each rank a working directory of its own."""
    shared_folder.PATIENCE_SECONDS = 0.2
    refused = build("out")
    with pytest.raises(ValueError, match=r"rank\(s\) 1 cannot see .*out of rank 0"):
        refused.train()
    assert refused.state.global_step == 0 and not list(Path("out").glob("*"))

    build("out", save_strategy="no").train()
    ask = on(step_end=lambda state, control, model: setattr(control, "should_save", True))
    with mock.patch.object(shared_folder, "warn_once") as warn:
        build("out", save_strategy="no", callbacks=[ask]).train()
    assert "do not share" in warn.call_args.args[0]


@on_ranks(2)
def test_save_on_each_node_serves_only_an_adapter_that_is_not_sharded():
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    shared_folder.PATIENCE_SECONDS = 0.2
    replicated = {"save_on_each_node": True, "parallelism_config": None}
    with pytest.raises(ValueError, match="do not share"):
        build("out", **replicated).train()
    build("out", with_lora(LLAMA.build()), **replicated).train()
    resumed = build("out", with_lora(LLAMA.build()), max_steps=2, **replicated)
    resumed.train(resume_from_checkpoint=True)
    assert resumed.state.global_step == 2
    with pytest.raises(ValueError, match="save_on_each_node"):
        build("out", save_on_each_node=True).train()
