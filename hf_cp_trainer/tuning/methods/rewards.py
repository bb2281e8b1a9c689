"""Loading the reward functions that `--reward FILE.py:FUNCTION` names."""

import sys
from collections.abc import Callable
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from inspect import Parameter, signature
from pathlib import Path
from types import ModuleType

from hf_cp_trainer.errors import summarize

Reward = Callable[..., object]
# What a reward function gets besides the rows' columns.
GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric", "images", "reference")


def load_reward(name: str) -> Reward:
    """Return a reward function, after checking that TRL can call it."""
    path, colon, function_name = name.rpartition(":")
    file = Path(path).expanduser()
    if not colon or file.suffix != ".py":
        raise ValueError(f"`--reward` is {name}. Give FILE.py:FUNCTION.")
    if not file.is_file():
        raise ValueError(f"There is no file {file}, which `--reward` names.")
    module = _run_file(file.resolve(), file.stat().st_mtime_ns)
    function = getattr(module, function_name, None)
    if not callable(function) or isinstance(function, type):
        own = [
            key for key, x in vars(module).items() if callable(x) and getattr(x, "__module__", "") == module.__name__
        ]
        raise ValueError(f"{file} has no function `{function_name}`. It has: {', '.join(own) or 'none'}.")
    if not any(parameter.kind is Parameter.VAR_KEYWORD for parameter in signature(function).parameters.values()):
        raise ValueError(
            f"`{function_name}` gets each of a row's columns by its name. Add `**kwargs` to its parameters."
        )
    return function


def columns_of(function: Reward) -> dict[str, bool]:
    """Return the columns that a reward function names as its parameters, and whether each is required."""
    named_kinds = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    parameters = [x for x in signature(function).parameters.values() if x.kind in named_kinds and x.name not in GIVEN]
    return {parameter.name: parameter.default is Parameter.empty for parameter in parameters}


@cache
def _run_file(file: Path, modified: int) -> ModuleType:
    """Run a file once for each version of it. Like a script, it may import the files beside it."""
    spec = spec_from_file_location(f"_reward_{file.stem}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    sys.path.append(str(file.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:  # the user's code may raise anything
        raise ValueError(f"Cannot run {file}, which `--reward` names. {summarize(error)}") from error
    return module
