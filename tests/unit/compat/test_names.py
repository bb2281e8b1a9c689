"""Each private upstream name that the package relies on still exists, and still means what it did."""

import inspect
import sys
from types import SimpleNamespace

import bitsandbytes
import pytest
import torch
import transformers
import trl
from accelerate import Accelerator, ParallelismConfig
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers.distributed.tensor_parallel import ReplicatedWithGradAllReduce
from zoo import FAMILIES

import hf_cp_trainer.compat.torch
from hf_cp_trainer import ContextParallelTrainer
from hf_cp_trainer.compat import flash_attn
from hf_cp_trainer.compat.accelerate import set_sizes
from hf_cp_trainer.compat.bitsandbytes import keep_4_bit_layout
from hf_cp_trainer.compat.torch import (
    buffers_copied,
    call_with_hooks,
    calls_replaced,
    flex_compile_settings,
    forward_hooks,
    hooks_filtered,
    in_backward,
    plain_name,
    plain_tensor_functions,
    tensor_version,
    tree_leaves,
    tree_map_only,
    uncompiled,
    unflatten_state_dict,
    view_base,
)
from hf_cp_trainer.compat.transformers import (
    attention_of,
    attention_replaced,
    has_standard_loss,
    loss_function_replaced,
)
from hf_cp_trainer.compat.trl import tokenwise_functions
from hf_cp_trainer.integrations.trl import with_trl_support
from hf_cp_trainer.layers.attention.kernels.flex import FLEX_BLOCK

KERNELS = {
    "cudnn_forward": "query key value attn_bias compute_log_sumexp dropout_p is_causal return_debug_mask scale",
    "cudnn_backward": "grad_out query key value out logsumexp philox_seed philox_offset attn_bias cum_seq_q cum_seq_k "
    "max_q max_k dropout_p is_causal scale",
    "flash_forward": "query key value cum_seq_q cum_seq_k max_q max_k dropout_p is_causal return_debug_mask scale "
    "window_size_left window_size_right",
    "flash_backward": "grad_out query key value out logsumexp cum_seq_q cum_seq_k max_q max_k dropout_p is_causal "
    "rng_state unused scale window_size_left window_size_right",
    "cpu_forward": "query key value dropout_p is_causal",
    "cpu_backward": "grad_out query key value out logsumexp dropout_p is_causal",
}


@pytest.mark.parametrize("name", KERNELS)
def test_kernel_arguments(name):
    wanted = KERNELS[name].split()
    assert [x.name for x in getattr(hf_cp_trainer.compat.torch, name).default._schema.arguments][
        : len(wanted)
    ] == wanted


def test_torch_names():
    x, seen = torch.ones(4, requires_grad=True), []
    x.register_hook(lambda _: seen.append(in_backward()))
    x.sum().backward()
    assert seen == [True] and not in_backward()
    y = torch.ones(4)
    assert view_base(y[1:]) is y and tensor_version(y.add_(1)) == 1
    assert tree_map_only(int, str, {"a": [1]}) == {"a": ["1"]} and tree_leaves({"a": [1]}) == [1]
    assert unflatten_state_dict({"a.b": 1}, {"a.b": ("a", "b")}) == {"a": {"b": 1}}
    with plain_tensor_functions(), flex_compile_settings():
        assert FLEX_BLOCK == torch.nn.attention.flex_attention._DEFAULT_SPARSE_BLOCK_SIZE


def test_module_internals():
    module, x = torch.nn.Identity(), torch.ones(1)
    module.register_forward_hook(lambda _, __, out: out + 1)
    with calls_replaced(module, lambda x: 5):
        assert module(x) == 5 and call_with_hooks(module, x) == 2
    with hooks_filtered(module, forward_hooks(module), lambda _: False):
        assert module(x) == 1
    with buffers_copied(norm := torch.nn.BatchNorm1d(1)):
        norm(torch.ones(2, 1))
    assert norm.running_mean == 0 and uncompiled(torch.compile(norm)) is norm
    wrapped = checkpoint_wrapper(torch.nn.Linear(1, 1))
    assert "checkpoint_fn" in vars(wrapped)
    assert plain_name(next(torch.compile(torch.nn.Sequential(wrapped)).named_parameters())[0]) == "0.weight"


