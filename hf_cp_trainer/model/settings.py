"""Running modules again as they ran before, although the user may have switched adapters or modes since."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import own_attributes

_PLAIN_TYPES = (bool, int, float, str, list, dict)


class Settings:
    """The plain attributes that modules have now, such as `training` and LoRA's active adapters and scales."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._values = [
            (module, name, copy.copy(value))
            for module in modules
            for name, value in own_attributes(module).items()
            if type(value) in _PLAIN_TYPES
        ]

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module, name, value in self._values:
                stack.enter_context(patched(module, name, value))
            yield
