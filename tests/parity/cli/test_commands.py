"""`hf-cp-trainer verify` and `plan`, and `verify` in Python. Each runs in a fresh process, since `verify` forks."""

import contextlib
import io
import json
import pathlib

import pytest
import torch
import transformers
import yaml
from harness import on_ranks, pack, repeat, weights
from zoo import FAMILIES

import hf_cp_trainer
from hf_cp_trainer import cli
from hf_cp_trainer.plan.route import Route
from hf_cp_trainer.verification.samples import make_sample
from hf_cp_trainer.verification.shrink import small_model


def command(config, line):
    """Run a command on a model of this config. Return its exit status, and its text or JSON."""
    config.save_pretrained("model")
    with contextlib.redirect_stdout(io.StringIO()) as out:
        status = cli.main(line.split())
    if "--json" in line:
        return status, json.loads(out.getvalue())
    return status, out.getvalue()


@on_ranks(1)
def test_verify_shrinks_a_full_size_config_and_shows_it_media():
    status, report = command(transformers.Qwen3_5Config(), "verify model --json --lora --packed --prefixes")
    assert (status, report["verdict"], report["media"]) == (0, "exact", ["image", "video"]), report
    assert report["saved_fraction"] > 0.3
    assert all(any(kind in name for name in report["errors"]) for kind in ("linear_attn", "self_attn", "visual"))


@on_ranks(1)
def test_packed_mrope_whatever_the_medias_keys_are_called():
    config = transformers.MiniCPMV4_7Config(
        image_token_id=300, image_start_id=301, image_end_id=302, slice_start_id=303
    )
    status, report = command(config, "verify model --json --packed")
    assert (status, report["media"]) == (0, ["image"]), report


@pytest.mark.full
@on_ranks(1)
def test_an_audio_models_own_padding_mask_is_passed_to_it():
    status, report = command(transformers.OmniASRConfig(), "verify model --json")
    assert (status, report["media"]) == (0, ["audio"]), report


@pytest.mark.parametrize(("name", "media"), [repeat("llava", ["image"]), ("qwen2_audio", ["audio"])])
@on_ranks(1)
def test_verify_shows_media_to_a_config_that_is_small_already(name, media):
    assert make_sample(small_model(FAMILIES[name].build().config)).media == media


@on_ranks(1)
def test_verify_with_weights_and_replicas():
    FAMILIES["mistral"].build().save_pretrained("model")
    status, text = command(FAMILIES["mistral"].build().config, "verify model --weights --dp 2 --no_fused_kernels")
    assert status == 0 and text.endswith("EXACT\n"), text


@pytest.mark.parametrize("fault", ["forward", "backward only"])
@on_ranks(1)
def test_verify_fails_when_an_exchange_is_broken(fault):
    if fault == "forward":
        Route.start = lambda self, x, start=Route.start: start(self, x.roll(1, 0))
    else:  # the convolution's halo gets no gradient
        Route.__call__ = lambda self, x: self.start(x.detach())()
    status, report = command(transformers.Lfm2Config(full_attn_idxs=[1]), "verify model --json")
    assert (status, report["verdict"]) == (1, "wrong"), report
    assert (report["loss"] == pytest.approx(report["reference_loss"], rel=1e-6)) == (fault == "backward only")


@on_ranks(1)
def test_verify_names_a_refusal_and_a_missing_model():
    status, text = command(transformers.BloomConfig(), "verify model")
    assert status == 3 and "REFUSED: BloomAttention" in text
    assert cli.main(["verify", "./no/such/folder"]) == 2
    pathlib.Path("model/config.json").write_text('{"model_type": "llama", "hidden_size": "wide"}')
    assert cli.main(["verify", "model"]) == 2


