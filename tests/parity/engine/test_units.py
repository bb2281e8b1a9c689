"""FSDP2 units inside a layer, as a wrap policy by size or other code makes them."""

import pytest
import torch
from harness import assert_same_step, check, gradients, on_ranks, plain_step, repeat, text, with_lora
from scenarios import make_engine
from torch import nn
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelConfig

BY_SIZE = {"fsdp": True, "fsdp_config": {"version": 2, "auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": 100}}
LLAMA = FAMILIES["llama"]


class ListedExperts(nn.Module):
    """Runs only the experts that some token has chosen, as much custom code does."""

    def __init__(self, width):
        super().__init__()
        self.router = nn.Linear(width, 16, bias=False)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(16))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            out[chosen == expert] = self.experts[expert](x[chosen == expert])
        return out * weights[..., None]


@pytest.mark.parametrize("lora", [False, repeat(True)])
@on_ranks(2)
def test_chunked_mlps_get_their_gradients_under_a_policy_by_size(lora):
    def build(attention):
        return with_lora(LLAMA.build(attention)) if lora else LLAMA.build(attention)

    check(build, [text(64)], args=BY_SIZE, options={"mlp_chunk_tokens": 16})


@on_ranks(2)
def test_ranks_may_call_different_experts_under_a_policy_by_size():
    def build(attention):
        model = LLAMA.build(attention)
        torch.manual_seed(0)
        model.model.layers[0].mlp = ListedExperts(model.config.hidden_size)
        return model

    check(build, [text(12)], args=BY_SIZE)


@on_ranks(2)
def test_an_mlp_whose_parts_other_code_has_sharded_gets_its_gradients():
    model, batch = LLAMA.build(), text(64)
    for module in (model.model.layers[0].mlp.up_proj, *model.model.layers, model):
        torch.distributed.fsdp.fully_shard(module)
    engine = make_engine(fsdp=True, config=ContextParallelConfig(mlp_chunk_tokens=16))
    engine.prepare(model)
    with engine.step(model):
        loss = model(**batch).loss
        loss.backward()
    assert_same_step((loss.item(), gradients(model)), plain_step(LLAMA.build("eager"), [batch]))