def test_transformers_internals():
    model = FAMILIES["llava"].build()
    with attention_replaced(model.config, "other"):
        assert (attention_of(model.config), attention_of(model.config.vision_config)) == (
            "other",
            "sdpa",
        )
    with loss_function_replaced(model, print):
        assert model.loss_function is print and not has_standard_loss(model)
    assert has_standard_loss(model)
    model.activation_checkpointing_enable()
    assert "_gradient_checkpointing_func" in vars(model.model.language_model.layers[0])
    assert "_get_name()" in inspect.getsource(transformers.Trainer.compute_loss)
    assert "speed_metrics(" in inspect.getsource(transformers.Trainer.evaluate)
    assert "def _all_reduce_grad" in inspect.getsource(ReplicatedWithGradAllReduce)
    assert isinstance(
        inspect.getattr_static(transformers.TrainingArguments, "_setup_devices").func, type(test_torch_names)
    )


def test_accelerate_internals():
    parallelism = ParallelismConfig()
    set_sizes(parallelism, dp_shard=3)
    assert parallelism.dp_shard_size == parallelism.total_size == 3
    assert "_cp_context" in inspect.getsource(Accelerator._prepare_cp)


@pytest.mark.parametrize("order", ["out, dout, lse", "dout, out, lse"])
def test_flash_attention_4_is_left_out_if_its_arguments_change(order, monkeypatch):
    options = ", ".join(flash_attn._OPTIONS)
    release = SimpleNamespace(
        _flash_attn_fwd=eval(f"lambda q, k, v, return_lse, {options}: None"),
        _flash_attn_bwd=eval(f"lambda q, k, v, {order}, {options}: None"),
    )
    monkeypatch.setattr(flash_attn, "is_installed", lambda *_: True)
    monkeypatch.setitem(sys.modules, "flash_attn.cute", SimpleNamespace(interface=release))
    assert flash_attn.has_flash4.__wrapped__() == order.startswith("out")


@pytest.mark.parametrize("name", ["SFT", "DPO", "KTO", "GRPO", "RLOO", "Distillation"])
def test_each_private_override_still_overrides_something(name):
    theirs = getattr(trl, f"{name}Trainer")
    kind = with_trl_support(type("Long", (ContextParallelTrainer, theirs), {}), ContextParallelTrainer)
    ours = [base for base in kind.__mro__ if base.__module__.startswith("hf_cp_trainer")]
    for name, method in (pair for base in ours for pair in vars(base).items()):
        if inspect.isfunction(method) and not name.startswith(("_cp", "__")):
            kinds = inspect.signature(method).parameters.values()
            leading = [p.name for p in kinds if p.kind is p.POSITIONAL_OR_KEYWORD]
            assert list(inspect.signature(getattr(theirs, name)).parameters)[: len(leading)] == leading, name


@pytest.mark.parametrize("name", ["DPO", "KTO", "GRPO"])
def test_trl_makes_its_reference_by_the_names_that_we_replace(name):
    source = inspect.getsource(getattr(trl, f"{name}Trainer").__init__)
    assert "create_model_from_path(" in source and "prepare_fsdp(self.ref_model, self.accelerator)" in source
    assert name == "GRPO" or ("hash_module(" in source and "self._prepare_dataset(" in source)


def test_trls_heads_take_their_tokens_where_we_think():
    assert trl.DistillationTrainer and trl.trainer.utils._supports_trl_loss_kernel
    names = [
        [list(inspect.signature(kind.forward).parameters)[1 + place] for place in places]
        for kind, places in tokenwise_functions().items()
    ]
    assert names == [["hidden", "targets", "support_ids", "score_ids"], ["student_hidden", "teacher_hidden"]]


def test_bitsandbytes_still_repacks_in_eval_mode_unless_we_keep_it_from_that(monkeypatch):
    monkeypatch.setattr(bitsandbytes, "matmul_4bit", lambda x, *_, **__: x)  # not every CPU has that kernel
    layers = [bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4").to("cpu").eval() for _ in range(2)]
    for layer in layers:
        layer.support_avx512bf16_for_cpu = True
    keep_4_bit_layout(layers[1])
    for layer in layers:
        layer(torch.ones(1, 64))
    assert [hasattr(layer.weight.quant_state, "packing_format_for_cpu") for layer in layers] == [True, False]
