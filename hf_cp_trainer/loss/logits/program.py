"""A graph as a list of instructions that can run in order.

A node may be needed for different tokens by different readers, as in `logits[:, 1:] - logits[:, :-1]`. It then appears
once for each list of tokens. All the lists of a program have the same length, and place i of each serves token i of the
result. So the same slice of all the leaves gives that slice of the result, which is how it is split and chunked.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from torch import Tensor

from hf_cp_trainer.loss.logits.graph import Constant, Map, Node, Projection, Selection
from hf_cp_trainer.loss.logits.head import Head

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Instruction:
    """A node, for the tokens that the result needs of it.

    Args:
        node: What to compute, or a leaf.
        tokens: The node's numbers of those tokens, on the host.
        inputs: The indices of the earlier instructions that give a `Map` its inputs.
    """

    node: Node
    tokens: Tensor
    inputs: tuple[int, ...] = ()


Program = list[Instruction]
Values = dict[int, Tensor]  # by the index of their instruction


class Logits(NamedTuple):
    """A projection, and on the host its numbers of the tokens that a program reads."""

    node: Projection
    tokens: Tensor


def linearize(results: Sequence[Selection]) -> tuple[Program, list[int]]:
    """Return the program that computes the results, and the index in it of each one's instruction."""
    program: Program = []
    indices = [_add_instruction(program, result.node, result.tokens) for result in results]
    return program, indices


def _add_instruction(program: Program, node: Node, tokens: Tensor) -> int:
    """Append a node's instruction after those of its inputs, unless it is there already. Return its index."""
    for index, earlier in enumerate(program):
        if earlier.node is node and (isinstance(node, Constant) or earlier.tokens.equal(tokens)):
            return index
    inputs = []
    if isinstance(node, Map):
        for selection in node.inputs:
            input_tokens = tokens if isinstance(selection.node, Constant) else selection.tokens[tokens]
            inputs.append(_add_instruction(program, selection.node, input_tokens))
    program.append(Instruction(node, tokens, tuple(inputs)))
    return len(program) - 1


def take_places(program: Program, places: Tensor) -> Program:
    """Return the program that computes only these tokens of the result, in this order."""
    return [replace(instruction, tokens=instruction.tokens[places]) for instruction in program]


def projections(program: Program) -> dict[int, Logits]:
    """Return the logits that a program reads, by the index of their instruction."""
    return {index: Logits(x.node, x.tokens) for index, x in enumerate(program) if isinstance(x.node, Projection)}


def main_projection(program: Program) -> Logits:
    """Return the first logits that get a gradient, as a student's do, or else the first of all."""
    return max(projections(program).values(), key=lambda logits: logits.node.prototype.requires_grad)


def steps_after_head(program: Program) -> list[int]:
    """Return the indices of all maps but the projections."""
    return [i for i, x in enumerate(program) if isinstance(x.node, Map) and not isinstance(x.node, Projection)]


def run_instructions(program: Program, indices: Iterable[int], values: Values) -> Values:
    """Run the maps among these instructions in order. Return the given values together with theirs."""
    values = dict(values)
    for index in indices:
        instruction = program[index]
        if isinstance(instruction.node, Map):
            values[index] = instruction.node(*(values[i] for i in instruction.inputs))
    return values


def run_with_heads(program: Program, run: Callable[[Values, list[Tensor]], T], leaves: Values) -> T:
    """Return `run(leaves, parameters)`, called while the weights of all the program's heads are gathered.

    The parameters are those of the heads that get gradients. A program has several heads if it uses a teacher's logits.
    """
    heads = [
        (instruction.node.function, instruction.inputs[0])
        for instruction in program
        if isinstance(instruction.node, Map) and isinstance(instruction.node.function, Head)
    ]
    return _enter_heads(heads, 0, run, leaves)


def _enter_heads(
    heads: list[tuple[Head, int]], depth: int, run: Callable[[Values, list[Tensor]], T], leaves: Values
) -> T:
    """Enter the heads from `depth` on, one inside the other. Each comes with the index of its hidden states."""
    if depth == len(heads):
        parameters = dict.fromkeys(x for head, _ in heads for x in head.trainable_parameters())
        return run(leaves, list(parameters))
    head, index = heads[depth]

    # The hidden states pass through FSDP2's hooks, which learn from their gradient that the head's backward has ended.
    def continue_with(hidden: Tensor) -> T:
        return _enter_heads(heads, depth + 1, run, leaves | {index: hidden})

    return head.run_with_weights(continue_with, leaves[index])
