"""Every private name of torch, Accelerate, transformers and Liger that this package uses.

`tests/test_upstream.py` fails when one of them changes, or `tests/test_losses.py` for Liger's.
"""

import atexit
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib.metadata import PackageNotFoundError
from importlib.metadata import version as _release
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.fsdp
import transformers.trainer
from accelerate import Accelerator, PartialState
from accelerate.utils import DistributedType
from packaging.specifiers import SpecifierSet
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper
from torch.distributed.checkpoint import _nested_dict
from torch.distributed.fsdp import FSDPModule
from torch.nn import functional as F
from torch.utils import _pytree
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
unflatten_state_dict = _nested_dict.unflatten_state_dict
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

# The kernels behind `scaled_dot_product_attention`. Unlike it, they return and accept the log-sum-exp.
cudnn_forward = torch.ops.aten._scaled_dot_product_cudnn_attention
cudnn_backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward
flash_forward = torch.ops.aten._flash_attention_forward
flash_backward = torch.ops.aten._flash_attention_backward
cpu_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an instance's or a Python module's attribute for a while."""
    namespace, missing = vars(owner), object()
    before = namespace.get(name, missing)
    namespace[name] = value
    try:
        yield
    finally:
        if before is missing:
            namespace.pop(name, None)
        else:
            namespace[name] = before


# torch


def rng_forked(device: torch.device) -> Any:
    """A context that restores the host's and this device's generators. Torch versions name "no device" differently."""
    return (
        torch.random.fork_rng([]) if device.type == "cpu" else torch.random.fork_rng([device], device_type=device.type)
    )


@cache
def wait_for_gloo_at_exit() -> None:
    """Give gloo's threads time to free the last collective's tensors, which needs the interpreter's lock.

    A thread that asks for it once Python is shutting down aborts the process. Nothing can join these threads, and
    `destroy_process_group` does not end them while a mesh holds the group.
    """
    atexit.register(time.sleep, 0.2)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def version(tensor: Tensor) -> int:
    """A counter that in-place changes advance."""
    return tensor._version


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def plain_tensor_functions() -> Any:
    """A context in which tensor subclasses act as plain tensors."""
    return torch._C.DisableTorchFunctionSubclass()


def flex_compile_settings() -> Any:
    """A context in which floats compile as constants, and many head shapes never cause a fall back to eager."""
    return torch._dynamo.config.patch(specialize_float=True, recompile_limit=256)


def calls_replaced(module: nn.Module, function: Callable[..., Any]) -> Any:
    """A context in which `module(...)` runs `function` and none of the module's hooks."""
    return patched(module, "_call_impl", function)


