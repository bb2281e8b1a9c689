"""Running tests on real ranks, and comparing them with one plain process."""

import dataclasses
import functools
import importlib
import os
import random
import tempfile
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import ParallelismConfig
from torch.utils._python_dispatch import TorchDispatchMode
from zoo import FAMILIES, VOCAB

from hf_cp_trainer import ContextParallelConfig, ContextParallelTrainer
from hf_cp_trainer.config import Thresholds
from hf_cp_trainer.verification.ranks import run_ranks

LOSS_TOLERANCE, GRADIENT_TOLERANCE = 2e-5, 2e-4


def run(size, function, *args, **kwargs):
    """Return what a module-level function gives on each of `size` fresh ranks."""
    call = functools.partial(_call, function.__module__, function.__name__, args, kwargs)
    gpu = getattr(function, "on_gpu", False)
    # These packages start CUDA on import, and a fork cannot inherit that.
    starts_cuda = gpu and any(map(importlib.util.find_spec, ("bitsandbytes", "torchao")))
    return run_ranks(size, call, timeout=240, start_method="spawn" if starts_cuda else "forkserver", gpu=gpu)


def _call(module, name, args, kwargs):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    function = getattr(importlib.import_module(module), name)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        return getattr(function, "__wrapped__", function)(*args, **kwargs)


def on_ranks(size=None):
    """Run the test's body on every rank. Without a size, its `cp` and `dp` parameters give one."""

    def decorate(test):
        @functools.wraps(test)
        def launch(**kwargs):
            run(size or kwargs["cp"] * kwargs.get("dp", 1), test, **kwargs)

        return launch

    return decorate


def repeat(*values):
    """A case that repeats a kind of check which the default run has already, and so runs only with `-m full`."""
    return pytest.param(*values, marks=pytest.mark.full)


def on_gpu(function):
    """Make `run` start this function's ranks on the GPU."""
    function.on_gpu = True
    return function


def thresholds(**changes):
    """Options with other thresholds, so that a small job takes a large one's paths."""
    return {"thresholds": Thresholds(**changes)}


