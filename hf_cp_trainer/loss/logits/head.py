"""Running a model's head after the model's call has ended, as it would have run during the call.

Much can change between the call and the moment when the loss reads the logits. The user may switch adapters or modes,
FSDP2 reshards the weights, and the optimizer may even update them. A `Head` keeps what it needs to undo each of those.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

from hf_cp_trainer.compat.fsdp import gather_dtensor, is_fsdp_code, local_part
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import call_with_hooks, forward_hooks, hooks_filtered
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.loss.logits.graph import Lazy, Projection, Selection, Shard
from hf_cp_trainer.model.introspection import trainable
from hf_cp_trainer.model.settings import Settings
from hf_cp_trainer.tensors import pad_first_axis

T = TypeVar("T")
Weights = Mapping[tuple[nn.Module, str], Tensor]  # by the module that has each, and its name there


class Head:
    """A head at the moment of one call: its active adapters, its mode, its dropout masks and its weights.

    Args:
        module: The head.
        inside_fsdp_root: Runs a function as a call of the model would, with the weights of FSDP2's root unit gathered.
        dtype: What FSDP2 casts gathered weights to.
    """

    def __init__(
        self, module: nn.Module, inside_fsdp_root: Callable[[Callable[[], Any]], Any], dtype: torch.dtype | None
    ) -> None:
        self.module = module
        self._inside_root = inside_fsdp_root
        self._dtype = dtype
        self._settings = Settings(module.modules())
        self._dropouts = [x for x in module.modules() if isinstance(x, nn.Dropout) and x.training and x.p]
        self._copies: Weights = {}  # of the weights that may change, sharded as those are
        self._needs_copies: Callable[[], bool] = lambda: True
        self._gathered_copies: Weights = {}  # once they are in use

    @property
    def has_dropout(self) -> bool:
        """Whether the head draws random numbers, as a LoRA adapter with dropout does in training."""
        return bool(self._dropouts)

    def project(self, hidden: Lazy, vocabulary: int) -> Lazy:
        """Record the head's call on sharded hidden states, and return the logits.

        The dropout masks are drawn now, and become inputs of the node, so that every use of the logits sees the same.
        """
        shard = hidden.node
        assert isinstance(shard, Shard)
        masks = [shard.with_local(F.dropout(torch.ones_like(shard.local), dropout.p)) for dropout in self._dropouts]
        device_type = shard.local.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else shard.local.dtype
        requires_grad = torch.is_grad_enabled() and (shard.local.requires_grad or bool(trainable(self.module)))
        prototype = shard.local.new_empty(0, vocabulary, dtype=dtype, requires_grad=requires_grad)
        inputs = [Selection(node, hidden.selection.tokens) for node in (shard, *masks)]
        return Lazy.of(Projection(self, inputs, prototype), hidden.tokens.shape, hidden.axis)

    def keep_weights(self, weights: Weights, group: Group | None = None) -> None:
        """Copy weights that may change before the logits are read, unless there are copies already.

        Args:
            weights: The weights, or this rank's shards of them.
            group: If given, the copies are used only once the weights have changed on one of these ranks. Until then
                the weights themselves are used, and get gradients.
        """
        if self._copies:
            return
        self._copies = {place: weight.detach().clone() for place, weight in weights.items()}
        if group is not None:
            self._needs_copies = partial(_differ_on_any_rank, self._copies, weights, group)

    def run_with_weights(self, run: Callable[[Tensor], T], hidden: Tensor) -> T:
        """Return `run(hidden)`, with the head's weights gathered. `run` may call this object any number of times.

        FSDP2 must see one call, with the same collectives on every rank. So the module is called once, with `run` in
        the place of its `forward`, and with only FSDP2's hooks.
        """
        if self._copies and not self._gathered_copies and self._needs_copies():
            self._gathered_copies = {place: self._gather(copy) for place, copy in self._copies.items()}
        if self._gathered_copies.keys() >= parameter_places(self.module).keys():
            return run(hidden)
        module = self.module
        own_forward = module.forward
        hooks = forward_hooks(module)

        def run_with_module_restored(hidden: Tensor) -> T:
            with patched(module, "forward", own_forward), hooks_filtered(module, hooks, lambda hook: True):
                return run(hidden)

        def call_module_once() -> T:
            with patched(module, "forward", run_with_module_restored), hooks_filtered(module, hooks, is_fsdp_code):
                return call_with_hooks(module, hidden)

        return self._inside_root(call_module_once)

    def trainable_parameters(self) -> list[Tensor]:
        """Return the parameters that get gradients. Call it inside `run_with_weights`, where they are gathered."""
        weights = parameter_places(self.module)
        return [x for place, x in weights.items() if x.requires_grad and place not in self._gathered_copies]

    def __call__(self, hidden: Tensor, *masks: Tensor) -> Tensor:
        """Return the `[tokens, vocabulary]` logits of `[tokens, hidden]`. All hooks but FSDP2's see the call."""
        module = self.module
        num_tokens = len(hidden)
        # Some heads fail on no tokens, so they get one of zeros.
        hidden, *batched_masks = (pad_first_axis(x, max(num_tokens, 1))[None] for x in (hidden, *masks))
        with self._settings.restored(), ExitStack() as stack:
            for (owner, name), weight in self._gathered_copies.items():
                stack.enter_context(patched(owner, name, weight))
            for dropout, mask in zip(self._dropouts, batched_masks, strict=True):
                stack.enter_context(patched(dropout, "forward", partial(_apply_mask, mask)))
            stack.enter_context(hooks_filtered(module, forward_hooks(module), lambda hook: not is_fsdp_code(hook)))
            logits = call_with_hooks(module, hidden).squeeze(0)
        return logits if num_tokens else logits[:0]

    def _gather(self, weight: Tensor) -> Tensor:
        """Return a weight as FSDP2 would give it to the head."""
        if not isinstance(weight, DTensor):
            return weight
        return gather_dtensor(weight).to(self._dtype or weight.dtype)


def parameter_places(module: nn.Module) -> dict[tuple[nn.Module, str], Tensor]:
    """Return all of a module's parameters, by the submodule that has each and its name there."""
    return {(owner, name): x for owner in module.modules() for name, x in owner.named_parameters(recurse=False)}


def _differ_on_any_rank(copies: Weights, weights: Weights, group: Group) -> bool:
    is_unchanged = all(local_part(copy).equal(local_part(weights[place])) for place, copy in copies.items())
    return not group.all_true(is_unchanged)


def _apply_mask(mask: Tensor, x: Tensor) -> Tensor:
    return x * mask.to(x.dtype)
