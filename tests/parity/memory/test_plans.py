"""Each choice of the memory plan, forced, gives one process's gradients and saves what it should."""

import dataclasses
import gc
import os

import pytest
import torch
from harness import check, on_ranks, repeat, text, thresholds, train_step
from scenarios import CHECKPOINTING
from splits import routed, split
from torch.multiprocessing.reductions import StorageWeakRef
from zoo import FAMILIES

from hf_cp_trainer.memory import offload, planner


def force(**fields):
    """Override fields of every `MemoryPlan`. A slice stands for those layers."""
    plan = planner.MemoryPlanner.plan

    def forced(self, parts, *args):
        chosen = {name: list(parts.layers)[x] if isinstance(x, slice) else x for name, x in fields.items()}
        return dataclasses.replace(plan(self, parts, *args), **chosen)

    planner.MemoryPlanner.plan = forced


def record_calls(owner, name):
    """Return a list that gets the positional arguments of each call of a function or method."""
    function = getattr(owner, name)
    calls = []

    def recording(*args, **kwargs):
        calls.append(args)
        return function(*args, **kwargs)

    setattr(owner, name, recording)
    return calls


@pytest.mark.parametrize("kind", ["transformers", "fsdp", repeat("offload")])
@on_ranks(2)
def test_layers_that_skip_recomputation_and_stay_gathered(kind):
    runs = []  # the number of each layer that runs, in two micro-batches

    def build(attention):
        model = FAMILIES["qwen3_5"].build(attention)
        for number, layer in enumerate(model.get_decoder().layers if attention is None else ()):
            layer.mlp.up_proj.register_forward_hook(lambda *_, number=number: runs.append(number))
        return model

    force(not_recomputed=slice(1, None), gathered=slice(-1, None))
    check(build, [text(61), text(40, 1)], args=CHECKPOINTING[kind])
    assert runs.count(0) == 4
    assert runs.count(1) == runs.count(max(runs)) == 2


@on_ranks(2)
def test_all_ranks_recompute_the_experts_whose_rows_one_has_no_room_to_save():
    """The first rank gets twice an even share, and has room for one. So every other layer can save its rows."""
    runs = []

    def build(attention):
        model = routed(lambda scores: torch.arange(2).expand(len(scores), 2), num_hidden_layers=4)(attention)
        for number, layer in enumerate(model.model.layers if attention is None else ()):

            def note_recomputation(*_, number=number):
                if torch._C._current_graph_task_id() >= 0:
                    runs.append(number)

            layer.mlp.experts.act_fn.register_forward_hook(note_recomputation)
        return model

    force(not_recomputed=slice(None), expert_load=1.0)
    check(build, [text(40)], **split(cp=2, ep=2, activation_checkpointing=True))
    assert runs == [2, 0]


@on_ranks(2)
def test_gathered_weights_save_an_all_gather_each():
    gathers = record_calls(torch.distributed.fsdp._fully_shard._fsdp_param_group, "foreach_all_gather")
    check("llama", [text(61)], args=CHECKPOINTING["transformers"])
    before = len(gathers)
    force(not_recomputed=slice(None), gathered=slice(None))
    check("llama", [text(61)], args=CHECKPOINTING["transformers"])
    assert len(gathers) - before == before - FAMILIES["llama"].build().config.num_hidden_layers


@pytest.mark.parametrize("way", ["planned", "transformers", "fsdp"])
@on_ranks(2)
def test_offloaded_inputs_are_prefetched_one_layer_early(way):
    args = {
        "planned": CHECKPOINTING["transformers"],
        "transformers": CHECKPOINTING["offload"],
        "fsdp": CHECKPOINTING["fsdp"],
    }
    os.environ["FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD"] = str(way == "fsdp")
    force(offloaded=slice(None if way == "planned" else 0))
    prefetches = record_calls(offload._HostCopy, "prefetch")
    check("llama", [text(61)], args=args[way])
    assert len(prefetches) == FAMILIES["llama"].build().config.num_hidden_layers - 1


@pytest.mark.parametrize(("keep", "max_values", "reductions"), [(None, 2**40, 1), (None, 0, 2), (False, 2**40, 2)])
@on_ranks(2)
def test_large_gradients_are_sharded_after_each_micro_batch(keep, max_values, reductions):
    calls = record_calls(torch.distributed.fsdp._fully_shard._fsdp_param_group, "foreach_reduce")
    options = {"keep_attention": keep} | thresholds(unsharded_gradient_values=max_values)
    check("llama", [text(61), text(40, 1)], options=options)
    units = {id(parameters[0]) for parameters, *_ in calls}
    assert len(calls) == reductions * len(units)


@on_ranks(2)
def test_the_last_hidden_states_are_freed_before_the_layers_backward():
    """They must be freed without the garbage collector, which may not run for several steps."""
    model = FAMILIES["llama"].build()
    hidden = []
    alive = []
    model.model.norm.register_forward_hook(lambda _, __, out: hidden.append(StorageWeakRef(out.untyped_storage())))
    model.model.layers[0].mlp.register_full_backward_hook(lambda *_: alive.extend(not x.expired() for x in hidden))
    gc.disable()
    train_step(model, [text(61)])
    assert alive and not any(alive)
