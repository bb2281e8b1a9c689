"""Which function a vision tower's rotary embedding is during a step."""

from functools import partial

import pytest
import torch
from harness import FUSED
from liger_kernel.transformers.rope import liger_rotary_pos_emb_vision
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from transformers.models.qwen3_vl import modeling_qwen3_vl as file
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelConfig
from hf_cp_trainer.media import rotary
from hf_cp_trainer.model.parts import ModelParts

TRANSFORMERS_ROTARY = file.apply_rotary_pos_emb_vision
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def during_a_step(function, monkeypatch):
    """Return the function that a step uses, if the modeling file has `function`."""
    monkeypatch.setattr(file, rotary.ROTARY_FUNCTION, function)
    assert rotary.rotary_files(ModelParts.of(FAMILIES["qwen3_vl"].build())) == [file]
    with rotary.fuse_rotary(file, ContextParallelConfig(**FUSED)):
        return file.apply_rotary_pos_emb_vision


def values_and_gradients(function, dtype):
    torch.manual_seed(0)
    qkv = torch.randn(37, 3, 4, 72, dtype=dtype, device=DEVICE, requires_grad=True)
    angles = torch.randn(37, 36, device=DEVICE).repeat(1, 2)
    outputs = function(qkv[:, 0], qkv[:, 1], angles.cos(), angles.sin())
    torch.autograd.backward(outputs, [torch.randn(out.shape).to(out) for out in outputs])
    return outputs, qkv.grad


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("original", [TRANSFORMERS_ROTARY, liger_rotary_pos_emb_vision])
def test_it_computes_what_it_replaces(original, dtype, monkeypatch):
    fused = during_a_step(original, monkeypatch)
    assert fused is not original
    with torch.compiler.set_stance("default" if DEVICE == "cuda" else "force_eager"):
        got = values_and_gradients(fused, dtype)
    torch.testing.assert_close(got, values_and_gradients(original, dtype))


def test_the_users_compiler_gets_one_graph(monkeypatch):
    compiled = torch.compile(during_a_step(TRANSFORMERS_ROTARY, monkeypatch), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(
        values_and_gradients(compiled, torch.float32), values_and_gradients(TRANSFORMERS_ROTARY, torch.float32)
    )


@pytest.mark.parametrize(
    "is_saved", [lambda op: True, lambda op: torch.Tag.pointwise in op.tags], ids=["all", "pointwise"]
)
def test_selective_checkpointing_may_keep_any_operator(is_saved, monkeypatch):
    def policy(_, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if is_saved(op) else CheckpointPolicy.PREFER_RECOMPUTE

    def checkpointed(function, *args):
        contexts = partial(create_selective_checkpoint_contexts, policy)
        return checkpoint(lambda: [x.square() for x in function(*args)], use_reentrant=False, context_fn=contexts)

    fused = during_a_step(TRANSFORMERS_ROTARY, monkeypatch)
    with torch.compiler.set_stance("default" if DEVICE == "cuda" else "force_eager"):
        got = values_and_gradients(partial(checkpointed, fused), torch.float32)
    torch.testing.assert_close(got, values_and_gradients(partial(checkpointed, TRANSFORMERS_ROTARY), torch.float32))


def test_a_replacement_by_someone_else_is_left_alone(monkeypatch):
    def replacement(*args):
        return TRANSFORMERS_ROTARY(*args)

    assert during_a_step(replacement, monkeypatch) is replacement
