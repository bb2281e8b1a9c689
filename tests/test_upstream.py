"""Each private upstream name that the package relies on still exists, and still means what it did."""

import inspect

import pytest
import torch
import transformers
import trl
from accelerate import Accelerator, ParallelismConfig
from harness import make_trainer, on_ranks, text
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers.distributed.tensor_parallel import ReplicatedWithGradAllReduce
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelTrainer, upstream
from hf_cp_trainer.attention import kernels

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
    assert [x.name for x in getattr(upstream, name).default._schema.arguments][: len(wanted)] == wanted


def test_each_private_override_still_overrides_something():
    ours = [kind for kind in ContextParallelTrainer.__mro__ if kind.__module__.startswith("hf_cp_trainer")]
    for name, method in (pair for kind in ours for pair in vars(kind).items()):
        if inspect.isfunction(method) and not name.startswith(("_cp", "__")):
            theirs = getattr(transformers.Trainer, name, None) or getattr(trl.DPOTrainer, name)
            kinds = inspect.signature(method).parameters.values()
            leading = [p.name for p in kinds if p.kind is p.POSITIONAL_OR_KEYWORD]
            assert list(inspect.signature(theirs).parameters)[: len(leading)] == leading, name


def test_torch_names():
    x, seen = torch.ones(4, requires_grad=True), []
    x.register_hook(lambda _: seen.append(upstream.in_backward()))
    x.sum().backward()
    assert seen == [True] and not upstream.in_backward()
    y = torch.ones(4)
    assert upstream.view_base(y[1:]) is y and upstream.version(y.add_(1)) == 1
    assert upstream.tree_map_only(int, str, {"a": [1]}) == {"a": ["1"]} and upstream.tree_leaves({"a": [1]}) == [1]
    assert upstream.unflatten_state_dict({"a.b": 1}, {"a.b": ("a", "b")}) == {"a": {"b": 1}}
    with upstream.plain_tensor_functions(), upstream.flex_compile_settings():
        assert kernels.FLEX_BLOCK == torch.nn.attention.flex_attention._DEFAULT_SPARSE_BLOCK_SIZE


def test_module_internals():
    module, x = torch.nn.Identity(), torch.ones(1)
    module.register_forward_hook(lambda _, __, out: out + 1)
    with upstream.calls_replaced(module, lambda x: 5):
        assert module(x) == 5 and upstream.call_with_hooks(module, x) == 2
    with upstream.hooks_filtered(module, upstream.forward_hooks(module), lambda _: False):
        assert module(x) == 1
    with upstream.buffers_copied(norm := torch.nn.BatchNorm1d(1)):
        norm(torch.ones(2, 1))
    assert norm.running_mean == 0 and upstream.uncompiled(torch.compile(norm)) is norm
    wrapped = checkpoint_wrapper(torch.nn.Linear(1, 1))
    assert "checkpoint_fn" in vars(wrapped)
    assert upstream.plain_name(next(torch.compile(torch.nn.Sequential(wrapped)).named_parameters())[0]) == "0.weight"


def test_transformers_internals():
    model = FAMILIES["llava"].build()
    with upstream.attention_replaced(model.config, "other"):
        assert (upstream.attention_of(model.config), upstream.attention_of(model.config.vision_config)) == (
            "other",
            "sdpa",
        )
    with upstream.loss_function_replaced(model, print):
        assert model.loss_function is print and not upstream.has_standard_loss(model)
    assert upstream.has_standard_loss(model)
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
    upstream.set_sizes(parallelism, dp_shard=3)
    assert parallelism.dp_shard_size == parallelism.total_size == 3
    assert "_cp_context" in inspect.getsource(Accelerator._prepare_cp)


@on_ranks(2)
def test_fsdp_internals():
    model, seen = FAMILIES["llama"].build(), []
    make_trainer(model, [text(9)]).train()
    assert any(map(upstream.is_fsdp_code, upstream.forward_hooks(model)["_forward_hooks"].values()))
    upstream.before_gradient_reduction(
        model, lambda parameters: seen.append(all(p.grad is not None for p in parameters))
    )
    model.lm_head.register_forward_pre_hook(lambda *_: seen.append(upstream.in_fsdp_forward(model)))
    model(**text(9)).loss.backward()
    assert seen[:2] == [True, True] and not upstream.in_fsdp_forward(model)
