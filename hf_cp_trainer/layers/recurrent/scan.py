"""Recurrent scans. A rank exchanges its tokens for some of the heads, and runs the model's own scan on those."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_cp_trainer.compat.python import defining_module
from hf_cp_trainer.errors import UnsupportedError, warn_once
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.heads import HeadSplit
from hf_cp_trainer.layers.recurrent.ssd import ssd_scan
from hf_cp_trainer.plan.route import Route
from hf_cp_trainer.plan.shard_plan import ShardPlan
from hf_cp_trainer.tensors import dense, linear_map, upload


@dataclass(frozen=True)
class Scan:
    """The signature of a scan function."""

    positional: tuple[str, ...]
    value: str  # the argument that the output is shaped like
    per_token: tuple[str, ...]  # [rows, tokens, heads or groups, ...]
    per_head: tuple[str, ...] = ()  # [heads, ...]
    shared: tuple[str, ...] = ()  # [rows, tokens, ...], the same for all heads
    tokens_last: bool = False  # the token axis is the last, not the second
    returns_state: bool = False
    boundaries: str | None = None  # the argument through which the fused kernel restarts at documents
    package: str | None = "mamba_ssm"  # whose kernel transformers runs, if it is installed
    ours: Callable[..., Tensor] | None = None  # for a GPU that lacks the package


_DELTA_RULE = Scan(
    ("query", "key", "value", "g", "beta"), "value", ("query", "key", "value", "g", "beta"),
    returns_state=True, boundaries="cu_seqlens", package="fla",
)  # fmt: skip
SCANS = {
    "mamba2_chunk_scan": Scan(
        ("hidden_states", "dt", "A", "B", "C"), "hidden_states", ("hidden_states", "dt", "B", "C", "z"),
        per_head=("A", "D", "dt_bias"), boundaries="seq_idx", ours=ssd_scan,
    ),
    "mamba_selective_scan": Scan(
        ("hidden_states", "dt", "A", "B", "C"), "hidden_states", ("hidden_states", "dt", "z"),
        per_head=("A", "D", "delta_bias"), shared=("B", "C"), tokens_last=True,
    ),
    "torch_chunk_gated_delta_rule": _DELTA_RULE,
    "chunk_kimi_delta_attention": _DELTA_RULE,
    "_rnn_scan": Scan(
        ("hidden_states", "recurrent_gate", "reset"), "hidden_states", ("hidden_states", "recurrent_gate"),
        shared=("reset",), returns_state=True, package=None,
    ),
}  # fmt: skip
_INSTALL = {"fla": "pip install '.[fast]', in the checkout", "mamba_ssm": "pip install --no-build-isolation mamba-ssm"}
_RESTARTS: dict[tuple[Any, str], bool] = {}  # whether a function, on a kind of device, can scan all documents at once


def run_scan(scan: Scan, context: ShardContext, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(scan.positional, args, strict=False)) | kwargs
    known = (*scan.per_token, *scan.per_head, *scan.shared)
    unused = (*context.passed_keys, "position_ids", "input_ids")
    unknown = [name for name, x in given.items() if isinstance(x, Tensor) and name not in (*known, *unused)]
    if unknown or len(args) > len(scan.positional):
        raise UnsupportedError(
            f"A recurrent layer gives its scan {unknown or 'more arguments'}, which context parallelism cannot split "
            "by heads. Train this model with `transformers.Trainer`."
        )

    if context.probing:
        return (given[scan.value], None) if scan.returns_state else given[scan.value]
    function = _fastest(scan, context, original, given)

    def call(changes: Mapping[str, Any]) -> Tensor:
        arguments = given | dict(changes)
        positional = [arguments.pop(name) for name in scan.positional[: len(args)]]
        out = (
            original(*positional, **arguments) if function is original else function(context, *positional, **arguments)
        )
        return out[0] if scan.returns_state else out

    takes_boundaries = _RESTARTS.get((function, context.device.type))
    if context.plan.layout.cp_size == 1 and not context.plan.segments.is_packed and not takes_boundaries:
        out = call({})
    else:
        tensors = {name: given[name] for name in known if given.get(name) is not None}
        out = _split(scan, context, function, tensors, call)
    return (out, None) if scan.returns_state else out


def _fastest(scan: Scan, context: ShardContext, original: Callable[..., Any], given: Mapping[str, Any]) -> Callable:
    """Choose between the model's function and ours, and say what runs."""
    if scan.package in sys.modules and context.device.type != "cpu":
        context.kernels["scans"].add(scan.package)
        return original
    is_stock = defining_module(original).startswith("transformers.")
    is_plain = is_stock and given.get("z") is None and not given.get("return_final_states")
    if scan.ours and context.fuses and is_plain and given[scan.value].dtype == torch.bfloat16:
        context.kernels["scans"].add("fused products")
        return scan.ours
    context.kernels["scans"].add("PyTorch")
    if context.fuses and scan.package:
        warn_once(
            f"The recurrent layers run transformers' slow PyTorch scan. For a fused one: {_INSTALL[scan.package]}"
        )
    return original


