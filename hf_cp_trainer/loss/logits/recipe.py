"""Recognising a reduction, so that it can be applied to other logits, and its results can be looked up.

Two reductions are the same if they run the same ATen operators with the same arguments. That is found by running each
on two tokens of zeros, so it does not matter how the loss has spelled it, or which tokens it has chosen.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_cp_trainer.compat.torch import Operator, TorchDispatchMode, tree_leaves, tree_map
from hf_cp_trainer.loss.logits.graph import Map, Node, Replicated, number_tokens
from hf_cp_trainer.loss.logits.program import (
    Instruction,
    Logits,
    Program,
    projections,
    run_instructions,
    steps_after_head,
)
from hf_cp_trainer.tensors import upload

MAX_RESULT_WIDTH = 32  # values for each token. The results of a recipe are kept as long as the logits.
_LOGITS, _LABELS = 0, 1  # the first two instructions of a recipe's program


class _Step(NamedTuple):
    """A map that refers to no graph, and the indices of its inputs in the recipe's program."""

    node: Map
    inputs: tuple[int, ...]


@dataclass(frozen=True)
class Recipe:
    """A function of one token's logits, and perhaps of a label, as `gather` and `cross_entropy` take one.

    Args:
        trace: The operators that it runs. Recipes are equal if these are.
        steps: Its maps, in order.
        num_classes: Each label from 0 up to this number is valid. It is 0 if the recipe takes none.
    """

    trace: str
    steps: Sequence[_Step] = field(compare=False)
    num_classes: int = field(compare=False)

    def program(self, logits: Logits, labels: Tensor) -> Program:
        """Return the program that applies it to these logits. It lacks the projection's own inputs."""
        return _program(self.steps, logits, upload(labels[:, None], logits.node.prototype.device))


class Request(NamedTuple):
    """A recipe, and on the host the label for each token that it is applied to. They are 0 if it takes none."""

    recipe: Recipe
    labels: Tensor


def recognise(program: Program) -> Request | None:
    """Return what a program does to its logits, or `None` if it reads anything but those and labels."""
    if len(projections(program)) != 1:
        return None
    ((logits_index, logits),) = projections(program).items()
    last = program[-1]
    if sum(x.shape[1:].numel() for x in tree_leaves(last.node.prototype)) > MAX_RESULT_WIDTH:
        return None

    new_indices = {logits_index: _LOGITS}
    labels = torch.zeros_like(logits.tokens)
    num_classes = 0
    if len(last.inputs) == 2 and _is_one_integer_for_each_token(operand := program[last.inputs[1]]):
        assert isinstance(operand.node, Replicated)
        new_indices[last.inputs[1]] = _LABELS
        labels = operand.node.matrix().cpu()[operand.tokens, 0]
        num_classes = program[last.inputs[0]].node.prototype.shape[1]

    steps: list[_Step] = []
    for index in steps_after_head(program):
        instruction = program[index]
        if not all(i in new_indices for i in instruction.inputs):
            return None
        new_indices[index] = _LABELS + 1 + len(steps)
        steps.append(_Step(_without_inputs(instruction.node), tuple(new_indices[i] for i in instruction.inputs)))
    trace = _trace(steps, logits)
    return None if trace is None else Request(Recipe(trace, steps, num_classes), labels)


def _is_one_integer_for_each_token(instruction: Instruction) -> bool:
    prototype = instruction.node.prototype
    return isinstance(instruction.node, Replicated) and prototype.dtype == torch.long and prototype.shape[1] == 1


def _without_inputs(node: Node) -> Map:
    """Return a map with the same function, which keeps no hidden states alive."""
    assert isinstance(node, Map)
    node = copy(node)
    node.inputs = ()
    node.context = None
    return node


def _program(steps: Sequence[_Step], logits: Logits, labels: Tensor) -> Program:
    places = number_tokens([len(labels)])
    leaves = [Instruction(*logits), Instruction(Replicated(labels, axis=1), places)]
    return leaves + [Instruction(node, places, inputs) for node, inputs in steps]


def _trace(steps: Sequence[_Step], logits: Logits) -> str | None:
    """Return the operators that the steps run as text, or `None` if they use a tensor of their own."""
    prototype = logits.node.prototype
    inputs = {_LOGITS: prototype.new_zeros(2, prototype.shape[1]), _LABELS: prototype.new_zeros(2, 1, dtype=torch.long)}
    program = _program(steps, logits, inputs[_LABELS])
    with _Tracer(list(inputs.values())) as tracer:
        results = run_instructions(program, steps_after_head(program), inputs)[len(program) - 1]
    text = repr([prototype.dtype, prototype.shape[1], *tracer.calls, tracer.describe(tree_leaves(results))])
    return None if tracer.saw_other_tensor else text


class _Tracer(TorchDispatchMode):
    """Notes each operator with its arguments. A tensor is named by its place among the inputs and earlier results."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.calls: list[tuple[str, object]] = []
        self.saw_other_tensor = False
        self._tensors = inputs

    def describe(self, values: object) -> object:
        """Return nested values in a form whose `repr` is exact, and the same on every rank."""
        return tree_map(self._describe_one, values)

    def _describe_one(self, value: object) -> object:
        if isinstance(value, torch.device):
            return value.type
        if not isinstance(value, Tensor):
            return value
        place = next((place for place, x in enumerate(self._tensors) if x is value), None)
        self.saw_other_tensor |= place is None
        return f"tensor {place}"

    def __torch_dispatch__(self, func: Operator, types: object, args: tuple = (), kwargs: Any = None) -> Any:
        self.calls.append((str(func), self.describe((args, kwargs))))
        result = func(*args, **kwargs or {})
        self._tensors += [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        return result
