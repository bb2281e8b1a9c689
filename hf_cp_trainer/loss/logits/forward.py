"""Computing a program's results: from the ledger where they are known, and otherwise in a pass of the head."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hf_cp_trainer.compat.torch import in_backward, in_selective_checkpoint
from hf_cp_trainer.distributed.randomness import digest
from hf_cp_trainer.loss.logits.assignment import take_tokens
from hf_cp_trainer.loss.logits.chunks import ChunkedPass
from hf_cp_trainer.loss.logits.forecast import Guess
from hf_cp_trainer.loss.logits.graph import Node, number_tokens
from hf_cp_trainer.loss.logits.ledger import Found, Ledger
from hf_cp_trainer.loss.logits.passes import LinedUp, Pass
from hf_cp_trainer.loss.logits.program import Logits, Program, main_projection, projections, take_places
from hf_cp_trainer.loss.logits.recipe import Recipe, Request, recognise
from hf_cp_trainer.tensors import inverse


class _Expected(NamedTuple):
    """A reduction that is computed ahead, in these rows of another one's pass."""

    guess: Guess
    logits: Logits
    request: Request
    rows: Tensor


def compute_results(program: Program, hidden_states: Mapping[Node, Tensor]) -> list[Tensor]:
    """Return a program's results for all its tokens, on every rank and outside autograd's graph.

    Args:
        program: The weights of its heads must be gathered.
        hidden_states: This rank's for each shard, as the heads get them.
    """
    has_gradient = torch.is_grad_enabled()
    with torch.no_grad():
        # A recomputation is no new read, and a selective checkpoint needs the same operations in both its runs.
        if in_backward() or in_selective_checkpoint():
            return _run_pass(program, [], hidden_states)[0]

        request = _agreed_request(program)
        logits = main_projection(program)
        found: list[Found] = []
        missing = number_tokens(logits.tokens.shape)
        if request is not None:
            found, missing = _ledger(logits).look_up(logits.tokens, request)
        if len(missing) or not found:
            rest = None if request is None else _take(request, missing)
            found.append(Found(missing, _compute_and_keep(take_places(program, missing), rest, hidden_states)))

        for read in projections(program).values():
            read.node.shard.forecast.note_read(read, request, has_gradient and read.node.prototype.requires_grad)
        order = inverse(torch.cat([part.places for part in found]))
        return [take_tokens(torch.cat(parts), order) for parts in zip(*(part.results for part in found), strict=True)]


def _agreed_request(program: Program) -> Request | None:
    """Recognise the program, unless the ranks' numbers or labels differ. They would then miss different tokens."""
    request = recognise(program)
    content = None if request is None else (request.recipe.trace, request.labels.numpy().tobytes())
    cp = main_projection(program).node.shard.context.plan.cp
    return request if cp.size == 1 or cp.all_equal(digest(content)) else None


def _compute_and_keep(program: Program, request: Request | None, hidden_states: Mapping[Node, Tensor]) -> list[Tensor]:
    """Return the program's results. The same pass computes what is expected next, and the ledgers keep it all."""
    expected = _expected(program, None if request is None else request.recipe)
    results, *expected_results = _run_pass(program, expected, hidden_states)
    if request is not None:
        logits = main_projection(program)
        _ledger(logits).keep(logits.tokens, request, results, source=None)
    for x, its_results in zip(expected, expected_results, strict=True):
        _ledger(x.logits).keep(x.logits.tokens, x.request, its_results, source=x.guess)
    return results


def _expected(program: Program, asked: Recipe | None) -> list[_Expected]:
    """Return the reductions that are expected of the logits that a program reads, and are not known yet."""
    expected = []
    for logits in {x.node: x for x in projections(program).values()}.values():
        for guess, request in logits.node.shard.forecast.expected(logits, asked):
            rows = _ledger(logits).unknown(logits.tokens, request)
            if len(rows):
                expected.append(_Expected(guess, Logits(logits.node, logits.tokens[rows]), _take(request, rows), rows))
    return expected


def _run_pass(
    program: Program, expected: Sequence[_Expected], hidden_states: Mapping[Node, Tensor]
) -> list[list[Tensor]]:
    """Return the program's results, and then those of each expected reduction."""
    programs = [LinedUp(program, number_tokens(program[-1].tokens.shape))]
    programs += [LinedUp(x.request.recipe.program(x.logits, x.request.labels), x.rows) for x in expected]
    return ChunkedPass(Pass(programs), hidden_states).forward()


def _ledger(logits: Logits) -> Ledger:
    return logits.node.shard.forecast.ledger(logits.node)


def _take(request: Request, places: Tensor) -> Request:
    return Request(request.recipe, request.labels[places])
