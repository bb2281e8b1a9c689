"""Temporary changes to other libraries' objects, and facts about what is installed."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.metadata import PackageNotFoundError, version

from packaging.specifiers import SpecifierSet

_MISSING = object()


@contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of an instance, a class or a Python module until the block ends."""
    before = vars(owner).get(name, _MISSING)
    _assign(owner, name, value)
    try:
        yield
    finally:
        _assign(owner, name, before)


def _assign(owner: object, name: str, value: object) -> None:
    """Set or delete an attribute. It bypasses an instance's `__setattr__`, as `nn.Module`'s would register a value."""
    if isinstance(owner, type) and value is _MISSING:
        delattr(owner, name)
    elif isinstance(owner, type):
        setattr(owner, name, value)
    elif value is _MISSING:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value


@contextmanager
def environment_defaults(values: Mapping[str, str]) -> Iterator[None]:
    """Set the environment variables that the user has not set, until the block ends."""
    missing = {name: value for name, value in values.items() if name not in os.environ}
    os.environ.update(missing)
    try:
        yield
    finally:
        for name in missing:
            os.environ.pop(name, None)


def defining_module(function: Callable[..., object]) -> str:
    """Return the name of the Python module that defines a function."""
    if isinstance(function, partial):
        return defining_module(function.func)
    return getattr(function, "__module__", None) or ""


def is_installed(package: str, releases: str) -> bool:
    """Whether the package is installed in a release that matches `releases`, such as `">=1.2,<2"`."""
    try:
        return SpecifierSet(releases).contains(version(package), prereleases=True)
    except PackageNotFoundError:
        return False
