"""Scanning a prefix tree. Each branch continues from the state in which its parent ended.

A segment with children gets a call of its own, which returns that state. The others are padded on the right and scanned
in batches, so that many short branches take few calls. A scan that takes no state repeats each branch's prefix instead.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_cp_trainer.layers.recurrent.signatures import Scan
from hf_cp_trainer.plan.route import Gather
from hf_cp_trainer.plan.segments import NONE
from hf_cp_trainer.plan.shard_plan import ShardPlan
from hf_cp_trainer.tensors import linear_map

MAX_PADDING_FACTOR = 2  # a batch's longest sequence has at most this many times the tokens of its shortest


class ScanResult(NamedTuple):
    """What a scan function returns."""

    out: Tensor
    state: Tensor | None


class ScanCall(Protocol):
    """Runs a scan, with some tensors and options in place of the model's."""

    def __call__(self, tensors: Mapping[str, Tensor], **options: object) -> ScanResult: ...


class _Sequence(NamedTuple):
    """One sequence of a call.

    Args:
        segment: The one that it ends with.
        tokens: Their indices in the tree.
        parent: The segment whose final state it begins with, or `NONE`.
    """

    segment: int
    tokens: Tensor
    parent: int


class _Call(NamedTuple):
    """A batch of sequences, the longest first. Either all or none of them continue from a state."""

    sequences: list[_Sequence]
    returns_state: bool

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.sequences), len(self.sequences[0].tokens)


class TreeScan:
    """The calls that scan one plan's tree. All layers share it.

    Args:
        plan: That of a prefix tree.
        takes_state: Whether the scan function takes an initial state, and can return its final one.
    """

    def __init__(self, plan: ShardPlan, takes_state: bool) -> None:
        self._calls = _plan_calls(plan, takes_state)
        padded = [pad_sequence([x.tokens for x in call.sequences], True, NONE).flatten() for call in self._calls]
        scanned = torch.cat(padded)
        is_token = scanned != NONE
        # A token that is scanned several times takes its last output. The layout's padding gets zeros.
        places = torch.full([plan.layout.padded_length], NONE)
        places.scatter_reduce_(0, scanned[is_token], is_token.nonzero()[:, 0], "amax")
        self._sizes = list(map(len, padded))
        self._to_calls = Gather(scanned, len(places), plan.cp.device)
        self._to_tree = Gather(places, len(scanned), plan.cp.device)

    def run(self, scan: Scan, inputs: Mapping[str, Tensor], call_scan: ScanCall) -> Tensor:
        """Return the output for `[1, all tokens, ...]` inputs, in the same order."""
        by_call = {name: _gather(self._to_calls, x[0]).split(self._sizes) for name, x in inputs.items()}
        states: dict[int, Tensor] = {}  # by segment
        outputs = []
        for number, call in enumerate(self._calls):
            first = call.sequences[0]
            options: dict[str, object] = {}
            if scan.initial_state and first.parent != NONE:
                options[scan.initial_state] = torch.cat([states[x.parent] for x in call.sequences])
            if scan.final_state_flag and call.returns_state:
                options[scan.final_state_flag] = True
            out, state = call_scan({name: x[number].unflatten(0, call.shape) for name, x in by_call.items()}, **options)
            if call.returns_state:
                assert state is not None
                states[first.segment] = state
            outputs.append(out.flatten(0, 1))
        return _gather(self._to_tree, torch.cat(outputs))[None]


def count_scanned_tokens(plan: ShardPlan, takes_state: bool) -> int:
    """Return the tokens that a scan runs on for this tree, with padding and repetitions."""
    return sum(math.prod(call.shape) for call in _plan_calls(plan, takes_state))


def _gather(gather: Gather, x: Tensor) -> Tensor:
    return linear_map(x, gather.apply, gather.adjoint)


def _plan_calls(plan: ShardPlan, takes_state: bool) -> list[_Call]:
    """Return calls that cover the tree. Each comes after those whose states it needs."""
    assert plan.segments.parents is not None
    parents: list[int] = plan.segments.parents.tolist()
    tokens = torch.arange(plan.layout.length).split(plan.segments.cu_seqlens.diff().tolist())
    with_children = set(parents) - {NONE}
    leaves = [segment for segment in range(len(parents)) if segment not in with_children]

    def from_parent(segment: int) -> _Sequence:
        return _Sequence(segment, tokens[segment], parents[segment])

    def from_root(segment: int) -> _Sequence:
        path = [segment]
        while parents[path[-1]] != NONE:
            path.append(parents[path[-1]])
        return _Sequence(segment, torch.cat([tokens[ancestor] for ancestor in reversed(path)]), NONE)

    if not takes_state:
        return list(_in_batches([from_root(leaf) for leaf in leaves]))
    return [
        *(_Call([from_parent(segment)], returns_state=True) for segment in sorted(with_children)),
        *_in_batches([from_parent(leaf) for leaf in leaves if parents[leaf] == NONE]),
        *_in_batches([from_parent(leaf) for leaf in leaves if parents[leaf] != NONE]),
    ]


def _in_batches(sequences: list[_Sequence]) -> Iterator[_Call]:
    """Group sequences of similar lengths. A batch's size is a power of two, since kernels compile for each size."""
    sequences = sorted(sequences, key=lambda x: len(x.tokens), reverse=True)
    while sequences:
        longest = len(sequences[0].tokens)
        num_similar = sum(MAX_PADDING_FACTOR * len(x.tokens) >= longest for x in sequences)
        size = 1 << (num_similar.bit_length() - 1)
        yield _Call(sequences[:size], returns_state=False)
        sequences = sequences[size:]
