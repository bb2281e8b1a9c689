"""Recurrent scans. A rank exchanges its tokens for some of the heads, and runs the model's own scan on those."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_cp_trainer.compat.python import defining_module
from hf_cp_trainer.errors import USE_TRAINER, UnsupportedError, warn_once
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.heads import HeadSplit
from hf_cp_trainer.layers.patch import Function
from hf_cp_trainer.layers.recurrent.signatures import Scan
from hf_cp_trainer.layers.recurrent.tree import ScanCall, ScanResult, TreeScan
from hf_cp_trainer.model.introspection import parameters
from hf_cp_trainer.plan.batch import Inputs
from hf_cp_trainer.plan.route import Route
from hf_cp_trainer.plan.shard_plan import ShardPlan
from hf_cp_trainer.tensors import dense, linear_map, upload

INSTALL_COMMANDS = {
    "fla": "pip install '.[fast]', in the checkout",
    "mamba_ssm": "pip install --no-build-isolation mamba-ssm",
}
# For a scan function and a type of device: whether it restarts at the boundaries of documents that it is given.
_RESTARTS_AT_BOUNDARIES: dict[tuple[Function, str], bool] = {}


def run_scan(scan: Scan, context: ShardContext, original: Function, *args: Any, **kwargs: Any) -> Any:
    """Replace the model's scan function. It takes and returns this rank's tokens, and gives no final state."""
    arguments = dict(zip(scan.positional, args, strict=False)) | kwargs
    _check_arguments(scan, context, arguments, num_positional=len(args))
    if context.probing:
        out = arguments[scan.value]  # each token alone
    else:
        out = _scan_documents(scan, context, original, arguments, num_positional=len(args))
    return (out, None) if scan.returns_state else out


def _check_arguments(scan: Scan, context: ShardContext, arguments: Inputs, num_positional: int) -> None:
    """Raise if the scan is given a tensor that its signature does not describe."""
    allowed = (*scan.tensor_names, *context.passed_keys, "position_ids", "input_ids")
    unknown = [name for name, x in arguments.items() if isinstance(x, Tensor) and name not in allowed]
    if unknown or num_positional > len(scan.positional):
        raise UnsupportedError(
            f"A recurrent layer gives its scan {unknown or 'more arguments'}, which context parallelism cannot split "
            f"by heads. {USE_TRAINER}"
        )


def _scan_documents(
    scan: Scan, context: ShardContext, original: Function, arguments: Inputs, num_positional: int
) -> Tensor:
    """Scan each document from its start, and return the output for this rank's tokens."""
    function = _choose_function(scan, context, original, arguments)

    def call(tensors: Mapping[str, Tensor], **options: object) -> ScanResult:
        keywords = {**arguments, **tensors, **options}
        positional = [keywords.pop(name) for name in scan.positional[:num_positional]]
        if function is not original:
            positional.insert(0, context)
        result = function(*positional, **keywords)
        return ScanResult(*result) if isinstance(result, tuple) else ScanResult(result, None)

    has_full_documents = context.plan.layout.cp_size == 1 and not context.plan.segments.is_packed
    if has_full_documents and not _RESTARTS_AT_BOUNDARIES.get((function, context.device.type)):
        return call({}).out
    tensors = {name: arguments[name] for name in scan.tensor_names if arguments.get(name) is not None}
    return _scan_by_heads(scan, context, function, tensors, call)


def _choose_function(scan: Scan, context: ShardContext, original: Function, arguments: Inputs) -> Function:
    """Return the faster of the model's function and our fallback, and record which kernel runs."""
    if scan.package in sys.modules and context.device.type != "cpu":
        context.kernels["scans"].add(scan.package)
        return original
    fallback_applies = (
        defining_module(original).startswith("transformers.")
        and arguments.get("z") is None
        and not arguments.get("return_final_states")
        and arguments[scan.value].dtype == torch.bfloat16
    )
    if scan.fallback and context.fuses and fallback_applies:
        context.kernels["scans"].add("fused products")
        return scan.fallback
    context.kernels["scans"].add("PyTorch")
    if context.fuses and scan.package:
        command = INSTALL_COMMANDS[scan.package]
        warn_once(f"The recurrent layers run transformers' slow PyTorch scan. For a fused one: {command}")
    return original


