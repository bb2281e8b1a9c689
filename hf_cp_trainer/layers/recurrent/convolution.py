"""Short causal convolutions. Each chunk of a sequence needs only a halo: the few tokens before it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from hf_cp_trainer.compat.python import defining_module
from hf_cp_trainer.errors import USE_TRAINER, UnsupportedError
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.fast.fusion import maybe_fused
from hf_cp_trainer.layers.fast.guards import are_plain_tensors
from hf_cp_trainer.plan.shard_plan import ShardPlan
from hf_cp_trainer.tensors import upload

PROBE_TOLERANCE = 0.03  # relative; it allows for 16-bit rounding


def convolve(
    context: ShardContext,
    original: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **kwargs: Any,
) -> Tensor:
    """Replace the model's `causal_conv1d_fn`, a depthwise convolution and an activation.

    Args:
        context: The call of the decoder.
        original: The model's function.
        x: `[batch, channels, local_length]`. In memory a token's channels are adjacent, and so they are in the result.
        weight: `[channels, kernel size]`.
        bias: `[channels]`.
        activation: Its name in transformers.
    """
    plan = context.plan
    layout = plan.layout
    dilation = kwargs.get("dilation", 1)
    halo_size = (weight.shape[-1] - 1) * dilation
    act_fn = context.once(("activation", activation), lambda: ACT2FN[activation or "linear"])
    run_original = partial(original, weight=weight, bias=bias, activation=activation, **kwargs)
    if context.probing:
        if not defining_module(original).startswith("transformers."):
            run_ours = partial(_convolve_with_halo, weight=weight, bias=bias, act_fn=act_fn, dilation=dilation)
            _check_same_result(run_original, run_ours, x, halo_size)
        return x * weight[:, -1:].to(x.dtype)  # each token alone
    has_full_documents = layout.cp_size == 1 and not plan.segments.is_packed
    if halo_size == 0 or (has_full_documents and not context.fuses):
        return run_original(x)

    context.kernels["convolutions"].add("fused" if context.fuses else "PyTorch")
    tokens = x.transpose(1, 2)
    chunks = layout.split_into_chunks(tokens)
    offsets = layout.split_into_chunks(plan.local_offsets)
    halos = plan.halo(halo_size)(tokens.flatten(0, 1)).unflatten(0, (-1, halo_size)).contiguous()
    inputs = (chunks, halos, offsets, weight, bias)
    if context.runs_triton and activation in ("silu", "swish") and dilation == 1 and are_plain_tensors(x, weight):
        from hf_cp_trainer.layers.recurrent.convolution_kernel import convolve_with_silu

        out = convolve_with_silu(*inputs)
    else:
        out = maybe_fused(context, _convolve_with_halo, (1, None, 1), *inputs, act_fn, dilation)
    if plan.tree is not None:
        run = partial(_convolve_with_halo, weight=weight, bias=bias, act_fn=act_fn, dilation=dilation)
        out = _continue_from_parents(plan, tokens[0], out.flatten(0, 1), halo_size, run)
    return out.view(layout.batch_size, layout.local_length, -1).transpose(1, 2)


def _continue_from_parents(
    plan: ShardPlan, x: Tensor, out: Tensor, halo_size: int, run: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> Tensor:
    """Correct the first tokens of each branch, which were convolved as if they began a document.

    Args:
        plan: That of a prefix tree.
        x: The `[local tokens, channels]` input.
        out: The output so far, in the same shape.
        halo_size: How far the convolution looks back.
        run: `_convolve_with_halo` with the layer's weights. Each of those tokens is a chunk for it.
    """
    host_tokens, counts, route = plan.branch_halos(halo_size)
    tokens = upload(host_tokens, x.device)
    halos = route(x).unflatten(0, (len(tokens), halo_size))
    corrected = run(x.index_select(0, tokens)[:, None], halos, upload(counts, x.device)[:, None])
    return out.index_copy(0, tokens, corrected[:, 0])


def is_causal_convolution(module: nn.Module) -> bool:
    """Whether it is a depthwise `Conv1d`, padded so that its first outputs are causal. Its caller drops the others."""
    if type(module) is not nn.Conv1d:
        return False
    is_depthwise = module.groups == module.in_channels == module.out_channels
    is_plain = module.stride == module.dilation == (1,) and module.padding_mode == "zeros"
    halo_size = module.kernel_size[0] - 1
    return is_depthwise and is_plain and halo_size > 0 and module.padding == (halo_size,)


def convolve_as_module(module: nn.Conv1d, context: ShardContext, original: Callable[..., Tensor], x: Tensor) -> Tensor:
    """Replace the `forward` of such a `Conv1d`. It returns only the causal outputs."""

    def run_original(x: Tensor, **_: object) -> Tensor:
        return original(x)[..., : x.shape[-1]]

    return convolve(context, run_original, x, module.weight[:, 0], module.bias)


def _convolve_with_halo(
    x: Tensor,
    halo: Tensor,
    offsets: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    act_fn: Callable[..., Tensor],
    dilation: int,
) -> Tensor:
    """Convolve `[chunks, chunk_length, channels]`, where each chunk follows its `[halo size, channels]` halo.

    `offsets` has each token's distance from the start of its document. Before that start, a token sees zeros.
    """
    extended = torch.cat([halo, x], 1)
    total = 0 if bias is None else bias.float()
    for tap in range(weight.shape[1]):
        start = tap * dilation
        distance = halo.shape[1] - start
        earlier = extended[:, start : start + x.shape[1]].where(offsets[..., None] >= distance, 0)
        total = total + earlier.float() * weight[:, tap].float()
    return act_fn(total).to(x.dtype)


def _check_same_result(
    run_original: Callable[..., Tensor], run_ours: Callable[..., Tensor], x: Tensor, halo_size: int
) -> None:
    """Raise unless both convolve alike. Code outside transformers might compute something else under the same name."""
    batch_size, channels, length = x.shape
    tokens = torch.arange(x.numel(), device=x.device).sin().to(x.dtype).view(batch_size, length, channels)
    offsets = torch.arange(length, device=x.device)
    expected = run_original(tokens.mT).mT.float()
    actual = run_ours(tokens, tokens.new_zeros(batch_size, halo_size, channels), offsets).float()
    if expected.shape != actual.shape or (expected - actual).norm() > PROBE_TOLERANCE * expected.norm():
        raise UnsupportedError(f"The model's `causal_conv1d_fn` is not a plain causal convolution. {USE_TRAINER}")