def call_with_hooks(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call the module itself, even inside `calls_replaced`."""
    return nn.Module._call_impl(module, *args, **kwargs)


def forward_hooks(module: nn.Module) -> dict[str, dict[int, Callable]]:
    return {name: getattr(module, name) for name in ("_forward_pre_hooks", "_forward_hooks")}


@contextmanager
def hooks_filtered(module: nn.Module, every: dict[str, dict], keep: Callable[[Callable], bool]) -> Iterator[None]:
    """Of `every` hook that `forward_hooks` found, run only those that pass `keep`."""
    with ExitStack() as stack:
        for name, hooks in every.items():
            kept = type(hooks)(pair for pair in hooks.items() if keep(pair[1]))
            stack.enter_context(patched(module, name, kept))
            stack.callback(hooks.update, kept)  # transformers adds its output hooks in the first call that needs them
        yield


def origin(function: Callable) -> str:
    """The name of the Python module that defines a function."""
    return origin(function.func) if isinstance(function, partial) else getattr(function, "__module__", None) or ""


def is_fsdp_code(function: Callable) -> bool:
    return origin(function).startswith("torch.distributed.fsdp")


def buffers_copied(module: nn.Module) -> Any:
    """A context after which the module's own buffers are as they were."""
    return patched(module, "_buffers", tree_map_only(Tensor, Tensor.clone, dict(module._buffers)))


def uncompiled(model: nn.Module) -> nn.Module:
    return model._orig_mod if isinstance(model, torch._dynamo.OptimizedModule) else model


@contextmanager
def checkpoints_bound(modules: Iterable[nn.Module], bind: Callable[[Callable], Callable]) -> Iterator[None]:
    """Make both kinds of activation checkpointing run, and later recompute, `bind(function)` for `function`."""

    def run(checkpoint: Callable, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(bind(function), *args, **kwargs)

    with ExitStack() as stack:
        for module in modules:
            for name in ("_gradient_checkpointing_func", "checkpoint_fn"):
                if name in vars(module):
                    bound = torch.compiler.disable(partial(run, vars(module)[name]))
                    stack.enter_context(patched(module, name, bound))
        yield


def plain_name(name: str) -> str:
    """A parameter's name without the wrappers of checkpointing and compilation."""
    return name.replace("_checkpoint_wrapped_module.", "").replace("_orig_mod.", "")


def preserve_checkpoint_rng(model: nn.Module) -> None:
    """Accelerate's checkpoint wrappers draw new dropout masks when they recompute, which gives wrong gradients."""
    for module in model.modules():
        if isinstance(module, CheckpointWrapper):
            module.checkpoint_fn = partial(module.checkpoint_fn, preserve_rng_state=True)


# FSDP2


@contextmanager
def only_fsdp_units(allowed: Callable[[nn.Module], bool]) -> Iterator[None]:
    """Make Accelerate skip the FSDP units that are not `allowed`. Their parameters join the enclosing unit."""
    fully_shard = torch.distributed.fsdp.fully_shard

    def filtered(target: Any, **kwargs: Any) -> Any:
        if isinstance(target, list):
            target = [module for module in target if allowed(module)]
            return fully_shard(target, **kwargs) if target else None
        return fully_shard(target, **kwargs) if allowed(target) else target

    with patched(torch.distributed.fsdp, "fully_shard", filtered):
        yield


def before_gradient_reduction(unit: FSDPModule, hook: Callable[[list[nn.Parameter]], None]) -> None:
    """Call `hook` with the unit's trainable, unsharded parameters just before FSDP2 reduces their gradients."""
    group = unit._get_fsdp_state()._fsdp_param_group
    if group is None:
        return
    reduce = group.post_backward

    def hooked(*args: Any) -> None:
        parameters = [getattr(parameter, "_unsharded_param", None) for parameter in group.fsdp_params]
        hook([parameter for parameter in parameters if parameter is not None and parameter.requires_grad])
        reduce(*args)

    group.post_backward = hooked  # type: ignore[method-assign]


def in_fsdp_forward(root: FSDPModule) -> bool:
    return root._get_fsdp_state()._state_ctx.iter_forward_root is not None


def recover_fsdp(model: nn.Module) -> None:
    """After an exception, forget the unfinished pass, so that the model can be called again."""
    if isinstance(model, FSDPModule) and model._get_fsdp_state()._is_root:
        if hasattr(model, "reset_iter_state"):
            model.reset_iter_state()
            return
        context = model._get_fsdp_state()._state_ctx
        context.iter_forward_root = None
        for state in context.all_states:
            state._modules_to_run_forward.clear()


# Accelerate


@contextmanager
def fsdp_allowed_on_cpu(wanted: bool) -> Iterator[None]:
    """Accelerate turns FSDP off for CPU ranks, though FSDP2 works over gloo. Hide that they are CPU ranks."""
    state = PartialState._shared_state
    disguise = wanted and state.get("distributed_type") == DistributedType.MULTI_CPU
    if disguise:
        state["distributed_type"] = DistributedType.MULTI_GPU
    try:
        yield
    finally:
        if disguise and state["distributed_type"] == DistributedType.MULTI_GPU:
            state["distributed_type"] = DistributedType.MULTI_CPU


def disarm_stock_context_parallel(accelerator: Accelerator) -> None:
    """Set up `maybe_context_parallel`, but keep Accelerate from refusing the model or making its towers causal."""
    accelerator._prepare_cp()
    accelerator._prepare_cp = lambda *objects: objects


@contextmanager
def sharded_buffers(accelerator: Accelerator, buffers: list[Tensor], dims: list[int]) -> Iterator[None]:
    """Enter `maybe_context_parallel`, which cuts `buffers` in place, without its process-wide SDPA replacement."""
    sdpa = F.scaled_dot_product_attention
    context = accelerator.maybe_context_parallel(buffers=buffers, buffer_seq_dims=dims, no_restore_buffers=set(buffers))
    context.__enter__()
    try:
        with patched(F, "scaled_dot_product_attention", sdpa):
            yield
    finally:
        context.__exit__(None, None, None)  # torch 2.11 restores nothing if it is shown an exception


def add_mesh(accelerator: Accelerator, parallelism: Any) -> None:
    """Give a built accelerator a mesh. Built with one that has a CP axis, it would insist on doing the sharding."""
    accelerator.state.parallelism_config = parallelism
    accelerator.state.device_mesh = parallelism.get_device_mesh(accelerator.device.type)


def set_sizes(parallelism: Any, **sizes: int) -> None:
    for axis, size in sizes.items():
        parallelism._set_size(axis, size)


# transformers


def attention_of(config: Any) -> str | None:
    return getattr(config, "_attn_implementation", None)


def attention_replaced(config: Any, name: str) -> Any:
    """A context in which this config, and none of its sub-configs, names another attention function."""
    return patched(config, "_attn_implementation_internal", name)


def use_cpu_ranks(args: Any) -> None:
    """Set up `TrainingArguments` again, as if it had been given `use_cpu=True`."""
    args.use_cpu = True
    vars(args).pop("_setup_devices", None)
    _ = args.device


def steps_counted_over(rows: int) -> Any:
    """A context in which evaluation reports a step for each `rows` rows. It assumes that no two ranks share one."""
    report = transformers.trainer_utils.speed_metrics

    def speed_metrics(*args: Any, num_samples: int, num_steps: int, **kwargs: Any) -> Any:
        return report(*args, num_samples=num_samples, num_steps=-(-num_samples // rows), **kwargs)

    return patched(transformers.trainer, "speed_metrics", speed_metrics)


def unsum_replicated_gradients(model: nn.Module, ranks: int) -> None:
    """Tensor parallelism sums some gradients over its ranks after each backward, earlier micro-batches' included."""
    for parameter in model.parameters():
        hooks = (parameter._post_accumulate_grad_hooks or {}).values()
        if parameter.grad is not None and any(getattr(hook, "__name__", "") == "_all_reduce_grad" for hook in hooks):
            parameter.grad /= ranks


def named_as_unsharded(model: nn.Module) -> Any:
    """FSDP2 renames the model's class, and label smoothing then takes it for one whose labels need no shift."""
    return patched(model, "_get_name", lambda: type(model).__name__.removeprefix("FSDP"))


def shifts_labels(model: nn.Module) -> bool:
    return LOSS_MAPPING.get(getattr(model, "loss_type", None) or "", ForCausalLMLoss) is ForCausalLMLoss


def has_standard_loss(model: nn.Module) -> bool:
    """Whether `model.loss_function` is next-token cross-entropy. Reading that property would log a warning."""
    return shifts_labels(model) and vars(model).get("_loss_function", ForCausalLMLoss) is ForCausalLMLoss


def loss_function_replaced(model: nn.Module, function: Callable[..., Tensor]) -> Any:
    return patched(model, "_loss_function", function)


# Optional packages


def is_installed(package: str, releases: str) -> bool:
    """Whether it is there in one of the releases whose inner functions we know."""
    try:
        return SpecifierSet(releases).contains(_release(package), prereleases=True)
    except PackageNotFoundError:
        return False


def liger_cross_entropy(logits: Tensor, targets: Tensor, ignore: int) -> Tensor:
    """Return the summed loss in fp32, and overwrite the logits with its gradient."""
    from liger_kernel.ops.cross_entropy import cross_entropy_forward

    return cross_entropy_forward(
        logits.detach().requires_grad_(), targets, weight=None, ignore_index=ignore, lse_square_scale=0.0,
        label_smoothing=0.0, reduction="sum", softcap=None, return_z_loss=False, loss_dtype=torch.float32,
    )[0]  # fmt: skip
