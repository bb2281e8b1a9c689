"""Finding the variables in which a script has stored the number of ranks, so that `LossWatch` can mark them.

A number that comes from `os.environ["WORLD_SIZE"]`, that was read before the trainer existed, or that went through
`float()`, carries no mark. Its variable is recognised by two signs together: the script assigns it from a count of
processes, and it holds the number of ranks.
"""

import ast
import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from types import ModuleType

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.integrations.accelerate.ddp_losses import LossWatch

COUNT_NAMES = frozenset({"world_size", "get_world_size", "WORLD_SIZE", "num_processes"})
LIBRARIES = ("builtins", "hf_cp_trainer", "transformers", "trl")


@contextmanager
def stored_counts_marked(watch: LossWatch, owners: Sequence[object]) -> Iterator[None]:
    """Mark the variables that hold the number of ranks, until the block ends.

    Args:
        watch: Marks them.
        owners: The objects and functions that compute the loss. Their attributes are searched, and the globals of the
            modules that define them and of the main script.
    """
    definitions = [definition for owner in owners for definition in (owner, *type(owner).__mro__)]
    module_names = {"__main__", *(getattr(definition, "__module__", "builtins") for definition in definitions)}
    scripts = [sys.modules[name] for name in module_names & sys.modules.keys() if name.split(".")[0] not in LIBRARIES]
    names = COUNT_NAMES.union(*map(_names_of_counts, scripts))
    with ExitStack() as stack:
        for holder in (*owners, *scripts):
            variables = getattr(holder, "__dict__", {})
            for name in names & variables.keys():
                value = variables[name]
                if isinstance(value, int | float) and value == watch.mesh.world.size:
                    stack.enter_context(patched(holder, name, watch.mark_processes(value)))
        yield


@cache
def _names_of_counts(script: ModuleType) -> frozenset[str]:
    """Return the names of the variables, attributes and keyword arguments to which a count of processes is given."""
    try:
        assignments = list(_assignments(ast.parse(inspect.getsource(script))))
    except (OSError, TypeError, SyntaxError):  # it has no file, or that is being edited
        return COUNT_NAMES
    names = COUNT_NAMES
    while found := {name for name, value in assignments if name not in names and _reads_count(value, names)}:
        names |= found
    return names


def _assignments(tree: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """Yield the name and the value of each `name = value`, `self.name = value` and `f(name=value)`."""
    for node in ast.walk(tree):
        match node:
            case ast.keyword(arg=str(name), value=value):
                yield name, value
            case (
                ast.Assign(targets=[target, *_], value=value) | ast.AnnAssign(target=target, value=ast.expr() as value)
            ):
                match target:
                    case ast.Name(id=name) | ast.Attribute(attr=name):
                        yield name, value


def _reads_count(node: ast.AST, names: frozenset[str]) -> bool:
    """Whether an expression passes on one of `names`, perhaps converted, as `int(os.environ["WORLD_SIZE"])` does."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Constant(value=str(name)):
            return name in names
        case ast.Subscript(value=ast.Name(), slice=key):  # an entry of a dict that also holds a count
            return _reads_count(key, names)
        case ast.BinOp() | ast.Compare() | ast.keyword():  # a different quantity, such as `16 // world_size`
            return False
    return any(_reads_count(child, names) for child in ast.iter_child_nodes(node))
