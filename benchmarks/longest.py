"""Find the longest sequence that Llama 8B trains on with LoRA, on one GPU of a given size.

    python benchmarks/longest.py --gpu-memory 24 48 80 --host-memory 128

A full step at such a length takes up to a minute. So each trial is the first step of a few layers, under a cap that is
lower by all that the other layers would hold on the GPU: their weights, their optimizer state, and those of their
inputs for which the host has no room. Every layer has the same peak, so that is the full model's memory.

The batch is packed, the options are the defaults, and Liger is on. A card is taken to have 2 GiB less for tensors than
its name says. The search starts a little below what `hf-cp-trainer plan` allows, and gives the longest that ran.
"""

import argparse
import gc
import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from rank_step import in_nf4, with_lora
from workloads import make_batch, make_config

from hf_cp_trainer import ContextParallelTrainer
from hf_cp_trainer.distributed.mesh import Splits
from hf_cp_trainer.memory.allocator import GIB
from hf_cp_trainer.memory.cluster import CUDA_CONTEXT_GIB, Cluster
from hf_cp_trainer.memory.demand import Demand
from hf_cp_trainer.memory.estimate import Recipe
from hf_cp_trainer.model.loading import skeleton
from hf_cp_trainer.model.parts import ModelParts

LAYERS = 32
TRIAL_LAYERS = 4  # the fewest of which one is offloaded while the next is prefetched
LENGTH_STEP = 1024
RETREAT = 0.92  # from the planned length, and from one that has failed
NEAR = 0.97  # the search ends once a trial has used this much of its cap, or is this near to one that failed


@dataclass(frozen=True)
class Trial:
    """One step that has run. `peak_bytes` includes what the missing layers would hold."""

    length: int
    peak_bytes: float
    resting_bytes: float


@dataclass(frozen=True)
class Search:
    cluster: Cluster
    nf4: bool
    max_trials: int

    @property
    def capacity(self) -> float:
        return (self.cluster.gpu_gib - CUDA_CONTEXT_GIB) * GIB

    def run(self) -> dict[str, Any]:
        parts = ModelParts.of(skeleton(make_config("packed", LAYERS)))
        planned_length = self._planned_length(parts)
        length = rounded(RETREAT * planned_length)
        longest: Trial | None = None
        failed: list[int] = []
        for _ in range(self.max_trials):
            trial = self._try(length)
            if trial is None:
                failed.append(length)
                length = rounded((longest.length + length) / 2 if longest else RETREAT * length)
            else:
                longest = trial
                # A part of the rise does not grow with the length, so this errs on the short side.
                growth = (0.99 * self.capacity - trial.resting_bytes) / (trial.peak_bytes - trial.resting_bytes)
                length = rounded(min([self._shrunk_to_host(trial, growth), *((length + x) / 2 for x in failed)]))
            if longest and longest.length >= NEAR * length:
                break
        sizes = {"gpu_gib": self.cluster.gpu_gib, "host_gib": self.cluster.host_gib, "nf4": self.nf4}
        result = sizes | {"planned_length": planned_length, "failed": failed}
        if longest is None:
            return result
        (planned,) = self.cluster.arrangements(parts, self._recipe(longest.length), Splits())
        offloaded = self._demand(longest.length, LAYERS).most_offloaded(self.cluster.host_room)
        peaks = {"peak_gib": round(longest.peak_bytes / GIB, 1), "planned_gib": planned.gib["offloaded"]}
        return result | {"length": longest.length, "offloaded": offloaded, "pinned_gib": planned.host_gib} | peaks

    def _recipe(self, length: int) -> Recipe:
        return Recipe(length, lora=True, quantized_bits=4 if self.nf4 else None)

    def _planned_length(self, parts: ModelParts) -> int:
        fitting, too_long = LENGTH_STEP, 2**23
        while too_long - fitting > LENGTH_STEP:
            length = rounded((fitting + too_long) / 2)
            best, _ = self.cluster.best(self.cluster.arrangements(parts, self._recipe(length), Splits()))
            fitting, too_long = (length, too_long) if best else (fitting, length)
        return fitting

    def _demand(self, length: int, layers: int) -> Demand:
        """Return the demand of the layers' inputs alone."""
        return Demand(0, 2 * length * make_config("packed", layers).hidden_size, layers, first_movable=1)

    def _input_bytes_on_gpu(self, length: int, layers: int) -> float:
        return self._demand(length, layers).least_device_bytes(self.cluster.host_room)

    def _shrunk_to_host(self, trial: Trial, growth: float) -> float:
        """Return the length that fills the GPU. A longer one also leaves more of its inputs there."""
        length = growth * trial.length
        working = trial.peak_bytes - trial.resting_bytes - self._input_bytes_on_gpu(trial.length, LAYERS)
        room = 0.99 * self.capacity - trial.resting_bytes
        while working * length / trial.length + self._input_bytes_on_gpu(int(length), LAYERS) > room:
            length -= LENGTH_STEP
        return length

    def _try(self, length: int) -> Trial | None:
        """Train for one step, unless the memory runs out."""
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(1.0)
        config = make_config("packed", TRIAL_LAYERS)
        with torch.device("cuda"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model = with_lora(in_nf4(model) if self.nf4 else model)
        layer = model.get_decoder().layers[0]
        adapters = sum(x.nbytes for x in layer.parameters() if x.requires_grad)
        # The first step has no optimizer state yet. The gradients count as if all existed at the peak.
        missing = (LAYERS - TRIAL_LAYERS) * sum(x.nbytes for x in stored_tensors(layer)) + LAYERS * 3 * adapters
        gc.collect()
        torch.cuda.empty_cache()
        resting = torch.cuda.memory_allocated() + missing
        missing += self._input_bytes_on_gpu(length, LAYERS) - self._input_bytes_on_gpu(length, TRIAL_LAYERS)
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, max(0.0, (self.capacity - missing) / total)))
        arguments = transformers.TrainingArguments(
            tempfile.mkdtemp(), max_steps=1, per_device_train_batch_size=1, bf16=True, activation_checkpointing=True,
            use_liger_kernel=True, save_strategy="no", report_to=[], disable_tqdm=True, remove_unused_columns=False,
        )  # fmt: skip
        batch = make_batch("packed", config, length, step=0)
        try:
            ContextParallelTrainer(model, arguments, lambda _: batch, [0]).train()
        except torch.OutOfMemoryError:
            return None
        return Trial(length, torch.cuda.max_memory_allocated() + missing, resting)


def stored_tensors(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    """Yield the weights, and the scales of quantized ones."""
    for weight in module.parameters():
        yield weight
        if state := getattr(weight, "quant_state", None):
            yield state.absmax


def rounded(length: float) -> int:
    return int(length) // LENGTH_STEP * LENGTH_STEP


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpu-memory", type=float, nargs="+", default=[24, 48, 80], help="in GiB, as on the box")
    parser.add_argument("--host-memory", type=float, default=128, help="the GiB of the machine to plan for")
    parser.add_argument("--nf4", action="store_true", help="4-bit weights; needs bitsandbytes")
    parser.add_argument("--trials", type=int, default=4, help="the most steps for each GPU")
    cli = parser.parse_args(words)
    for gpu_gib in cli.gpu_memory:
        search = Search(Cluster(1, 1, gpu_gib, cli.host_memory), cli.nf4, cli.trials)
        print(json.dumps(search.run() | {"device": torch.cuda.get_device_name()}), flush=True)


if __name__ == "__main__":
    main()
