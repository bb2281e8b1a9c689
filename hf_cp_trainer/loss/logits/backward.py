"""One backward pass of the head for all the reductions of the same logits.

In autograd's graph, the reductions depend on one empty tensor, and that depends on the hidden states and the weights:

    hidden states, weights ─► _SharedHead ─┬─► _Reduction ─► the cross-entropy of each token
                                           └─► _Reduction ─► the entropy of each token

A `_Reduction`'s backward only hands in its results' gradients. Autograd runs `_SharedHead` after all those that the
loss has used, and it then runs one pass for them. A reduction that the loss has not used costs nothing.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hf_cp_trainer.compat.torch import backward_id, backward_keeps_graph
from hf_cp_trainer.loss.logits.assignment import take_tokens
from hf_cp_trainer.loss.logits.chunks import ChunkedPass, Gradients
from hf_cp_trainer.loss.logits.graph import Map, Node, whole_value
from hf_cp_trainer.loss.logits.passes import LinedUp, Pass, rows_by_slot
from hf_cp_trainer.loss.logits.program import Program, main_projection, take_places


class _Recomputation(NamedTuple):
    """What backward needs to run a reduction again.

    Args:
        program: The reduction's.
        hidden_states: This rank's, as the heads got them, outside autograd's graph.
        differentiable: The program's leaves that get gradients.
        parameters: The heads' that get gradients.
    """

    program: Program
    hidden_states: Mapping[Node, Tensor]
    differentiable: Sequence[Node]
    parameters: Sequence[Tensor]


class _HandedIn(NamedTuple):
    """A reduction, and this rank's gradients of its results."""

    reduction: _Recomputation
    grads: Gradients


# By the backward pass that they belong to. One pass may run inside another, or end early with an error.
_Inbox = defaultdict[int, list[_HandedIn]]


@dataclass(eq=False)
class Junction:
    """Where the reductions of the same logits meet.

    It lives as long as more of them can come. If only their results kept it alive, a rank that holds on to one would
    reuse it while the others made a new one, and their backward passes would run in different orders.

    Args:
        output: That of `_SharedHead`.
        inbox: What has been handed in for it.
        parameters: The heads'. They are held so that their ids stay theirs.
    """

    output: Tensor
    inbox: _Inbox
    parameters: Sequence[Tensor]


def with_shared_backward(
    program: Program, results: Sequence[Tensor], hidden_states: Mapping[Node, Tensor], parameters: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Make a program's results differentiable. Call it while the heads' weights are gathered.

    It shares its backward with the programs that have the same main projection, and want the same gradients.

    Args:
        program: What has computed them.
        results: For all tokens, outside autograd's graph.
        hidden_states: This rank's for each shard, as the heads get them.
        parameters: The heads' that get gradients.
    """
    wholes = {x.node: whole_value(x.node) for x in program if not isinstance(x.node, Map)} | dict(hidden_states)
    differentiable = {node: whole for node, whole in wholes.items() if whole.requires_grad}
    projection = main_projection(program).node
    nodes = (projection, *differentiable)
    # A newer node may come from an older one's reduction. Kept on that older one, the junction would be in a cycle.
    junctions = max(nodes, key=lambda node: node.serial).junctions
    key = (tuple(node.serial for node in nodes), tuple(map(id, parameters)))
    if key not in junctions:
        inbox = _Inbox(list)
        output = _SharedHead.apply(inbox, projection.prototype.device, *differentiable.values(), *parameters)
        junctions[key] = Junction(output, inbox, parameters)
    junction = junctions[key]
    detached = {node: x.detach() for node, x in hidden_states.items()}
    reduction = _Recomputation(program, detached, list(differentiable), parameters)
    return _Reduction.apply(reduction, tuple(results), junction, junction.output)


class _Reduction(torch.autograd.Function):
    """Returns results that have been computed already, and hands their gradients to the junction."""

    @staticmethod
    def forward(
        ctx: Any, reduction: _Recomputation, results: tuple[Tensor, ...], junction: Junction, output: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.reduction = reduction
        ctx.junction = junction
        ctx.save_for_backward(output)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (output,) = ctx.saved_tensors
        ctx.junction.inbox[backward_id()].append(_HandedIn(ctx.reduction, grads))
        if not backward_keeps_graph():  # a script may keep its losses, and they would keep the head and its input
            del ctx.reduction, ctx.junction
        return None, None, None, torch.zeros_like(output)


class _SharedHead(torch.autograd.Function):
    """Stands for the logits. `tensors` are the differentiable leaves, and then the heads' parameters."""

    @staticmethod
    def forward(ctx: Any, inbox: _Inbox, device: torch.device, *tensors: Tensor) -> Tensor:
        ctx.inbox = inbox
        return torch.empty(0, device=device)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        with torch.enable_grad():
            return None, None, *_run_backward(ctx.inbox.pop(backward_id()))


def _run_backward(handed_in: Sequence[_HandedIn]) -> list[Tensor | None]:
    """Return the gradients of the reductions' differentiable leaves, and then those of the heads' parameters."""
    programs = [x.reduction.program for x in handed_in]
    sorted_rows = [rows.sort() for rows in rows_by_slot(programs)]
    plan = Pass([LinedUp(take_places(x, order), rows) for x, (rows, order) in zip(programs, sorted_rows, strict=True)])

    # Every rank has a copy of each result, so its gradient is the sum of theirs.
    cp = plan.context.plan.cp
    local_grads = []
    for (_, grads), (_, order), task in zip(handed_in, sorted_rows, plan.reductions, strict=True):
        places = task.ranks.take_local(order)
        local_grads.append([None if grad is None else take_tokens(cp.all_reduce(grad), places) for grad in grads])

    first = handed_in[0].reduction
    wholes = {node: x for reduction, _ in handed_in for node, x in reduction.hidden_states.items()}
    differentiable = {
        node: (wholes[node] if node in wholes else whole_value(node)).detach().requires_grad_()
        for node in first.differentiable
    }
    chunked_pass = ChunkedPass(plan, wholes | differentiable)
    return chunked_pass.backward(local_grads, list(differentiable.values()), first.parameters)
