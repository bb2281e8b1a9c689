"""The vision towers' rotary embedding, against transformers' own."""

import importlib
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from hf_cp_trainer.media.rotary import ROTARY_FUNCTION, rotating_in_two_passes


def functions(model_type):
    """A modeling file's own function, and the one that its tower calls during a step."""
    file = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    own = getattr(file, ROTARY_FUNCTION)
    with rotating_in_two_passes([type("Tower", (torch.nn.Module,), {"__module__": file.__name__})()]):
        during = getattr(file, ROTARY_FUNCTION)
    assert getattr(file, ROTARY_FUNCTION) is own
    return own, during


def values_and_gradients(function, tokens, dim, dtype, learned=False):
    torch.manual_seed(tokens)
    qkv = torch.randn(tokens, 3, 4, dim, dtype=dtype, requires_grad=True)
    angles = torch.randn(2, tokens, dim, requires_grad=learned)  # no two halves alike
    outputs = function(qkv[:, 0], qkv[:, 1, :2], *angles)
    torch.autograd.backward(outputs, [torch.randn(out.shape, dtype=out.dtype) for out in outputs])
    return outputs, qkv.grad, angles.grad


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("tokens", "dim"), [(0, 8), (1, 2), (4, 4), (3, 5), (37, 72)])
@pytest.mark.parametrize("learned", [False, True])
def test_values_and_gradients_are_those_of_transformers(tokens, dim, dtype, learned):
    own, during = functions("qwen3_vl")
    assert during is not own
    got, want = (values_and_gradients(function, tokens, dim, dtype, learned) for function in (during, own))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("model_type", ["inkling2", "minimax_m3_vl", "molmo3"])
def test_another_function_of_the_same_name_is_left_alone(model_type):
    own, during = functions(model_type)
    assert during is own


def test_a_replacement_by_someone_else_is_left_alone(monkeypatch):
    own, _ = functions("qwen3_vl")
    monkeypatch.setattr(importlib.import_module(own.__module__), ROTARY_FUNCTION, lambda *args: own(*args))
    theirs, during = functions("qwen3_vl")
    assert during is theirs


def test_the_compiler_gets_one_graph():
    own, during = functions("qwen3_vl")
    compiled = torch.compile(lambda *args: during(*args), backend="aot_eager", fullgraph=True)
    got, want = (values_and_gradients(function, 5, 8, torch.float32) for function in (compiled, own))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("kept", [lambda op: True, lambda op: torch.Tag.pointwise in op.tags])
def test_selective_checkpointing_may_keep_any_operator(kept):
    def policy(_, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if kept(op) else CheckpointPolicy.PREFER_RECOMPUTE

    def checkpointed(function, *args):
        contexts = partial(create_selective_checkpoint_contexts, policy)
        return checkpoint(lambda: [x.square() for x in function(*args)], use_reentrant=False, context_fn=contexts)

    want, got = (values_and_gradients(partial(checkpointed, f), 5, 8, torch.float32) for f in functions("qwen3_vl"))
    torch.testing.assert_close(got, want)