def _scan_by_heads(
    scan: Scan, context: ShardContext, function: Function, tensors: dict[str, Tensor], call: ScanCall
) -> Tensor:
    """Exchange tokens for heads, scan all tokens with this rank's heads, and exchange the output back."""

    def to_our_layout(x: Tensor) -> Tensor:
        return x.movedim(-1, 1) if scan.tokens_last else x

    def to_model_layout(x: Tensor) -> Tensor:
        return x.movedim(1, -1) if scan.tokens_last else x

    cp = context.cp
    num_heads = to_our_layout(tensors[scan.value]).shape[2]
    heads = HeadSplit(num_heads, cp.size)
    route = context.once("scan", partial(_route_to_heads, context.plan))
    to_heads = partial(_send_to_heads, route)
    to_tokens = partial(_send_to_tokens, route, cp.size)

    per_head = {name: heads.split(tensors.pop(name)[None])[cp.rank, 0] for name in scan.per_head if name in tensors}
    inputs = {}  # [1, the tokens of all sequences, local heads, ...]
    for name, x in tensors.items():
        x = to_our_layout(x).flatten(0, 1)
        if name in scan.shared:
            inputs[name] = linear_map(x.expand(cp.size, *x.shape), to_heads, to_tokens)[None]
        else:
            inputs[name] = linear_map(heads.split(x), to_heads, to_tokens)[None]

    def run(tensors: Mapping[str, Tensor], **options: object) -> ScanResult:
        in_model_layout = {name: to_model_layout(x) for name, x in tensors.items()}
        out, state = call(in_model_layout | per_head, **options)
        return ScanResult(to_our_layout(out), state)

    if context.plan.tree is None:
        out = _restart_at_documents(scan, context, function, inputs, run)
    else:
        takes_state = scan.initial_state in parameters(function)
        tree_scan = context.once(("tree scan", takes_state), partial(TreeScan, context.plan, takes_state))
        out = tree_scan.run(scan, inputs, run)
    out = linear_map(out.flatten(0, 1), to_tokens, to_heads)
    return to_model_layout(heads.join(out, num_heads).unflatten(0, (context.plan.layout.batch_size, -1)))


def _restart_at_documents(
    scan: Scan, context: ShardContext, function: Function, inputs: Mapping[str, Tensor], run: ScanCall
) -> Tensor:
    """Scan `[1, all tokens, ...]` inputs so that no state passes between documents, in as few calls as possible."""
    plan = context.plan
    lengths = plan.padded_segment_lengths

    def run_with_boundaries(token_inputs: Mapping[str, Tensor]) -> Tensor:
        assert scan.boundaries is not None
        boundaries = context.once(scan.boundaries, partial(_make_boundaries, scan.boundaries, lengths, context.device))
        return run(token_inputs, **{scan.boundaries: boundaries}).out

    key = (function, context.device.type)
    if plan.segments.is_packed and scan.boundaries and key not in _RESTARTS_AT_BOUNDARIES:
        _RESTARTS_AT_BOUNDARIES[key] = _test_restart(scan, inputs, lengths[0], run_with_boundaries)
    if _RESTARTS_AT_BOUNDARIES.get(key):  # also without packing, or the kernels would tune themselves again for that
        return run_with_boundaries(inputs)
    if not plan.segments.is_packed:
        return run({name: x[0].unflatten(0, (plan.layout.batch_size, -1)) for name, x in inputs.items()}).out
    documents = zip(*(x.split(lengths, 1) for x in inputs.values()), strict=True)
    return torch.cat([run(dict(zip(inputs, document, strict=True))).out for document in documents], 1)


def _make_boundaries(argument: str, lengths: list[int], device: torch.device) -> Tensor:
    """Return `seq_idx`, which is each token's document, or `cu_seqlens`."""
    if argument == "seq_idx":
        boundaries = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[None]
    else:
        boundaries = torch.tensor([0, *lengths]).cumsum(0)
    return upload(boundaries.int(), device)


@torch.no_grad()
def _test_restart(
    scan: Scan, inputs: Mapping[str, Tensor], boundary: int, run: Callable[[Mapping[str, Tensor]], Tensor]
) -> bool:
    """Whether `run` resets its state at token `boundary`. Fused kernels do; plain PyTorch raises, or ignores it.

    Every scan is linear in its value, so a value before the boundary must leave only zeros after it. The test has the
    real shapes, because kernels tune themselves on their first call.
    """
    test_inputs = {name: torch.full_like(x, 0.1) for name, x in inputs.items()}
    test_inputs[scan.value].zero_()[:, boundary - 1] = 1
    try:
        out = run(test_inputs)
    except (TypeError, ValueError):
        return False
    return bool(out[:, boundary - 1].any() & ~out[:, boundary:].any())


def _route_to_heads(plan: ShardPlan) -> Route:
    """Return the all-to-all of scans. It includes the layout's padding, so that the output needs no copy to return."""
    return plan.to_heads(plan.cp, plan.layout.padded_slots.flatten())


def _send_to_heads(route: Route, x: Tensor) -> Tensor:
    """Exchange `[ranks, local tokens, local heads, ...]` for `[all tokens, local heads, ...]`."""
    return route.start(dense(x).flatten(0, 1))()


def _send_to_tokens(route: Route, num_ranks: int, x: Tensor) -> Tensor:
    """Undo `_send_to_heads`. In the result's memory, all the heads of a token are adjacent."""
    received = route.start_adjoint(x)().unflatten(0, (num_ranks, -1))
    return dense(received.transpose(0, 1)).transpose(0, 1)
