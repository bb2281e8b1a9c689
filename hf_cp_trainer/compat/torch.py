"""Private names of torch, and workarounds for its faults."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._functorch import config as functorch_config
from torch.distributed.checkpoint import _nested_dict
from torch.distributed.tensor.experimental._context_parallel import _attention
from torch.nn import functional as F
from torch.utils import _python_dispatch, _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from hf_cp_trainer.compat.python import patched

Subclass = TypeVar("Subclass", bound=Tensor)
Context: TypeAlias = AbstractContextManager[object]

TreeSpec: TypeAlias = _pytree.TreeSpec
tree_flatten = _pytree.tree_flatten
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only
Store: TypeAlias = torch._C._distributed_c10d.Store
Operator: TypeAlias = torch._ops.OpOverload  # an ATen operator, as `__torch_dispatch__` gets it
no_torch_function: Any = torch._C._disabled_torch_function_impl
BatchNorm = nn.modules.batchnorm._BatchNorm  # the base of every kind
unflatten_state_dict = _nested_dict.unflatten_state_dict
all_gather_flat = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_flat = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

# The kernels behind `scaled_dot_product_attention`. Unlike it, they return and accept the log-sum-exp.
cudnn_forward = torch.ops.aten._scaled_dot_product_cudnn_attention
cudnn_backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward
flash_forward = torch.ops.aten._flash_attention_forward
flash_backward = torch.ops.aten._flash_attention_backward
cpu_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def rng_forked(device: torch.device) -> Context:
    """Return a context that restores the host's and this device's generators when it ends."""
    if device.type == "cpu":  # releases of torch differ in the `device_type` that they accept for the host
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)


def in_backward() -> bool:
    """Whether autograd is running a backward pass, which includes a checkpoint's recomputation."""
    return backward_id() != -1


def backward_id() -> int:
    """Return a number that differs for each backward pass, also for one that runs inside another."""
    return torch._C._current_graph_task_id()


def saving_hook() -> Callable[..., Any] | None:
    """Return the active pack hook for saved tensors. Each run of a checkpoint has its own."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks[0] if hooks else None


@contextmanager
def without_saving_hooks() -> Iterator[None]:
    """Take all hooks for saved tensors off until the block ends. `torch.func.vjp` refuses to run under any."""
    with ExitStack() as stack:
        while hooks := torch._C._autograd._top_saved_tensors_default_hooks(True):
            torch._C._autograd._pop_saved_tensors_default_hooks()
            stack.callback(torch._C._autograd._push_saved_tensors_default_hooks, *hooks)
        yield


def in_selective_checkpoint() -> bool:
    """Whether a selective checkpoint is running. It matches its two runs' operations by counting them."""
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes)


def unseen_by_selective_checkpoint() -> Context:
    """Return a context whose operations a selective checkpoint does not count."""
    return _python_dispatch._disable_current_modes() if in_selective_checkpoint() else nullcontext()


def backward_keeps_graph() -> bool:
    """Whether the running backward pass has `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def tensor_version(tensor: Tensor) -> int:
    """Return the counter that each in-place change advances."""
    return tensor._version


def scaled_mm(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, dtype: torch.dtype, fast_accumulation: bool
) -> Tensor:
    """Return `(a * a_scales) @ (b * b_scales)`, for a row-major and a column-major matrix in FP8."""
    return torch._scaled_mm(a, b, a_scales, b_scales, out_dtype=dtype, use_fast_accum=fast_accumulation)


def multiply_all(tensors: list[Tensor], factor: Tensor) -> None:
    """Multiply the tensors in place, with one kernel."""
    torch._foreach_mul_(tensors, factor)


def view_base(tensor: Tensor) -> Tensor | None:
    """Return the tensor of which this one is a view, if it is one."""
    return tensor._base


def plain_tensor_functions() -> Context:
    """Return a context in which tensor subclasses act as plain tensors."""
    return torch._C.DisableTorchFunctionSubclass()


def opaque_subclass(x: Tensor, kind: type[Subclass]) -> Subclass:
    """Return `x` as a tensor of this class that is no view, and that `torch.compile` does not trace."""
    torch._dynamo.config.nontraceable_tensor_subclasses.add(kind)
    return Tensor._make_subclass(kind, x)


def shared_memory_bytes(device: torch.device) -> int:
    """Return the most shared memory that a thread block can have. Only NVIDIA's GPUs give more on request."""
    card: Any = torch.cuda.get_device_properties(device)
    return card.shared_memory_per_block if torch.version.hip else card.shared_memory_per_block_optin