FUSED = thresholds(fusing_devices=("cpu", "cuda"), fused_tokens=0, fused_tower_values=0)


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def arguments(dp=1, kind=transformers.TrainingArguments, **changes):
    """Arguments for this job: `dp` replicas, and context parallelism over the remaining ranks."""
    defaults = {
        "output_dir": "out", "max_steps": 1, "optim": "sgd", "learning_rate": 0.01, "lr_scheduler_type": "constant",
        "max_grad_norm": 1e9, "per_device_train_batch_size": 1, "train_sampling_strategy": "sequential",
        "logging_steps": 1, "logging_nan_inf_filter": False, "save_strategy": "no", "report_to": [], "bf16": False,
        "disable_tqdm": True, "remove_unused_columns": False, "dataloader_pin_memory": False,
        "use_cpu": not os.environ.get("CUDA_VISIBLE_DEVICES"),
    }  # fmt: skip
    if world_size() > 1:
        defaults["parallelism_config"] = ParallelismConfig(cp_size=world_size() // dp, dp_shard_size=dp)
    return kind(**defaults | changes)


def gathered(x):
    return (x.to(x.device_mesh.device_type).full_tensor() if hasattr(x, "full_tensor") else x).detach().cpu().clone()


def _plain(name):
    return name.replace("_checkpoint_wrapped_module.", "")


def weights(model):
    return {_plain(name): gathered(x) for name, x in model.state_dict().items()}


def gradients(model):
    trainable = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    return {_plain(name): gathered(torch.zeros_like(p) if p.grad is None else p.grad) for name, p in trainable}


def on(**hooks):
    """A callback. `on(step_end=f)` calls `f(state, control, model)` in `on_step_end`."""

    def method(hook):
        def call(self, args, state, control, model=None, **_):
            hook(state, control, model)

        return call

    return type("Hooks", (transformers.TrainerCallback,), {f"on_{name}": method(x) for name, x in hooks.items()})()


def fit(job, model, *callbacks, resume=None, kind=None, rows=None, collate=None, optimizers=(None, None), **args):
    """Train for three steps, and return the trainer."""
    rows = rows or examples_of(8)
    settings = job.arguments(**{"max_steps": 3} | args)
    trainer = (kind or job.kind())(
        model, settings, collate or pad_examples, rows, examples_of(2), callbacks=list(callbacks), optimizers=optimizers
    )
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def outcome(trainer):
    """The losses, the gradients' norms and the weights."""
    return [(log["loss"], log["grad_norm"]) for log in logs(trainer) if "loss" in log], weights(trainer.model)


class Recorder(transformers.TrainerCallback):
    def __init__(self):
        self.gradients = []

    def on_pre_optimizer_step(self, *_, model, **__):
        self.gradients.append(gradients(model))


def make_trainer(model, batches, dp=1, kind=ContextParallelTrainer, options=None, args=None, **kwargs):
    """A trainer for one optimizer step over `batches`, dealt out to the replicas in turn."""
    if options is not None:
        kwargs["cp_config"] = ContextParallelConfig(**options)
    settings = arguments(dp, **{"gradient_accumulation_steps": len(batches) // dp} | (args or {}))
    rows = list(range(len(batches)))
    return kind(model=model, args=settings, train_dataset=rows, data_collator=lambda ids: batches[ids[0]], **kwargs)


def train_step(model, batches, **kwargs):
    """Return the logged loss and the gradients of the last step."""
    recorder = Recorder()
    trainer = make_trainer(model, batches, callbacks=[recorder], **kwargs)
    trainer.train()
    return trainer.state.log_history[-2]["loss"], recorder.gradients[-1]


def labelled(batch):
    return int((batch["labels"][:, 1:] != -100).sum())


def plain_step(model, batches):
    """Return the mean loss over all labelled tokens and its gradients, with no trainer."""
    batches = [batch for batch in batches if labelled(batch)]
    loss = sum(model(**batch).loss * labelled(batch) for batch in batches) / sum(map(labelled, batches))
    loss.backward()
    return loss.item(), gradients(model)


def assert_same_tensors(got, want, tolerance=GRADIENT_TOLERANCE):
    """Compare each tensor on its own. The floor is for those that are zero but for rounding."""
    assert got.keys() == want.keys(), got.keys() ^ want.keys()
    floor = 1e-3 * torch.stack([x.float().norm() for x in want.values()]).norm()
    assert floor > 0
    for name, x in want.items():
        error = (got[name].float() - x.float()).norm() / (x.float().norm() + floor)
        assert error <= tolerance, f"{name} is off by {error:.1e}"


def assert_same_step(got, want):
    assert got[0] == pytest.approx(want[0], rel=LOSS_TOLERANCE), (got[0], want[0])
    assert_same_tensors(got[1], want[1])


def check(build, batches, apart=None, **kwargs):
    """One step on these ranks equals one process's on `apart`, which defaults to the same batches."""
    build = FAMILIES[build].build if isinstance(build, str) else build
    assert_same_step(train_step(build(None), batches, **kwargs), plain_step(build("eager"), apart or batches))


def text(length, seed=0, rows=1):
    ids = torch.randint(3, 240, (rows, length), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids.clone()}


def pack(sizes):
    """Return one packed row, and its documents as batches of their own."""
    documents = [text(size, seed) for seed, size in enumerate(sizes)]
    ids = torch.cat([document["input_ids"] for document in documents], 1)
    positions = torch.cat([torch.arange(size) for size in sizes])[None]
    return {"input_ids": ids, "labels": ids.clone(), "position_ids": positions}, documents


def with_lora(model, seed=0, **options):
    import peft

    names = [name for name, module in model.named_modules() if type(module).__name__ in ("Linear", "Conv1D")]
    targets = [name for name in names if not name.endswith(("lm_head", "router", "out_proj"))]
    torch.manual_seed(seed)
    settings = {"r": 4, "lora_alpha": 1, "target_modules": targets, "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


@dataclasses.dataclass
class Job:
    """What a script needs to run unchanged with `Trainer` on one process and with ours on several."""

    dp: int = 1
    ours: bool = False

    def kind(self, base=transformers.Trainer):
        if not self.ours:
            return base
        return (
            ContextParallelTrainer if base is transformers.Trainer else type("Long", (ContextParallelTrainer, base), {})
        )

    def arguments(self, rows=2, **changes):
        """`rows` is the size of a batch over all replicas."""
        sizes = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), rows // self.dp)
        return arguments(self.dp, **sizes | changes)


def both_ways(script, cp=2, dp=1, **kwargs):
    """Assert that `script(job, **kwargs)` returns the same nested values on every rank as on one stock process."""
    (want,) = run(1, script, Job(), **kwargs)
    for got in run(cp * dp, script, Job(dp, ours=True), **kwargs):
        torch.testing.assert_close(got, want, rtol=2e-4, atol=2e-5, check_dtype=False)
    return want


def logs(trainer):
    """The logged numbers, apart from timings."""
    timing = ("runtime", "per_second", "_time")
    return [
        {k: float(v) for k, v in log.items() if not (k.endswith(timing) or k.startswith("profiling"))}
        for log in trainer.state.log_history
    ]


def examples_of(count, length=lambda row: 20 + 3 * (row % 5)):
    return [{key: x[0].tolist() for key, x in text(length(row), row).items()} for row in range(count)]


def pad_examples(rows):
    length = max(len(row["input_ids"]) for row in rows)
    rows = [{"attention_mask": [1] * len(row["input_ids"]), **row} for row in rows]
    fills = {"labels": -100, "padding_mask": 1}
    return {
        key: torch.tensor([row[key] + [fills.get(key, 0)] * (length - len(row[key])) for row in rows])
        for key in rows[0]
    }


def draws(count=60):
    return [random.Random(seed) for seed in range(count)]


def metrics(trainer, *counts):
    """The logs without the counts that include padding, which differs when replicas pad their own rows."""
    return [{key: x for key, x in log.items() if key not in ("total_flos", *counts)} for log in logs(trainer)]


class HeadWork(TorchDispatchMode):
    """Counts the tokens that are projected to the zoo's vocabulary, the most of them at once, and the FLOPs of all the
    products that have such an axis."""

    tokens = most_tokens = flops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.overloadpacket is torch.ops.aten.mm and result.shape[1] == VOCAB:
            self.tokens += len(result)
            self.most_tokens = max(self.most_tokens, len(result))
        if func.overloadpacket is torch.ops.aten.mm and VOCAB in (*args[0].shape, *args[1].shape):
            self.flops += 2 * result.numel() * args[0].shape[1]
        return result
