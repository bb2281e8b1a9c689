"""Offloading by default, on real ranks and real layers, with memory that is counted tensor by tensor."""

import logging.handlers
import os

import pytest
import torch
from allocator import count_memory, train
from harness import assert_same_tensors, gradients, on_ranks, plain_step, repeat, text, with_lora
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelAccelerator, ContextParallelConfig, ContextParallelTrainer
from hf_cp_trainer.memory.host import RESERVED, HostMemory
from hf_cp_trainer.memory.offload import Offload
from hf_cp_trainer.memory.pinned import POOL
from hf_cp_trainer.memory.planner import MemoryPlanner

LAYERS = 10
TOKENS = 512  # on a rank
INPUT_BYTES = 4 * TOKENS * 32
CHUNKS = {"mlp_chunk_tokens": 128, "loss_chunk_tokens": 64}
AMPLE = 2**60


def llama(lora, attention=None):
    POOL.block_bytes = 2**12
    model = FAMILIES["llama"].build(attention, num_hidden_layers=LAYERS, hidden_size=32, intermediate_size=32)
    return with_lora(model) if lora else model


def give_the_host_room(nbytes):
    total = 2**20
    HostMemory.read = lambda: HostMemory(total, RESERVED * total + nbytes - POOL.held_bytes)


def recorded_warnings():
    handler = logging.handlers.BufferingHandler(100)
    logger = logging.getLogger("transformers.hf_cp_trainer")
    logger.setLevel(logging.WARNING)
    logger.addHandler(handler)
    return handler.buffer


