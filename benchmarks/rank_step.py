"""Measure the step time and peak memory of one rank of a context-parallel job, on one GPU.

    python benchmarks/rank_step.py --workload packed --liger

The peers are simulated (lone_rank.py), so `step_s` is this rank's compute. `wire_s` is a model: the bytes that the
rank would receive, at 350 GB/s. With `--wire`, the step waits for that model where it cannot overlap it.

Each batch is new, in its length and its documents. `step_s` is the mean after two batches of warm-up. With `--again`,
each batch is run once more, and `again_s` is the mean of those steps. The two differ by what a new shape costs.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import peft
import torch
import transformers
from accelerate import ParallelismConfig
from lone_rank import WIRE_BYTES_PER_SECOND, LoneRank, Wire
from losses import LOSSES
from workloads import MODELS, WORKLOADS, batch_length, document_lengths, make_batch, make_config, model_config

from hf_cp_trainer import ContextParallelConfig, ContextParallelTrainer
from hf_cp_trainer.compat.flash_attn import has_flash4
from hf_cp_trainer.compat.transformer_engine import fused_attention

WARM_UP = 2  # batches: the first is measured for the memory plan, and the second takes the memory


class Stopwatch(transformers.TrainerCallback):
    def __init__(self, trace: str | None) -> None:
        self.steps: list[float] = []
        self.trace, self.profile = trace, torch.profiler.profile()
        self.peak = 0
        self.resting = 0  # the bytes that are allocated between steps

    def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if self.trace and state.global_step == state.max_steps - 1:
            self.profile.start()
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
            self.resting = torch.cuda.memory_allocated()
        LoneRank.bytes_received = 0
        self.steps.append(-self._now())

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.steps[-1] += self._now()
        if torch.cuda.is_available():
            self.peak = max(self.peak, torch.cuda.max_memory_allocated())

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self.trace:
            self.profile.stop()
            self.profile.export_chrome_trace(self.trace)
            self.steps.pop()

    def longest_kernels(self) -> dict[str, float]:
        """The seconds of the traced step's kernels."""
        seconds = Counter[str]()
        for event in self.profile.profiler.kineto_results.events():
            if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation():
                seconds[event.name()[:160]] += event.duration_ns() / 1e9
        return {name: round(x, 3) for name, x in [("all", seconds.total()), *seconds.most_common(16)]}

    def _now(self) -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()


def parse(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stock", action="store_true", help="measure transformers.Trainer")
    parser.add_argument("--workload", choices=WORKLOADS, default="dense")
    parser.add_argument("--model", choices=MODELS, help="in place of the workload's own")
    parser.add_argument("--lora", action="store_true", help="rank 16 on the decoder's linear layers")
    parser.add_argument("--nf4", action="store_true", help="4-bit weights, for `--lora`; needs bitsandbytes")
    parser.add_argument("--fp8", action="store_true", help="linear layers in FP8; needs torchao")
    parser.add_argument("--loss", choices=[*LOSSES, "smoothed"], help="in place of the model's own")
    parser.add_argument("--accumulate", type=int, default=1, help="micro-batches in a step")
    parser.add_argument("--length", type=int, default=131072)
    parser.add_argument("--cp", type=int, default=8)
    parser.add_argument("--ep", type=int, default=1, help="ranks that share out the experts")
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--layers", type=int, help="default: all")
    parser.add_argument("--steps", type=int, default=5, help="batches, the warm-up included")
    parser.add_argument("--vary", type=float, default=0.97, help="the shortest batch, as a share of `--length`")
    parser.add_argument("--again", action="store_true", help="run each batch twice")
    parser.add_argument("--liger", action="store_true", help="use Liger's kernels")
    parser.add_argument("--compile", action="store_true", help="compile each layer")
    parser.add_argument("--offload", action="store_true", help="keep the layers' inputs in host memory")
    parser.add_argument("--strategy", default="auto")
    parser.add_argument("--head-groups", type=int)
    parser.add_argument("--wire", action="store_true", help="make each transfer take its modelled time")
    parser.add_argument("--trace", help="run one more step, list its longest kernels, and write its Chrome trace here")
    parser.add_argument("--no-keep", action="store_true", help="the lean mode: recompute everything")
    parser.add_argument("--no-share", action="store_true", help="compute common prefixes once for each sequence")
    parser.add_argument("--gpu-memory", type=float, help="leave only this many GiB of a larger GPU free")
    parser.add_argument("--shrink", type=int, default=1, help="divide the model's widths, to try this on a CPU")
    return parser.parse_args(words)


def with_lora(model: Any) -> Any:
    """Routers stay frozen, and PEFT refuses a Mamba layer's `out_proj`."""
    inside = set(model.get_decoder().modules())
    names = [name for name, module in model.named_modules() if module in inside and isinstance(module, torch.nn.Linear)]
    targets = [name for name in names if name.rpartition(".")[2] not in ("out_proj", "router", "gate")]
    return peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules=targets))


def in_nf4(model: Any) -> Any:
    bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=model.dtype,
        bnb_4bit_quant_storage=model.dtype,
    )  # fmt: skip
    return type(model).from_pretrained(
        None, config=model.config, state_dict=model.state_dict(), quantization_config=bits, dtype=model.dtype,
        device_map={"": model.device}, use_kernels=False,
    )  # fmt: skip


