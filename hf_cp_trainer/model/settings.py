"""Running modules again as they ran before, although the user may have switched adapters or modes since."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from torch import nn

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import own_attributes

_PLAIN_TYPES = (bool, int, float, str, list, dict)


class _Attribute(NamedTuple):
    module: nn.Module
    name: str
    value: object


class Settings:
    """A snapshot of the modules' plain attributes, such as `training` and LoRA's active adapters and scales."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._attributes = [
            _Attribute(module, name, copy.copy(value))
            for module in modules
            for name, value in own_attributes(module).items()
            if type(value) in _PLAIN_TYPES
        ]

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Give the attributes their values from the snapshot, until the block ends."""
        with ExitStack() as stack:
            for module, name, value in self._attributes:
                stack.enter_context(patched(module, name, value))
            yield