@pytest.mark.parametrize(
    ("cp", "dp", "lora", "keep"),
    [
        (1, 1, False, None),
        repeat(1, 1, True, None),
        repeat(2, 1, False, None),
        repeat(2, 1, True, False),
        repeat(1, 2, True, None),
    ],
)
@on_ranks()
def test_changing_lengths_fit_where_the_lean_plan_does_not(cp, dp, lora, keep):
    lengths = (TOKENS * 4 // 5, TOKENS, TOKENS // 3, TOKENS - 9)
    batches = [text(cp * length) for length in lengths for _ in range(dp)]
    lean = train(llama(lora), batches[: 2 * dp], AMPLE, dp, keep_attention=False, **CHUNKS)
    assert not any(lean.offloaded)
    capacity = lean.peak - 3 * INPUT_BYTES
    short = train(llama(lora), batches, capacity, dp, {"learning_rate": 0.0}, keep_attention=keep, **CHUNKS)
    assert short.peak <= capacity
    assert short.offloaded[2] == 0
    assert 3 <= short.offloaded[3] < short.offloaded[1]  # a measured length needs no margin
    assert POOL.held_bytes <= max(short.offloaded) * INPUT_BYTES and POOL.lent_bytes == 0
    assert_same_tensors(short.gradients, plain_step(llama(lora, "eager"), batches[-dp:])[1])


@pytest.mark.parametrize(("lora", "accumulate"), [repeat(False, 1), repeat(True, 1), repeat(False, 2)])
@on_ranks(1)
def test_a_job_that_just_fits_offloads_nothing_once_it_is_measured(lora, accumulate):
    batches = [text(TOKENS)] * 2 * accumulate
    args = {"gradient_accumulation_steps": accumulate, "max_steps": 2}
    needed = train(llama(lora), batches, AMPLE, args=args, **CHUNKS, keep_attention=False).peak
    gradient_bytes = sum(x.nbytes for x in llama(lora).parameters()) if accumulate > 1 else 0  # the lean plan offloads
    outcome = train(llama(lora), batches, int(1.04 * (needed + gradient_bytes)), args=args, **CHUNKS)
    assert not any(outcome.offloaded[1:])


@on_ranks(1)
def test_outputs_that_the_user_demands_to_keep_have_room_in_every_step():
    batches = [text(TOKENS)] * 3
    capacity = 27 * INPUT_BYTES
    outcome = train(llama(lora=False), batches, capacity, keep_attention=True, **CHUNKS)
    assert outcome.peak <= capacity and all(outcome.offloaded)


@on_ranks(1)
def test_a_steps_first_call_makes_room_for_its_second():
    class TwoCalls(ContextParallelTrainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss + model(**inputs).loss

    capacity = int(28.6 * INPUT_BYTES)
    outcome = train(llama(lora=False), [text(TOKENS)] * 3, capacity, kind=TwoCalls, **CHUNKS)
    assert max(outcome.peaks[1:]) <= capacity


@on_ranks(1)
def test_small_chunks_make_room_if_the_host_has_none():
    def build(attention=None):
        return FAMILIES["llama"].build(attention, hidden_size=32, intermediate_size=256)

    options = {"mlp_chunk_tokens": TOKENS - 1, "loss_chunk_tokens": 64}
    batches = [text(TOKENS)] * 2
    give_the_host_room(0)
    capacity = int(0.6 * train(build(), batches[:1], AMPLE, keep_attention=False, **options).peak)
    short = train(build(), batches, capacity, args={"learning_rate": 0.0}, **options)
    assert short.peak <= capacity, (short.peak, capacity)
    assert not any(short.offloaded)
    assert_same_tensors(short.gradients, plain_step(build("eager"), batches[:1])[1])


@on_ranks(1)
def test_inputs_that_are_larger_than_estimated_stay_within_the_host():
    MemoryPlanner._residual_itemsize = lambda *_: 2
    give_the_host_room(3 * INPUT_BYTES)
    outcome = train(llama(lora=False), [text(TOKENS)], 5 * INPUT_BYTES, **CHUNKS)
    assert outcome.offloaded == [6] and POOL.held_bytes == 3 * INPUT_BYTES


@on_ranks(1)
def test_under_autocast_the_inputs_count_in_the_embeddings_type():
    give_the_host_room(3 * INPUT_BYTES)
    assert train(llama(lora=False), [text(TOKENS)], 5 * INPUT_BYTES, args={"bf16": True}, **CHUNKS).offloaded == [3]


@pytest.mark.full
@on_ranks(2)
def test_ranks_share_the_host_and_say_which_cp_would_fit_but_try():
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    give_the_host_room(5 * INPUT_BYTES)
    warnings = recorded_warnings()
    outcome = train(llama(lora=True), [text(2 * TOKENS)], 15 * INPUT_BYTES, **CHUNKS)
    assert outcome.offloaded == [2]
    (message,) = [record.getMessage() for record in warnings if "not fit" in record.getMessage()]
    assert "`--cp 4`, or `cp_size=4` in a script, should fit on 4 GPUs" in message, message


@on_ranks(1)
def test_running_out_of_memory_names_the_remedy():
    class Failing(ContextParallelTrainer):
        def compute_loss(self, *args, **kwargs):
            super().compute_loss(*args, **kwargs)
            raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError, match="`--cp 2`"):
        train(llama(lora=True), [text(TOKENS)], 12 * INPUT_BYTES, kind=Failing, **CHUNKS)


@on_ranks(1)
def test_a_loop_of_ones_own_offloads_too():
    accelerator = ContextParallelAccelerator(cpu=True, cp_config=ContextParallelConfig(**CHUNKS))
    model = llama(lora=False)
    model.gradient_checkpointing_enable()
    model = accelerator.prepare(model.train())
    batch = text(TOKENS)
    with count_memory(accelerator.engine.memory, 20 * INPUT_BYTES) as plans, accelerator.context_parallel(model):
        accelerator.backward(model(**batch).loss)
    assert plans[0].offloaded
    assert_same_tensors(gradients(model), plain_step(llama(False, "eager"), [batch])[1])


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.transpose(0, 1), lambda x: x[:, ::2], lambda x: x[1:]])
def test_an_input_of_any_layout_comes_back_from_several_blocks(view, monkeypatch):
    monkeypatch.setattr("hf_cp_trainer.memory.offload.POOL", type(POOL)(block_bytes=64))
    x = view(torch.randn(3, 7, 5)).requires_grad_()
    with Offload(x.device).layer():
        y = x.sin()
    y.sum().backward()
    assert x.grad.equal(x.cos())
