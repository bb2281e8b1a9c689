"""The FLOPs behind a step line's MFU."""

import pytest
import torch
from harness import text, with_lora
from torch.utils.flop_counter import FlopCounterMode
from zoo import FAMILIES

from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.plan.segments import NONE, Segments
from hf_cp_trainer.tuning.utilization import FlopCounter


def counted(model, segments):
    counter = FlopCounter(ModelParts.of(model))
    counter.add(segments)
    return counter.total


def one_sequence(length, starts=(), parents=None):
    is_start = torch.zeros(1, length, dtype=torch.bool)
    is_start[0, list(starts)] = True
    return Segments(torch.ones_like(is_start), is_start, parents and torch.tensor(parents))


@pytest.mark.parametrize("lora", [False, True])
def test_the_count_is_torchs_without_the_masked_half_of_attention(lora):
    model = FAMILIES["llama"].build("eager")
    model = with_lora(model) if lora else model
    model.enable_input_require_grads()
    length = 200
    with FlopCounterMode(display=False) as torchs:
        model(**text(length)).loss.backward()
    config = model.config
    masked = 12 * config.num_hidden_layers * config.num_attention_heads * config.head_dim * length * (length - 1) // 2
    assert counted(model, one_sequence(length)) == pytest.approx(torchs.get_total_flops() - masked, rel=0.01)


def test_documents_count_apart_and_a_shared_prefix_once():
    model = FAMILIES["llama"].build()
    alone = {length: counted(model, one_sequence(length)) for length in (30, 40, 50)}
    assert counted(model, one_sequence(70, [30])) == alone[30] + alone[40]
    assert counted(model, one_sequence(60, [30, 40], [NONE, 0, 0])) == alone[40] + alone[50] - alone[30]