@pytest.mark.parametrize("labels", [[[1, 2]], torch.tensor([1]), torch.tensor([[1, -100]])])
def test_verify_needs_next_token_labels(labels):
    with pytest.raises(ValueError, match="label"):
        hf_cp_trainer.verify(torch.nn.Identity(), {"input_ids": torch.tensor([[1, 2]]), "labels": labels})


@on_ranks(1)
def test_verify_in_python_leaves_the_model_alone():
    model = FAMILIES["gpt2"].build(resid_pdrop=0.1)
    before = weights(model)
    report = hf_cp_trainer.verify(model, pack([5, 1, 30])[0], cp=3)
    assert report and len(report.errors) == len(list(model.parameters())), report
    torch.testing.assert_close(weights(model), before, rtol=0, atol=0)
    assert model.transformer.h[0].mlp.dropout.p == 0.1


@pytest.mark.parametrize(
    ("name", "layers", "flags", "mode", "measured"),
    [
        ("dense", 32, "--length 131072", "default", 70.5),
        ("gemma3", 48, "--length 131072", "default", 67.1),
        repeat("packed", 32, "--length 131072 --lora", "default", 68.0),
        repeat("qwen3_moe", 48, "--length 131072 --lora", "default", 69.4),
        repeat("qwen3_moe", 48, "--length 131072 --lora --ep 8", "default", 59.0),
        repeat("nemotron_h", 52, "--length 131072 --lora", "default", 68.0),
        repeat("gpt_oss", 24, "--length 131072 --lora", "default", 69.0),
        repeat("video", 32, "--length 131072", "default", 66.3),
        ("packed", 32, "--length 131072", "recomputed", 20.5),
        repeat("packed", 32, "--length 131072 --lora --load_in_4bit", "recomputed", 8.9),
        ("packed", 16, "--length 4194304", "offloaded", 54.0),
        ("video", 4, "--length 1048576", "recomputed", 28.5),
        ("deepseek_v32", 4, "--length 524288 --lora", "recomputed", 51.7),
        repeat("deepseek_v32", 4, "--length 131072 --lora --ep 8", "recomputed", 17.3),
        ("qwen4", 4, "--length 524288 --lora", "recomputed", 23.9),
    ],
)
@on_ranks(1)
def test_plan_is_near_the_measured_peak(name, layers, flags, mode, measured):
    """The peaks were measured on a GPU, and most are in docs/performance.md."""
    from workloads import MODELS, make_config, model_config

    build_config = model_config if name in MODELS else make_config
    config = build_config(name, layers)
    status, plan = command(config, f"plan model {flags} --gpus 8 --json")
    assert status == 0 and plan["splits"][-1]["gib"][mode] == pytest.approx(measured, rel=0.1), plan
    written = yaml.safe_load(pathlib.Path(plan["best"]["config"]).read_text())
    assert written["parallelism_config"]["parallelism_config_cp_size"] == plan["best"]["cp"]


@pytest.mark.parametrize(("gpu_gib", "length", "has_run"), [(24, 60416, True), (24, 66560, False), (80, 524288, True)])
@on_ranks(1)
def test_plan_allows_what_has_run_on_one_gpu_and_not_what_ran_out_of_memory(gpu_gib, length, has_run):
    from workloads import make_config

    flags = f"--length {length} --lora --gpus 1 --gpu-memory {gpu_gib} --host-memory 128"
    status, text = command(make_config("packed", 32), f"plan model {flags}")
    assert (status == 0) == has_run, text


@on_ranks(1)
def test_plan_says_when_nothing_fits_and_keeps_the_users_file():
    status, text = command(transformers.LlamaConfig(), "plan model --length 8000000 --gpus 2")
    assert status == 1 and "Nothing fits" in text and not list(pathlib.Path().glob("*.yaml"))
    pathlib.Path("mine.yaml").write_text("mine")
    assert command(transformers.LlamaConfig(), "plan model --length 8192 --gpus 8 --output mine.yaml")[0] == 2
    assert pathlib.Path("mine.yaml").read_text() == "mine"
