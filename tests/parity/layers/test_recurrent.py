"""Layers that carry state along the sequence."""

import sys
from functools import partial

import pytest
import torch
import transformers
from harness import (
    assert_same_step,
    check,
    make_trainer,
    on_ranks,
    pack,
    plain_step,
    repeat,
    run,
    text,
    train_step,
    with_lora,
)
from scenarios import CHECKPOINTING
from zoo import FAMILIES, Family

SMALL = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 2, "use_cache": False, "pad_token_id": 0}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 96}
# Recurrent families that the zoo does not have
RELATIVES = {
    "mamba2": Family(
        "Mamba2ForCausalLM",
        SMALL | {"num_heads": 8, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 8},
        frozenset(),
    ),
    "mamba": Family("MambaForCausalLM", SMALL | {"state_size": 4}, frozenset()),
    "jamba": Family(
        "JambaForCausalLM",
        SMALL | HEADS | {"num_experts": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4},
        frozenset(),
    ),
}


class LayerDict(torch.nn.ModuleDict):
    def __iter__(self):
        return iter(self.values())


class WithBackbone(transformers.NemotronHForCausalLM):
    """Keeps its decoder under `backbone`, as NVIDIA's own modeling code does."""

    model = property(lambda self: self.backbone)


def nemotron(container, attention):
    """Return Nemotron-H with LoRA, with its layers in the named kind of container."""
    model = FAMILIES["nemotron_h_omni" if container == "wrapper" else "nemotron_h"].build(attention)
    if "ModuleDict" in container:
        model.model.layers = LayerDict({str(i): layer for i, layer in enumerate(model.model.layers)})
    if "backbone" in container:
        model.backbone = model._modules.pop("model")
        model.__class__ = WithBackbone
    return with_lora(model)


@pytest.mark.parametrize("cp", [repeat(1), 2])
@pytest.mark.parametrize(
    "container", ["model.layers", "backbone.layers", "ModuleDict", "backbone ModuleDict", "wrapper"]
)
@on_ranks()
def test_nemotron_with_lora_in_each_container(container, cp):
    packed, documents = pack([5, 30, 26])
    for kind in ["transformers", "fsdp"] if cp > 1 else ["transformers"]:
        check(partial(nemotron, container), [packed], documents, args=CHECKPOINTING[kind])


@pytest.mark.parametrize("name", RELATIVES)
@on_ranks(3)
def test_relatives_with_heads_and_groups_that_cp_does_not_divide(name):
    packed, documents = pack([5, 30, 26])
    check(RELATIVES[name].build, [packed], documents)


@pytest.mark.parametrize("name", ["lfm2", "qwen3_next", "falcon_h1"])
@on_ranks(4)
def test_shards_shorter_than_the_convolution(name):
    check(name, [text(7, rows=2), text(14)])


@on_ranks(2)
def test_the_kernel_that_runs_both_convolution_and_scan_is_never_called():
    file = sys.modules[transformers.NemotronHModel.__module__]
    original = file.mamba2_split_conv1d_scan_combined

    def failing_kernel(*_, **__):
        raise AssertionError("the kernel bypassed the exchange")

    def build(attention):
        model = FAMILIES["nemotron_h"].build(attention)
        is_reference = attention is not None
        file.mamba2_split_conv1d_scan_combined = original if is_reference else failing_kernel
        return model

    with pytest.raises(AssertionError, match="bypassed"):
        build(None)(**text(9))
    check(build, [text(61)])


@pytest.mark.parametrize(("restarts", "calls"), [(True, 1), (False, 3)])
@on_ranks(2)
def test_documents_share_one_scan_only_if_it_really_restarts(restarts, calls):
    file = sys.modules[transformers.Qwen3NextModel.__module__]
    original = file.torch_chunk_gated_delta_rule
    num_calls = 0  # with gradients, which leaves out the test of whether it restarts

    def kernel(query, key, value, g, beta, cu_seqlens=None, **kwargs):
        nonlocal num_calls
        if torch.is_grad_enabled():
            num_calls += 1
        boundaries = cu_seqlens.tolist()[1:-1] if restarts and cu_seqlens is not None else []
        parts = zip(*(x.tensor_split(boundaries, 1) for x in (query, key, value, g, beta)), strict=True)
        return torch.cat([original(*part, **kwargs)[0] for part in parts], 1), None

    packed, documents = pack([5, 30, 26])
    model = FAMILIES["qwen3_next"].build()
    want = plain_step(FAMILIES["qwen3_next"].build("eager"), documents)
    file.torch_chunk_gated_delta_rule = kernel
    assert_same_step(train_step(model, [packed]), want)
    assert num_calls == calls * model.config.layer_types.count("linear_attention")


def saved_bytes(name):
    """Return the bytes that the decoder saves for backward on this rank."""
    model = FAMILIES[name].build()
    saved = {}  # by the address of each storage

    def count(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    hooks = torch.autograd.graph.saved_tensors_hooks(count, lambda x: x)
    model.model.register_forward_pre_hook(lambda *_: hooks.__enter__())
    model.model.register_forward_hook(lambda *_: hooks.__exit__())
    make_trainer(model, [text(1024)]).train()
    return sum(saved.values())


@pytest.mark.parametrize("name", ["nemotron_h", "qwen3_next"])
def test_bytes_saved_for_backward_fall_with_cp(name):
    assert max(run(4, saved_bytes, name)) <= 0.35 * run(1, saved_bytes, name)[0]
