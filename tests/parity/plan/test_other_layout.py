"""A second layout passes the parity tests of attention and of the recurrent layers, with no code but its own class."""

import pytest
from harness import assert_same_step, gradients, on_ranks, pack, plain_step, repeat, text
from scenarios import Contiguous, left_padded, make_engine
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelConfig


@pytest.mark.parametrize(
    ("name", "strategy", "cp"),
    [
        ("llama", "ring", 3),
        ("qwen3_5", "all_to_all", 2),
        ("gpt_oss", "auto", 2),
        *[repeat(name, "auto", 3) for name in ("llama", "gemma3", "nemotron_h", "qwen3_next", "lfm2", "qwen3_vl")],
        *[repeat(name, "ring", 2) for name in ("gemma3", "gpt_oss", "nemotron_h")],
    ],
)
@on_ranks()
def test_contiguous_shards(name, strategy, cp):
    family, (packed, documents) = FAMILIES[name], pack([2, 7, 23, 1, 55])
    engine = make_engine(config=ContextParallelConfig(strategy=strategy), layout=Contiguous)
    for batch, apart in (
        (text(131), None),
        (family.batch(0, 61), None),
        (left_padded(family), None),
        (packed, documents),
    ):
        model = family.build()
        with engine.step(model):
            (loss := model(**batch).loss).backward()
        assert_same_step((loss.item(), gradients(model)), plain_step(family.build("eager"), apart or [batch]))
