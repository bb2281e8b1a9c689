"""The memory estimate, against the tensors of real models."""

import pytest
from long_context import LONG_CONTEXT
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelConfig
from hf_cp_trainer.memory.estimate import Footprint
from hf_cp_trainer.model.parts import ModelParts

TOKENS = 64


@pytest.mark.parametrize("name", ["llama", "deepseek_v32", "qwen4", "deepseek_v4", "inkling2"])
def test_the_estimated_checkpoints_are_the_layers_input_hidden_states(name):
    family = (FAMILIES | LONG_CONTEXT)[name]
    parts = ModelParts.of(family.build("eager"))
    inputs = {}  # by address, because layers may share a tensor

    def record(layer, args):
        hidden_states = [x for x in args if getattr(x, "requires_grad", False)]
        inputs.update({x.data_ptr(): x for x in hidden_states})

    for layer in parts.layers:
        layer.register_forward_pre_hook(record)
    parts.model(input_ids=family.batch(0, TOKENS)["input_ids"][:1])
    footprint = Footprint.of(parts, TOKENS, 1, ContextParallelConfig(), itemsize=4)
    assert footprint.checkpoints == sum(x.nbytes for x in inputs.values())