def useful_flops(model: Any, labels: torch.Tensor, documents: list[int]) -> float:
    """The decoder's work: no recomputation, no tower, and attention counted as causal and without a window."""
    text = model.config.get_text_config()
    pairs = sum(n * n for n in documents) / 2
    flops = 6 * sum(documents) * sum(p.numel() for p in model.get_decoder().layers.parameters())
    flops += 6 * int((labels != -100).sum()) * text.vocab_size * text.hidden_size
    return flops + 12 * pairs * text.num_hidden_layers * text.num_attention_heads * text.head_dim


def measure(cli: argparse.Namespace) -> dict[str, Any]:
    """Run in a process of its own: it joins a process group."""
    on_gpu = torch.cuda.is_available()
    size = str(cli.cp)
    runs = 2 if cli.again else 1
    steps = cli.steps * runs + bool(cli.trace)
    os.environ.update(
        RANK=str(cli.rank), LOCAL_RANK="0", WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, MASTER_ADDR="127.0.0.1"
    )
    LoneRank.start(cli.rank, cli.cp)
    LoneRank.wire = Wire() if cli.wire else None
    arguments = transformers.TrainingArguments(
        tempfile.mkdtemp(), max_steps=steps, per_device_train_batch_size=1, learning_rate=1e-7,
        bf16=True, gradient_accumulation_steps=cli.accumulate, label_smoothing_factor=0.1 * (cli.loss == "smoothed"),
        activation_checkpointing=True, activation_checkpointing_kwargs={"offload": True} if cli.offload else None,
        use_liger_kernel=cli.liger, torch_compile=cli.compile, use_cpu=not on_gpu, save_strategy="no",
        fsdp=True, fsdp_config={"version": 2, "cpu_ram_efficient_loading": False}, report_to=[], disable_tqdm=True,
        parallelism_config=ParallelismConfig(cp_size=cli.cp), remove_unused_columns=False,
        train_sampling_strategy="sequential",
    )  # fmt: skip
    if cli.fp8:
        arguments.mixed_precision = "fp8"
    excess = torch.cuda.mem_get_info()[0] - int(cli.gpu_memory * 2**30) if on_gpu and cli.gpu_memory else 0
    ballast = torch.empty(max(0, excess), dtype=torch.uint8, device=arguments.device)
    config = (
        model_config(cli.model, cli.layers) if cli.model else make_config(cli.workload, cli.layers or 32, cli.shrink)
    )
    auto = transformers.AutoModelForImageTextToText if config.sub_configs else transformers.AutoModelForCausalLM
    with arguments.device:
        model = auto.from_config(config, dtype=torch.bfloat16)

    def length_of(step: int) -> int:
        length = batch_length(cli.length, cli.vary, step)
        return length - length % (2 * cli.cp) if cli.stock else length  # stock cuts a sequence into equal chunks

    def batch_of(step: int) -> dict[str, torch.Tensor]:
        return make_batch(cli.workload, config, length_of(step), step)

    first_timed = min(WARM_UP, cli.steps - 1)
    is_other_work = cli.workload in ("window", "shared") or cli.model or cli.lora or cli.accumulate > 1
    flops = [
        useful_flops(model, batch_of(step)["labels"], document_lengths(cli.workload, length_of(step), step))
        for step in range(first_timed, cli.steps)
        if not is_other_work
    ]

    model = in_nf4(model) if cli.nf4 else model
    watch = Stopwatch(cli.trace)
    options = ContextParallelConfig(
        ep_size=cli.ep,
        strategy=cli.strategy,
        keep_attention=False if cli.no_keep else None,
        head_groups=cli.head_groups,
        share_prefixes=not cli.no_share,
    )
    own_loss = {"compute_loss": staticmethod(LOSSES[cli.loss])} if cli.loss in LOSSES else {}
    type("Job", (transformers.Trainer if cli.stock else ContextParallelTrainer,), own_loss)(
        model=with_lora(model) if cli.lora else model,
        args=arguments,
        train_dataset=list(range(steps * cli.accumulate * cli.cp)),
        data_collator=lambda rows: batch_of(rows[0] // cli.accumulate // runs),
        callbacks=[watch],
        **({} if cli.stock else {"cp_config": options}),
    ).train()
    seconds = statistics.mean(watch.steps[::runs][first_timed:])
    return {
        "step_s": round(seconds, 3),
        "again_s": round(statistics.mean(watch.steps[1::2][first_timed:]), 3) if cli.again else None,
        "steps_s": [round(step, 2) for step in watch.steps],
        "peak_gib": round((watch.peak - len(ballast)) / 2**30, 1) if on_gpu else None,
        "resting_gib": round((watch.resting - len(ballast)) / 2**30, 1) if on_gpu else None,
        "kernels_s": watch.longest_kernels() if cli.trace else None,
        "wire_s": round(LoneRank.bytes_received / WIRE_BYTES_PER_SECOND, 2),
        "tflops": round(statistics.mean(flops) / cli.cp / seconds / 1e12) if flops else None,
        "device": torch.cuda.get_device_name() if on_gpu else "CPU",
        "torch": torch.__version__,
        "flash_attention_4": bool(on_gpu and has_flash4()),  # either package changes the kernels
        "transformer_engine": bool(on_gpu and fused_attention()),
    }


if __name__ == "__main__":
    print(json.dumps(measure(parse())))
