"""Changing another library's objects for a while, and telling where its code comes from."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from packaging.specifiers import SpecifierSet

_MISSING = object()


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of an instance, a class or a Python module until the block ends."""
    before = vars(owner).get(name, _MISSING)
    _assign(owner, name, value)
    try:
        yield
    finally:
        _assign(owner, name, before)


def _assign(owner: Any, name: str, value: Any) -> None:
    """An instance's own `__setattr__` is passed by: that of `nn.Module` would register the value."""
    if isinstance(owner, type):
        delattr(owner, name) if value is _MISSING else setattr(owner, name, value)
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


def defining_module(function: Callable) -> str:
    """The name of the Python module that defines a function."""
    if isinstance(function, partial):
        return defining_module(function.func)
    return getattr(function, "__module__", None) or ""


def is_installed(package: str, releases: str) -> bool:
    """Whether it is there in one of the releases whose inner functions we know."""
    try:
        return SpecifierSet(releases).contains(version(package), prereleases=True)
    except PackageNotFoundError:
        return False
