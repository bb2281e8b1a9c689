"""What a model is during a step: the same model from outside, with a sharded decoder inside."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from hf_cp_trainer.compat.fsdp import recover_fsdp
from hf_cp_trainer.compat.hub_kernels import turn_hub_kernels_off
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import call_with_hooks, calls_replaced, in_backward
from hf_cp_trainer.distributed.agreement import is_value_error_on_every_rank
from hf_cp_trainer.distributed.mesh import is_sharded
from hf_cp_trainer.engine.adapters import FSDP_ADAPTERS, LIFETIMES, STEP_ADAPTERS, UNDER_FSDP, UNIT_ADAPTERS, applied
from hf_cp_trainer.engine.call import REQUEST, Request, run_call
from hf_cp_trainer.engine.checks import MissingCacheError
from hf_cp_trainer.engine.fsdp.checkpointing import Checkpointing
from hf_cp_trainer.engine.fsdp.quantized import check_not_cast
from hf_cp_trainer.engine.fsdp.units import check_units, inside_root, safe_units
from hf_cp_trainer.engine.fsdp.usable import keep_until_unsharded, kept_gathered
from hf_cp_trainer.engine.step import Findings, Job, Step
from hf_cp_trainer.errors import UnsupportedError, is_shareable, warn_once
from hf_cp_trainer.model.introspection import named
from hf_cp_trainer.model.parts import ModelParts, vocabulary
from hf_cp_trainer.model.probe import check_model
from hf_cp_trainer.model.users_code import UsersCode
from hf_cp_trainer.sequence.batch import Inputs, has_tokens


class ShardedModel:
    """A user's model, with its parts and the adapters that change it. `print()` shows them.

    Every module from the model down to the decoder can be the entrance of a call, since a custom loss may call the
    model or only its backbone.
    """

    def __init__(self, model: nn.Module, job: Job) -> None:
        self.parts: ModelParts = ModelParts.of(model)
        self.job: Job = job
        self.findings = Findings()
        self.checkpointing: Checkpointing = Checkpointing()
        check_model(self.parts)
        turn_hub_kernels_off(model)  # the fused layers and the exchanges stand on transformers' own code
        self.step: Step | None = None  # while the step's adapters are applied
        self._adapted = ExitStack()
        self._forwards: dict[nn.Module, Callable[..., Any]] = {}  # behind the entrances
        if isinstance(model, FSDPModule):
            check_units(self.parts)
            keep_until_unsharded(model, job.mesh.world, False, applied(FSDP_ADAPTERS, self, self))

    def agree_on_sharded_logits(self) -> bool:
        """Whether any caller gets sharded logits. DDP and a model's own FSDP2 must see the head inside the call."""
        job, mesh, head = self.job, self.job.mesh, self.parts.head
        is_ddp = mesh.cp.size == 1 and mesh.world.size > 1
        can = job.fsdp or not (is_ddp or isinstance(self.parts.model, FSDPModule) or mesh.tp_size > 1)
        if head is None or is_sharded(head) or not (job.config.shard_logits and can and vocabulary(head)):
            return False
        # A hook expects the whole rows, during the model's call.
        return not UsersCode.find(head.modules(), mesh.lockstep(self.parts.model)).hooked

    def __str__(self) -> str:
        parts, names = self.parts, {module: name for name, module in self.parts.model.named_modules()}

        if self.step is None:
            parts.notice_changes()

        def describe(module: nn.Module) -> str:
            return f"{names[module] or 'the model'} ({type(module).__name__})"

        lines = [
            f"{type(parts.outer).__name__}, with each row split over {self.job.mesh.cp.size} rank(s)",
            f"  decoder:  {describe(parts.decoder)}, {len(list(parts.layers.children()))} layers",
            f"  towers:   {', '.join(map(describe, parts.towers().values())) or 'none'}",
            f"  strategy: {self.job.strategy(parts)}",
        ]
        for lifetime, adapters in LIFETIMES.items():
            needed = [adapter for adapter in adapters if adapter.needed(self)]
            if lifetime != UNDER_FSDP or self.job.fsdp:
                lines += [f"  adapters, {lifetime}:", *(f"    {x.name:20}{x.description}" for x in needed)]
        return "\n".join(lines)

    @contextmanager
    def sharding_weights(self, head_is_called: bool, checkpointing: Checkpointing | None = None) -> Iterator[None]:
        """Wrap the code that calls `fully_shard` on the model, so that no batch can hang its units."""
        self.checkpointing = checkpointing or Checkpointing()
        world, in_fp32 = self.job.mesh.world, self.job.dtype is not None
        check_not_cast(self.parts, self.job.dtype)
        with safe_units(self.parts, world, in_fp32, head_is_called):
            yield
        keep_until_unsharded(self.parts.model, world, True, applied([*UNIT_ADAPTERS, *FSDP_ADAPTERS], self, self))

    @contextmanager
    def during(self, step: Step) -> Iterator[None]:
        """Apply the step's adapters, and undo them on the way out."""
        self.parts.notice_changes()
        with kept_gathered(self.parts.model), self._adapted:
            self._adapt(step)
            try:
                yield
            except Exception as error:
                if is_shareable(error):
                    recover_fsdp(self.parts.model)
                raise

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Make it the ordinary model for a while."""
        step = self.step
        self._adapted.close()
        try:
            yield
        finally:
            if step is not None:
                self._adapt(step)

    def _adapt(self, step: Step) -> None:
        self._adapted.enter_context(patched(self, "step", step))
        self._adapted.enter_context(applied(STEP_ADAPTERS, self, self))

    @contextmanager
    def entrances(self) -> Iterator[None]:
        """Make each module of the chain begin a `Call`, and the embedding and the towers enter FSDP2's root."""
        with ExitStack() as stack:
            self._forwards = {module: module.forward for module in self.parts.chain}
            for module in self.parts.chain:
                stack.enter_context(patched(module, "forward", self._entrance(module)))
            for part in self.parts.encoders():  # a custom loss may embed before it calls the model
                stack.enter_context(calls_replaced(part, partial(self._encode, part)))
            yield

    @contextmanager
    def plain_generation(self) -> Iterator[None]:
        """Make every rank generate on its own, with the ordinary model."""

        def generate(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            with self.paused():
                return module.generate(*args, **kwargs)

        with ExitStack() as stack:
            for module in self.parts.chain:
                if hasattr(type(module), "generate"):
                    stack.enter_context(patched(module, "generate", partial(generate, module)))
            yield

    def forward_of(self, module: nn.Module) -> Callable[..., Any]:
        """The `forward` that a module of the chain has outside a step."""
        return self._forwards[module]

    def _entrance(self, module: nn.Module) -> Callable[..., Any]:
        forward = module.forward

        @wraps(forward)
        def entrance(*args: Any, **kwargs: Any) -> Any:
            request = kwargs.pop(REQUEST, Request())
            inputs = named(forward, args, kwargs)
            if module is not self.parts.decoder and (inputs is None or not has_tokens(inputs)):
                return forward(*args, **kwargs)
            assert inputs is not None
            return inside_root(self.parts.model, module, partial(self._call, module, inputs, request))

        return wraps(forward)(torch.compiler.disable(entrance))

    def _call(self, module: nn.Module, inputs: Inputs, request: Request) -> Any:
        if self.step is None or self.parts.model is self.step.trained:
            return run_call(self, module, inputs, request)
        try:
            return run_call(self, module, inputs, request)
        except MissingCacheError:
            raise
        except ValueError as error:
            # A rank that alone went on unsplit would leave the others waiting. A refusal is the same on all.
            if not (isinstance(error, UnsupportedError) or is_value_error_on_every_rank(error)):
                raise
            reason = str(error).split(". ")[0]
        warn_once(f"A second model, {type(self.parts.outer).__name__}, runs whole rows on every rank. {reason}.")
        forward = self.forward_of(module)
        with self.paused():
            return forward(**inputs)

    def _encode(self, part: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        run = partial(call_with_hooks, part, *args, **kwargs)
        return run() if in_backward() else inside_root(self.parts.model, part, run)
