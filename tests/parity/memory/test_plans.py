"""Each choice of the memory plan, forced, gives one process's gradients and saves what it should."""

import dataclasses
import gc
import os

import pytest
import torch
from harness import check, on_ranks, repeat, text, thresholds, train_step
from scenarios import CHECKPOINTING
from torch.multiprocessing.reductions import StorageWeakRef
from zoo import FAMILIES

from hf_cp_trainer.memory import offload, planner


def force(**layers):
    plan = planner.MemoryPlanner.plan

    def forced(self, parts, *args):
        chosen = {choice: list(parts.layers)[span] for choice, span in layers.items()}
        return dataclasses.replace(plan(self, parts, *args), **chosen)

    planner.MemoryPlanner.plan = forced


def counting(owner, name):
    function, calls = getattr(owner, name), []
    setattr(owner, name, lambda *args, **kwargs: calls.append(args) or function(*args, **kwargs))
    return calls


@pytest.mark.parametrize("kind", ["transformers", "fsdp", repeat("offload")])
@on_ranks(2)
def test_layers_that_skip_recomputation_and_stay_gathered(kind):
    def build(attention):
        model = FAMILIES["qwen3_5"].build(attention)
        for number, layer in enumerate(model.get_decoder().layers if attention is None else ()):
            layer.mlp.up_proj.register_forward_hook(lambda *_, number=number: runs.append(number))
        return model

    force(not_recomputed=slice(1, None), gathered=slice(-1, None))
    runs = []
    check(build, [text(61), text(40, 1)], args=CHECKPOINTING[kind])
    assert runs.count(0) == 4 and runs.count(1) == runs.count(max(runs)) == 2


@on_ranks(2)
def test_gathered_weights_save_an_all_gather_each():
    gathers = counting(torch.distributed.fsdp._fully_shard._fsdp_param_group, "foreach_all_gather")
    check("llama", [text(61)], args=CHECKPOINTING["transformers"])
    before = len(gathers)
    force(not_recomputed=slice(None), gathered=slice(None))
    check("llama", [text(61)], args=CHECKPOINTING["transformers"])
    assert len(gathers) - before == before - FAMILIES["llama"].build().config.num_hidden_layers


@pytest.mark.parametrize("way", ["planned", "transformers", "fsdp"])
@on_ranks(2)
def test_offloaded_inputs_return_a_layer_early(way):
    args = {
        "planned": CHECKPOINTING["transformers"],
        "transformers": CHECKPOINTING["offload"],
        "fsdp": CHECKPOINTING["fsdp"],
    }
    os.environ["FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD"] = str(way == "fsdp")
    force(offloaded=slice(None if way == "planned" else 0))
    prefetches = counting(offload._OnHost, "prefetch")
    check("llama", [text(61)], args=args[way])
    assert len(prefetches) == FAMILIES["llama"].build().config.num_hidden_layers - 1


@pytest.mark.parametrize(("keep", "most", "reductions"), [(None, 2**40, 1), (None, 0, 2), (False, 2**40, 2)])
@on_ranks(2)
def test_large_gradients_are_sharded_after_each_micro_batch(keep, most, reductions):
    calls = counting(torch.distributed.fsdp._fully_shard._fsdp_param_group, "foreach_reduce")
    check(
        "llama", [text(61), text(40, 1)], options={"keep_attention": keep} | thresholds(unsharded_gradient_values=most)
    )
    assert len(calls) == reductions * len({id(args[0][0]) for args in calls})


@on_ranks(2)
def test_the_last_hidden_states_are_freed_before_the_layers_backward():
    """Without the garbage collector, which may not run for several steps."""
    model, hidden, alive = FAMILIES["llama"].build(), [], []
    model.model.norm.register_forward_hook(lambda _, __, out: hidden.append(StorageWeakRef(out.untyped_storage())))
    model.model.layers[0].mlp.register_full_backward_hook(lambda *_: alive.extend(not x.expired() for x in hidden))
    gc.disable()
    train_step(model, [text(61)])
    assert alive and not any(alive)