def _split(
    scan: Scan,
    context: ShardContext,
    function: Any,
    tensors: dict[str, Tensor],
    call: Callable[[Mapping[str, Any]], Tensor],
) -> Tensor:
    def tokens_second(x: Tensor) -> Tensor:
        return x.movedim(-1, 1) if scan.tokens_last else x

    def as_given(x: Tensor) -> Tensor:
        return x.movedim(1, -1) if scan.tokens_last else x

    layout, cp = context.plan.layout, context.cp
    heads = tokens_second(tensors[scan.value]).shape[2]
    split = HeadSplit(heads, cp.size)
    route = context.once("scan", partial(_route_to_heads, context.plan))
    to_heads = partial(_send_to_heads, route)
    to_tokens = partial(_send_to_tokens, route, cp.size)
    sizes = context.plan.padded_segment_lengths
    parameters = {name: split.spread(tensors.pop(name)[None])[cp.rank, 0] for name in scan.per_head if name in tensors}
    lines = {}  # [1, all rows' tokens, this rank's heads, ...]
    for name, x in tensors.items():
        x = tokens_second(x).flatten(0, 1)
        if name in scan.shared:
            lines[name] = linear_map(x.expand(cp.size, *x.shape), to_heads, to_tokens)[None]
        else:
            lines[name] = linear_map(split.spread(x), to_heads, to_tokens)[None]

    def run(parts: Mapping[str, Tensor], **more: Tensor) -> Tensor:
        return tokens_second(call({name: as_given(x) for name, x in parts.items()} | parameters | more))

    def fused(parts: Mapping[str, Tensor]) -> Tensor:
        return run(parts, **_boundaries(scan, context, sizes))

    key = (function, cp.device.type)
    if context.plan.segments.is_packed and scan.boundaries and key not in _RESTARTS:
        _RESTARTS[key] = _restarts(scan, lines, sizes[0], fused)
    if _RESTARTS.get(key):  # also for a lone document, or the kernels would tune themselves again without boundaries
        out = fused(lines)
    elif not context.plan.segments.is_packed:
        out = run({name: x[0].unflatten(0, (layout.batch_size, -1)) for name, x in lines.items()})
    else:
        documents = zip(*(x.split(sizes, 1) for x in lines.values()), strict=True)
        out = torch.cat([run(dict(zip(lines, parts, strict=True))) for parts in documents], 1)
    out = linear_map(out.flatten(0, 1), to_tokens, to_heads)
    return as_given(split.collect(out, heads).unflatten(0, (layout.batch_size, -1)))


def _boundaries(scan: Scan, context: ShardContext, sizes: list[int]) -> dict[str, Tensor]:
    def make() -> Tensor:
        ids = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))[None]
        edges = torch.tensor([0, *sizes]).cumsum(0)
        return upload((ids if scan.boundaries == "seq_idx" else edges).int(), context.device)

    return {scan.boundaries: context.once(scan.boundaries, make)} if scan.boundaries else {}


@torch.no_grad()
def _restarts(
    scan: Scan, lines: Mapping[str, Tensor], edge: int, run: Callable[[Mapping[str, Tensor]], Tensor]
) -> bool:
    """Whether `run` starts afresh at token `edge`. Fused kernels do; plain PyTorch refuses boundaries or ignores them.

    Every scan is linear in its value, so a value before the edge must leave only zeros after it. The test has the real
    shapes, because kernels tune themselves on their first call.
    """
    inputs = {name: torch.full_like(x, 0.1) for name, x in lines.items()}
    inputs[scan.value].zero_()[:, edge - 1] = 1
    try:
        out = run(inputs)
    except (TypeError, ValueError):
        return False
    return bool(out[:, edge - 1].any() & ~out[:, edge:].any())


def _route_to_heads(plan: ShardPlan) -> Route:
    """The scan runs over the layout's padding too, so that the tokens need no copy on their way back."""
    return plan.to_heads(plan.cp, plan.layout.padded_slots.flatten())


def _send_to_heads(route: Route, x: Tensor) -> Tensor:
    """`[ranks, this rank's tokens, a rank's heads, ...]` to `[all tokens, this rank's heads, ...]`."""
    return route.start(dense(x).flatten(0, 1))()


def _send_to_tokens(route: Route, ranks: int, x: Tensor) -> Tensor:
    """The reverse. In the result's memory, a token's heads lie together."""
    arrived = route.start_adjoint(x)().unflatten(0, (ranks, -1))
    return dense(arrived.transpose(0, 1)).transpose(0, 1)
