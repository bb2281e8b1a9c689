"""Running a model's head after the model's call has ended, as it would have run then."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

from hf_cp_trainer.compat.fsdp import is_fsdp_code, local_part, whole_tensor
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import call_with_hooks, forward_hooks, hooks_filtered
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.loss.logits.graph import Lazy, Projection, Rows, Shard
from hf_cp_trainer.model.introspection import trainable
from hf_cp_trainer.model.settings import Settings
from hf_cp_trainer.tensors import pad_first_axis


class Head:
    """A head at the moment of one call: its active adapters, its mode, its dropout masks and its weights.

    Args:
        module: The head.
        enter: Runs a function as a call of the model would, with the weights of FSDP2's root gathered.
        dtype: What FSDP2 casts gathered weights to.
    """

    def __init__(self, module: nn.Module, enter: Callable[[Callable[[], Any]], Any], dtype: torch.dtype | None) -> None:
        self.module, self._enter, self._dtype = module, enter, dtype
        self._settings = Settings(module.modules())
        self._dropouts = [
            part for part in module.modules() if isinstance(part, nn.Dropout) and part.training and part.p
        ]
        self._kept: dict[tuple[nn.Module, str], Tensor] = {}  # copies of weights that may change
        self._changed: Callable[[], bool] = lambda: True
        self._whole: dict[tuple[nn.Module, str], Tensor] = {}  # those copies, once they are in use

    @property
    def has_dropout(self) -> bool:
        return bool(self._dropouts)

    def project(self, hidden: Lazy, width: int) -> Lazy:
        """Record the head's call. Draws the masks of its dropout, so that every use of the logits sees the same."""
        shard = hidden.node
        assert isinstance(shard, Shard)
        masks = [shard.holding(F.dropout(torch.ones_like(shard.local), part.p)) for part in self._dropouts]
        kind = shard.local.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else shard.local.dtype
        learns = torch.is_grad_enabled() and (shard.local.requires_grad or bool(trainable(self.module)))
        sample = shard.local.new_empty(0, width, dtype=dtype, requires_grad=learns)
        inputs = [Rows(node, hidden.rows.tokens) for node in (shard, *masks)]
        return Lazy.of(Projection(self, inputs, sample), hidden.tokens.shape, hidden.axis)

    def keep_weights(self, weights: Mapping[tuple[nn.Module, str], Tensor], group: Group | None = None) -> None:
        """Copy weights that may change before the logits are read. With a `group`, use the copies only if they do."""
        if self._kept:
            return
        self._kept = kept = {place: weight.detach().clone() for place, weight in weights.items()}
        if group is not None:
            self._changed = lambda: (
                not group.all_true(all(local_part(kept[at]).equal(local_part(weights[at])) for at in kept))
            )

    def gathered(self, run: Callable[..., Any], *inputs: Tensor) -> Any:
        """Return `run(*inputs)`, which may call the head any number of times. FSDP2 sees one call."""
        if self._kept and not self._whole and self._changed():
            self._whole = {
                place: whole_tensor(x).to(self._dtype or x.dtype) if isinstance(x, DTensor) else x
                for place, x in self._kept.items()
            }
        if self._whole.keys() >= parameter_places(self.module).keys():
            return run(*inputs)
        module, forward, hooks = self.module, self.module.forward, forward_hooks(self.module)

        def inside(*inputs: Tensor) -> Any:
            with patched(module, "forward", forward), hooks_filtered(module, hooks, lambda _: True):
                return run(*inputs)

        def call() -> Any:
            with patched(module, "forward", inside), hooks_filtered(module, hooks, is_fsdp_code):
                return call_with_hooks(module, *inputs)

        return self._enter(call)

    def parameters(self) -> list[Tensor]:
        """Those that get gradients. Ask inside `gathered`."""
        places = parameter_places(self.module)
        return [x for place, x in places.items() if x.requires_grad and place not in self._whole]

    def __call__(self, hidden: Tensor, *masks: Tensor) -> Tensor:
        """`[tokens, hidden]` to `[tokens, vocabulary]`. All hooks but FSDP2's see the call."""
        module, count = self.module, len(hidden)
        hidden, *masks_ = (
            pad_first_axis(x, max(count, 1))[None] for x in (hidden, *masks)
        )  # some heads fail on no tokens
        with self._settings.restored(), ExitStack() as stack:
            for (part, name), weight in self._whole.items():
                stack.enter_context(patched(part, name, weight))
            for dropout, mask in zip(self._dropouts, masks_, strict=True):
                stack.enter_context(patched(dropout, "forward", lambda x, mask=mask: x * mask.to(x.dtype)))
            stack.enter_context(hooks_filtered(module, forward_hooks(module), lambda hook: not is_fsdp_code(hook)))
            logits = call_with_hooks(module, hidden).squeeze(0)
        return logits if count else logits[:0]


def parameter_places(module: nn.Module) -> dict[tuple[nn.Module, str], Tensor]:
    return {(part, name): x for part in module.modules() for name, x in part.named_parameters(recurse=False)}
