"""`hf-cp-trainer evaluate` on real ranks, against plain transformers and PEFT on one process."""

import io
import json
import os
import subprocess
import sys
import weakref
from collections import defaultdict
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import peft
import pytest
import tiny
import torch
import transformers
from files import CONFIGS, ROOT, write_media, write_rows
from harness import LOSS_TOLERANCE, on_ranks, rank, repeat, with_lora
from torch.nn import functional as F
from zoo import FAMILIES, VOCAB

from hf_cp_trainer import ChatCollator, cli, read_chats
from hf_cp_trainer.evaluation import run as evaluation_run
from hf_cp_trainer.evaluation.needle import NeedleGrid, NeedleTest
from hf_cp_trainer.loss.logits.tensor import ShardedLogits
from hf_cp_trainer.tuning.context import Extension

YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 32, "rope_theta": 10000.0}


def llama(**changes):
    return FAMILIES["llama"].build(**{"max_position_embeddings": 32} | changes).eval()


def with_yarn():
    return llama(max_position_embeddings=96, rope_parameters=dict(YARN))


def save(model, folder, processor=None):
    model.save_pretrained(folder)
    (processor or tiny.tokenizer()).save_pretrained(folder)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A model with a limit of 32, an adapter for it with YaRN, and five chats of up to 69 tokens."""
    monkeypatch.chdir(tmp_path)
    save(llama(), "model")
    adapted = with_lora(with_yarn())
    adapted.peft_config["default"].base_model_name_or_path = str(tmp_path / "model")
    adapted.save_pretrained("adapter")
    Extension(96, YARN).write(tmp_path / "adapter")
    chats = [tiny.turn("user", i, 3 + 12 * i) + tiny.turn("assistant", i + 9, 2 + 3 * i) for i in range(5)]
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    return tmp_path


def evaluate(line):
    """Return the JSON on the first rank. The others must print nothing."""
    with redirect_stdout(io.StringIO()) as stdout:
        assert cli.main(f"evaluate {line} --json".split()) == 0
    if torch.distributed.is_initialized():
        printed = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(printed, stdout.getvalue())
        assert not any(printed[1:])
        return json.loads(printed[0])
    return json.loads(stdout.getvalue())


@torch.no_grad()
def assert_plain(result, build, processor=None):
    """Compare with the loss of each row, alone in a model that `build` makes."""
    collator = ChatCollator(processor or tiny.tokenizer())
    by_position = defaultdict(list)
    total = 0
    for row in read_chats("rows.jsonl"):
        batch = collator([row])
        output = build().eval()(**batch)
        labels = batch["labels"][0]
        losses = F.cross_entropy(output.logits[0, :-1], labels[1:], reduction="none")
        positions = (labels != -100).nonzero().flatten().tolist()
        total += output.loss.item() * len(positions)
        for position in positions:
            by_position[position].append(losses[position - 1].item())
    tokens = sum(map(len, by_position.values()))
    assert result["tokens"] == tokens == sum(each["tokens"] for each in result["bins"])
    assert result["loss"] == pytest.approx(total / tokens, rel=LOSS_TOLERANCE)
    assert len(result["bins"]) > 2
    for each in result["bins"]:
        losses = [loss for position in range(each["start"], each["stop"]) for loss in by_position[position]]
        assert each["tokens"] == len(losses)
        assert each["loss"] == pytest.approx(sum(losses) / len(losses), rel=LOSS_TOLERANCE)


@torch.no_grad()
def assert_plain_needles(result, model, grid):
    test = NeedleTest(tiny.tokenizer(), grid)
    cells = result["needle"]["cells"]
    assert [(x["length"], x["depth"]) for x in cells] == [(x, y) for x in grid.lengths for y in grid.depths]
    for cell in cells:
        batches = [test.prompt(trial) for trial in test.trials if trial[:2] == (cell["length"], cell["depth"])]
        outputs = [model(**batch) for batch in batches]
        found = 0
        for batch, output in zip(batches, outputs, strict=True):
            targets = batch["labels"][0, 1:]
            found += bool((output.logits[0, :-1].argmax(-1) == targets)[targets != -100].all())
        assert (cell["trials"], cell["found"]) == (grid.trials, found)
        assert cell["loss"] == pytest.approx(sum(x.loss.item() for x in outputs) / grid.trials, rel=LOSS_TOLERANCE)


@pytest.mark.parametrize(
    ("cp", "dp", "options"),
    [(2, 1, "--pack_length 96"), (1, 2, ""), repeat(1, 1, ""), repeat(3, 1, ""), repeat(2, 2, "--pack_length 70")],
)
@on_ranks()
def test_an_adapter_with_yarn_and_its_base_have_the_plain_losses(folder, cp, dp, options):
    os.chdir(folder)
    files = set(folder.rglob("*"))
    loaded = []

    def load_alone(*args, **kwargs):
        assert not any(module() is not None for module in loaded), "the first model is still in memory"
        model = load_model(*args, **kwargs)
        loaded.extend(map(weakref.ref, model.modules()))
        return model

    def cross_entropy(logits, *args, **kwargs):
        assert isinstance(logits, ShardedLogits)
        return F.cross_entropy(logits, *args, **kwargs)

    load_model = evaluation_run.load_model
    with (
        mock.patch.object(evaluation_run, "load_model", load_alone),
        mock.patch("hf_cp_trainer.evaluation.scoring.F", mock.Mock(cross_entropy=cross_entropy)),
        mock.patch("hf_cp_trainer.errors._WARNINGS") as log,  # gathering the logits would warn
    ):
        result = evaluate(f"adapter rows.jsonl --compare model --cp {cp} {options}")
    assert not log.warning.called
    assert (result["limit"], result["compare"]["limit"]) == (96, 32)
    assert_plain(result, lambda: peft.PeftModel.from_pretrained(with_yarn(), "adapter"))
    assert_plain(result["compare"], llama)
    assert set(folder.rglob("*")) == files


@pytest.mark.parametrize(("cp", "dp", "options"), [(2, 1, "--pack_length 64"), repeat(2, 2, ""), repeat(1, 3, "")])
@on_ranks()
def test_rows_with_images_have_the_plain_loss(folder, cp, dp, options):
    os.chdir(folder)
    if rank() == 0:
        save(FAMILIES["llava"].build(), "llava", tiny.llava_processor())
        image = write_media(folder)["image"]
        write_rows(folder, image, tiny.sentence(1, 30), image, tiny.sentence(2, 3), tiny.sentence(3, 12))
    torch.distributed.barrier()
    assert_plain(evaluate(f"llava rows.jsonl --cp {cp} {options}"), FAMILIES["llava"].build, tiny.llava_processor())


@pytest.mark.parametrize(("cp", "dp"), [(2, 1), repeat(3, 1), repeat(2, 2)])
@on_ranks()
def test_needles_have_the_plain_scores_and_rope_flags_change_only_the_first_model(folder, cp, dp):
    os.chdir(folder)
    options = "--lengths 96,61 --depths 0 50% 1 --trials 1 --seed 7 --rope_scaling yarn --compare model"
    result = evaluate(f"model --needle {options} --cp {cp}")
    grid = NeedleGrid([61, 96], [0.0, 0.5, 1.0], 1, 7)
    assert_plain_needles(result, with_yarn(), grid)
    assert_plain_needles(result["compare"], llama(), grid)
    assert result["loss"] == result["needle"]["loss"] != result["compare"]["loss"]


@on_ranks(2)
def test_a_needle_is_found_only_if_all_its_tokens_are_the_likeliest(folder):
    """The model learns one of two prompts by heart, and all but the last token of the other."""
    os.chdir(folder)
    grid = NeedleGrid([60], [0.0, 1.0], 1, 42)
    test = NeedleTest(tiny.tokenizer(), grid)
    first, second = map(test.prompt, test.trials)
    second["labels"][0, -1] = (second["labels"][0, -1] + 1) % VOCAB
    model = llama()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        model(**{key: torch.cat([first[key], second[key]]) for key in first}).loss.backward()
        optimizer.step()
    if rank() == 0:
        save(model, "learnt")
    torch.distributed.barrier()
    result = evaluate("learnt --needle --lengths 60 --depths 0,1 --trials 1 --cp 2")
    assert [cell["found"] for cell in result["needle"]["cells"]] == [1, 0] and result["needle"]["accuracy"] == 0.5
    assert_plain_needles(result, model, grid)


@pytest.mark.full
@on_ranks(2)
def test_dynamic_rope_does_not_remember_earlier_rows(folder):
    os.chdir(folder)
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}
    result = evaluate(f"model rows.jsonl --cp 2 --rope_scaling {json.dumps(rope).replace(' ', '')}")
    assert_plain(result, lambda: llama(rope_parameters=dict(rope)))


@pytest.mark.full
@pytest.mark.parametrize("cp", [1, 2])
@on_ranks()
def test_bf16_is_near_fp32(folder, cp):
    os.chdir(folder)
    exact, rounded = (evaluate(f"adapter rows.jsonl --cp {cp} {flag}")["loss"] for flag in ("--no_bf16", "--bf16"))
    assert rounded != exact and rounded == pytest.approx(exact, rel=2**-7)


@pytest.mark.full
@on_ranks(2)
def test_a_loss_of_nan_fails_on_every_rank(folder):
    os.chdir(folder)
    model = llama()
    model.lm_head.weight.data[5] = torch.nan
    if rank() == 0:
        save(model, "broken")
    torch.distributed.barrier()
    with redirect_stderr(io.StringIO()) as stderr:
        assert cli.main(["evaluate", "broken", "rows.jsonl", "--json"]) == 1
    assert "The loss of broken is NaN" in stderr.getvalue()


@pytest.mark.full
@pytest.mark.parametrize("launcher", ["", f"-m accelerate.commands.launch --config_file {CONFIGS / 'cpu_2.yaml'}"])
def test_the_command_prints_only_json(folder, launcher):
    port = ["--main_process_port", "0"] if launcher else []
    words = "-m hf_cp_trainer.cli evaluate model rows.jsonl --needle --lengths 64 --cp 2 --json".split()
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *launcher.split(), *port, *words]
    done = subprocess.run(command, env=environment, text=True, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "cp=2" in done.stderr and done.stderr.count("the model's limit is 32") == 1
    result = json.loads(done.stdout)
    assert_plain(result, llama)
    assert len(result["needle"]["cells"]) == 5


BAD_INPUT = {
    "model": "Give DATA after MODEL",
    "model rows.jsonl --lengths 64": "`--lengths` is for the needle test",
    "model rows.jsonl --packing": "`--packing` is no option",
    "model --needle --pack-length 64": "`--pack-length` is for the loss of DATA",
    "model rows.jsonl --needle --no_loss --bins 4": "Leave `--no_loss` out",
    "model --needle --no_loss": "`--no_loss` is for DATA",
    "model --needle --lengths 20": "A length of 20 leaves no room",
    "model rows.jsonl --max_length 3 --long_rows drop": "Every row is over the length limit",
    "model rows.jsonl --compare ./nowhere": "There is no folder ./nowhere",
    "model rows.jsonl --compare weightless": "weightless has no `model.safetensors`",
    "model rows.jsonl --compare empty_adapter": "empty_adapter has no `adapter_model",
    "model rows.jsonl --compare gpt2": "cannot be extended. Give `--max_length`",
    "gpt2 --needle --lengths 64": "cannot be extended. Give shorter `--lengths`",
    "model rows.jsonl --compare narrow": "narrow",
    "model rows.jsonl --plot a.png": "a package is missing (matplotlib)",
}


def test_bad_input_shows_before_any_weights_load(folder, capsys):
    config = transformers.GPT2Config(vocab_size=VOCAB, n_positions=32, n_embd=8, n_layer=1, n_head=2)
    save(transformers.GPT2LMHeadModel(config), "gpt2")
    save(llama().config, "weightless")
    narrow = with_lora(llama(intermediate_size=8))
    narrow.peft_config["default"].base_model_name_or_path = str(folder / "model")
    narrow.save_pretrained("narrow")
    peft.PeftConfig.from_pretrained("adapter").save_pretrained("empty_adapter")
    with mock.patch.object(transformers.PreTrainedModel, "from_pretrained", side_effect=AssertionError):
        for line, message in BAD_INPUT.items():
            with pytest.MonkeyPatch.context() as patch:
                patch.setitem(sys.modules, "matplotlib", None)
                patch.delitem(sys.modules, "hf_cp_trainer.evaluation.plot", raising=False)
                patch.delattr("hf_cp_trainer.evaluation.plot", raising=False)
                assert cli.main(["evaluate", *line.split()]) == 2, line
            printed = capsys.readouterr()
            assert message in printed.err and not printed.out, line