def flex_compile_settings() -> Context:
    """Return a context in which floats compile as constants, and many shapes never cause a fallback to eager."""
    return torch._dynamo.config.patch(specialize_float=True, recompile_limit=256)


def with_fusion_settings(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give a compiled function the settings of `flex_compile_settings`, and three more.

    It runs uncompiled where compiling fails, as it does with no C compiler.
    It may call `autograd.grad`, which is then compiled with it.
    Its backward expects gradients in the layout of the outputs. Older torch would copy them to be contiguous.
    """
    tracing = torch._dynamo.config.patch(
        specialize_float=True, recompile_limit=256, suppress_errors=True, trace_autograd_ops=True
    )
    return tracing(functorch_config.patch(guess_tangent_strides_as_outputs=True)(function))  # type: ignore[attr-defined]


def compiling_fast_exponentials() -> Context:
    """Return a context in which kernels are compiled with the GPU's approximate `exp`. It errs far less than bf16."""
    from torch._inductor import config

    return config.patch(use_fast_math=True)


def set_allocator_settings(settings: str) -> None:
    """Apply what `PYTORCH_ALLOC_CONF` would say to the memory that is allocated from now on."""
    torch._C._accelerator_setAllocatorSettings(settings)


def is_cast_of(result: Tensor, leaf: Tensor) -> bool:
    """Whether autograd has recorded nothing between the two but one change of the dtype."""
    node = result.grad_fn
    if node is None or node.name() != "ToCopyBackward0" or result.device != leaf.device:
        return False
    return getattr(node.next_functions[0][0], "variable", None) is leaf


def mark_dynamic(x: Tensor, axis: int) -> None:
    """Ask `torch.compile` for a symbolic size. A size that the function fixes is still a constant."""
    torch._dynamo.maybe_mark_dynamic(x, axis)


def parameters_replaced(module: nn.Module, values: dict[str, Tensor]) -> Context:
    """Return a context in which the module has these tensors in place of its parameters of the same names."""
    return patched(module, "_parameters", module._parameters | values) if values else nullcontext()


def has_hooks(module: nn.Module) -> bool:
    """Whether the module itself has a forward or a backward hook."""
    return any((*forward_hooks(module).values(), module._backward_hooks, module._backward_pre_hooks))


def calls_replaced(module: nn.Module, function: Callable[..., object]) -> Context:
    """Return a context in which `module(...)` runs `function` and none of the module's hooks."""
    return patched(module, "_call_impl", function)


def call_with_hooks(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call the module itself, even inside `calls_replaced`."""
    return nn.Module._call_impl(module, *args, **kwargs)


def backward_hooks(module: nn.Module) -> list[Callable[..., object]]:
    """Return a module's backward hooks and backward pre-hooks."""
    return [*module._backward_hooks.values(), *module._backward_pre_hooks.values()]


def forward_hooks(module: nn.Module) -> dict[str, dict[int, Callable]]:
    """Return the module's live tables of forward hooks and pre-hooks, by their attributes' names."""
    return {name: getattr(module, name) for name in ("_forward_pre_hooks", "_forward_hooks")}


@contextmanager
def hooks_filtered(module: nn.Module, every: dict[str, dict], keep: Callable[[Callable], bool]) -> Iterator[None]:
    """Run only the forward hooks that pass `keep`. `every` is the result of `forward_hooks`."""
    with ExitStack() as stack:
        for name, hooks in every.items():
            kept = type(hooks)(pair for pair in hooks.items() if keep(pair[1]))
            stack.enter_context(patched(module, name, kept))
            stack.callback(hooks.update, kept)  # transformers adds its output hooks in the first call that needs them
        yield


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """Return the module's attributes, without the tables of its parameters, buffers and children."""
    return {name: x for name, x in vars(module).items() if name not in ("_parameters", "_buffers", "_modules")}


def gradient_hooks(x: Tensor) -> dict[int, Callable]:
    """Return the live table of the hooks that `x.register_hook` was given."""
    return {} if x._backward_hooks is None else x._backward_hooks


def share_gradient_hooks(old: Tensor, new: Tensor) -> None:
    """Make `new` run the hooks of `old`, whose handles still remove them."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if getattr(old, name):
            setattr(new, name, getattr(old, name))


def buffers_copied(module: nn.Module) -> Context:
    """Return a context after which the module's own buffers are as they were."""
    return patched(module, "_buffers", tree_map_only(Tensor, Tensor.clone, dict(module._buffers)))


def uncompiled(model: nn.Module) -> nn.Module:
    """Return the model inside the wrapper of `torch.compile`, or else the model."""
    return model._orig_mod if isinstance(model, torch._dynamo.OptimizedModule) else model


@contextmanager
def checkpoints_wrapped(modules: Iterable[nn.Module], around: Callable[..., Any]) -> Iterator[None]:
    """Make both kinds of activation checkpointing call `around(module, checkpoint, function, *args, **kwargs)`.

    The kinds are transformers' and torch's wrapper. Both become non-reentrant.
    A reentrant checkpoint loses the gradient of what layers pass on the side, such as shared keys.
    """
    with ExitStack() as stack:
        for module in modules:
            for name in vars(module).keys() & {"_gradient_checkpointing_func", "checkpoint_fn"}:
                checkpoint = vars(module)[name]
                if getattr(checkpoint, "keywords", {}).get("use_reentrant"):
                    checkpoint = partial(checkpoint, use_reentrant=False)
                stack.enter_context(patched(module, name, torch.compiler.disable(partial(around, module, checkpoint))))
        yield


def is_checkpointed(module: nn.Module) -> bool:
    """Whether torch's wrapper or transformers' own flag recomputes this module in backward."""
    is_wrapper = "checkpoint_fn" in vars(module)
    return is_wrapper or (module.training and vars(module).get("gradient_checkpointing", False))


def plain_name(name: str) -> str:
    """Return a parameter's name without the wrappers of checkpointing and compilation."""
    return name.replace("_checkpoint_wrapped_module.", "").replace("_orig_mod.", "")


@contextmanager
def buffers_sharded(context_parallel: Callable[..., Any], buffers: list[Tensor], dims: list[int]) -> Iterator[None]:
    """Enter torch's `context_parallel`, which shards `buffers` in place, without its process-wide SDPA replacement."""
    sdpa = F.scaled_dot_product_attention
    context = context_parallel(buffers=buffers, buffer_seq_dims=dims, no_restore_buffers=set(buffers))
    context.__enter__()
    replacement = F.scaled_dot_product_attention
    try:
        with patched(F, "scaled_dot_product_attention", sdpa):
            yield
    finally:
        context.__exit__(None, None, None)  # torch 2.11 restores nothing if it is shown an exception
        _attention._replaced_functions.pop(replacement, None)  # torch would keep each step's for ever


def job_store() -> Store | None:
    """Return the key-value store through which the ranks found each other, or `None` if it is local to this process."""
    store = inner = dist.distributed_c10d._get_default_store()
    while isinstance(inner, dist.PrefixStore):
        inner = inner.underlying_store
    return None if isinstance(inner, dist.HashStore) else store


def groups_timing_out_after(timeout: timedelta | None) -> Context:
    """Return a context in which new process groups get this timeout. A device mesh gives its groups torch's default."""
    if timeout is None:
        return nullcontext()
    return patched(dist.distributed_c10d, "_get_default_timeout", lambda _: timeout)


def set_default_groups_timeout(timeout: timedelta) -> None:
    (getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout)(timeout)  # public in newer torch


def autograd_functions_wrapped(around: Callable[..., Any]) -> Context:
    """Call `around(kind, apply, args, kwargs)` for `kind.apply(...)`, which tensor subclasses cannot intercept."""
    stock = vars(torch.autograd.Function)["apply"]

    def apply(kind: type, *args: Any, **kwargs: Any) -> Any:
        return around(kind, stock.__get__(None, kind), args, kwargs)

    return patched(torch.autograd.Function, "apply", classmethod(apply))


def hollow_tensor(
    kind: type[Subclass], shape: Sequence[int], dtype: torch.dtype, device: torch.device, **layout: Any
) -> Subclass:
    """Return a tensor that has no memory, of a class with `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device, **layout)


def written_arguments(operator: Operator, args: tuple[object, ...], kwargs: dict[str, object]) -> list[object]:
    """Return the arguments that an ATen operator changes in place."""
    written = []
    for place, argument in enumerate(operator._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            written.append(args[place] if place < len(args) else kwargs.get(argument.name))
    return tree_leaves(written)


def random_state(device: torch.device) -> Tensor:
    """Return the state of torch's global generator for this device."""
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


@contextmanager
def replayed(state: Tensor, device: torch.device) -> Iterator[None]:
    """Inside the block, draw again what was drawn after `random_state` returned this state."""
    with rng_forked(device):
        module = torch if device.type == "cpu" else torch.get_device_module(device)
        module.set_rng_state(state)
        yield
