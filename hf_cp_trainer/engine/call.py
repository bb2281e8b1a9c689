"""One call of the model: read the batch, merge its media, and run the model with its decoder sharded."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import call_with_hooks, calls_replaced, tree_leaves, tree_map_only
from hf_cp_trainer.distributed.agreement import Rendezvous, together
from hf_cp_trainer.distributed.attendance import begin_stage
from hf_cp_trainer.distributed.batches import broadcast_batches, fingerprint
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.engine.adapters import CALL_ADAPTERS, ENTRY_ADAPTERS, applied
from hf_cp_trainer.engine.checks import check_no_cache
from hf_cp_trainer.engine.decoder import run_decoder
from hf_cp_trainer.engine.fsdp.units import check_same_media
from hf_cp_trainer.engine.merging import Merge
from hf_cp_trainer.engine.step import Step
from hf_cp_trainer.loss.logits.tensor import made_whole
from hf_cp_trainer.loss.scale import COUNT, LossScale, count_targets
from hf_cp_trainer.loss.standard import StandardLoss
from hf_cp_trainer.media.lazy_rows import made_real
from hf_cp_trainer.media.merge import merge_media
from hf_cp_trainer.media.mrope import prepare_mrope
from hf_cp_trainer.media.towers import SharedTowers
from hf_cp_trainer.model.introspection import accepts, is_custom, named
from hf_cp_trainer.model.parts import ModelParts, vocabulary
from hf_cp_trainer.model.users_code import UsersCode, has_users_code
from hf_cp_trainer.sequence.batch import OWN_KEYS, Batch, Inputs, parse_batch

if TYPE_CHECKING:
    from hf_cp_trainer.engine.sharded_model import ShardedModel

REQUEST = "cp_request"
LABELS = ("labels", "shift_labels")


@dataclass(frozen=True)
class Request:
    """What a trainer knows about a call that its batch does not say. It is passed as the keyword `REQUEST`."""

    scale: LossScale | None = None  # for a model that is given no `num_items_in_batch`
    loss_only: bool = False  # nothing of the output is read but the loss


@dataclass(frozen=True)
class Entry:
    """A call as it arrives, before its media are merged."""

    model: "ShardedModel"
    step: Step
    modules: list[nn.Module]  # from the one that was called down to the decoder
    own_keys: frozenset[str]  # those of our keys that the user's `forward` takes
    merge: Merge
    towers: SharedTowers
    rendezvous: Rendezvous  # the ranks meet at the decoder, and so hear of each other's errors before it

    @contextmanager
    def inner_calls_plain(self) -> Iterator[None]:
        """The modules inside the one that was called belong to this call, and begin none of their own."""
        with ExitStack() as stack:
            for module in self.modules[:-1]:
                stack.enter_context(patched(module, "forward", self._inner_forward(module)))
            for part in self.model.parts.encoders():
                stack.enter_context(calls_replaced(part, partial(call_with_hooks, part)))
            yield

    def _inner_forward(self, module: nn.Module) -> Callable[..., Any]:
        forward = self.model.forward_of(module)
        unwanted = self.own_keys - _own_keys_taken(self.model.parts.below(module))

        @wraps(forward)
        def inner(*args: Any, **kwargs: Any) -> Any:
            return forward(*args, **{key: value for key, value in kwargs.items() if key not in unwanted})

        return inner


@dataclass(frozen=True)
class Call:
    """A call that is ready to run."""

    entry: Entry
    batch: Batch
    mrope: AbstractContextManager  # in which the model computes each document's own positions
    loss: StandardLoss | None
    loss_only: bool  # the standard loss is all that is wanted
    frees_rows: bool  # nothing will read the whole rows' embeddings and features once they are sharded

    def decoder_sharded(self) -> AbstractContextManager:
        decoder = self.entry.modules[-1]
        forward = self.entry.model.forward_of(decoder)

        @wraps(forward)
        def sharded(*args: Any, **kwargs: Any) -> Any:
            inputs = named(forward, args, kwargs)
            assert inputs is not None
            return run_decoder(self, forward, inputs)

        return patched(decoder, "forward", wraps(forward)(torch.compiler.disable(sharded)))

    def run(self) -> Any:
        forward = self.entry.modules[0].forward
        if self.loss is None:
            return forward(**self.batch.inputs)
        return self.loss.run_for_loss(forward) if self.loss_only else self.loss.run(forward)


def run_call(model: "ShardedModel", module: nn.Module, inputs: Inputs, request: Request) -> Any:
    step, parts = model.step, model.parts
    assert step is not None
    modules, lockstep = parts.below(module), step.job.mesh.lockstep(parts.model)
    inputs = made_whole(inputs, "forward")
    begin_stage(step.job.mesh.cp, is_loss=True)
    batch = _read(model, step, modules, inputs)
    if module in parts.wrappers:  # each call that it makes is read on its own
        with together(lockstep):
            batch, _ = _merge(model, [module], batch, request)
        return model.forward_of(module)(**batch.inputs)

    own_keys = frozenset(key for key in OWN_KEYS if key in batch.inputs) & _own_keys_taken(modules)
    ids = batch.inputs.get("input_ids")
    if step.job.mesh.cp.size > 1 and not model.findings.shows_shards:
        model.findings.shows_shards = any(map(has_users_code, [parts.decoder, *parts.towers().values()]))
    users = _users_code_around_media(parts, modules, lockstep)
    merge = Merge(parts, modules, users, step.job.mesh.cp, ids)
    towers = SharedTowers(
        parts, users, model.findings.towers, step.randomness, step.exits, merge.table, merge.is_lazy, ids, own_keys
    )
    entry = Entry(model, step, modules, own_keys, merge, towers, Rendezvous(lockstep))
    with entry.rendezvous, applied(ENTRY_ADAPTERS, model, entry):
        call = _prepare(entry, batch, request)
        with applied(CALL_ADAPTERS, model, call):
            output = call.run()
        return output if torch.is_grad_enabled() else made_real(output, "output")  # predictions are read on any rank


def _read(model: "ShardedModel", step: Step, modules: list[nn.Module], inputs: Inputs) -> Batch:
    """Parse the batch. If any rank's is bad, all raise."""
    parts, mesh = model.parts, step.job.mesh
    lockstep = mesh.lockstep(parts.model)
    all_same = _are_same(mesh.peers, inputs, "input_ids", *LABELS)
    same_rows = all_same or _are_same(mesh.peers, inputs, "input_ids")
    if same_rows and not all_same:  # as with batches that differ, all take the first rank's
        inputs = inputs | broadcast_batches(mesh.peers, [{key: inputs[key] for key in LABELS if key in inputs}])[0]
    with together(lockstep):
        if not same_rows:
            raise ValueError(
                "The ranks of a CP group called the model with different `input_ids`. Change the batch in the "
                "collator, or draw only from the global generators of torch, NumPy or `random`."
            )
        check_no_cache(inputs, step, parts)
        batch = parse_batch(inputs, parts.conventions)
    check_same_media(parts, lockstep, batch.inputs)
    batch = batch.with_inputs({key: inputs[key] for key in _own_keys_taken(modules) if key in inputs})
    return batch if modules[0] in parts.wrappers else _with_whole_gradients(batch, mesh.cp)


def _with_whole_gradients(batch: Batch, cp: Group) -> Batch:
    """A rank reads only a part of the embeddings or the pixels, but its caller may ask for the gradient of all."""
    learning = {
        key: value
        for key, value in batch.inputs.items()
        if any(isinstance(x, Tensor) and x.requires_grad for x in tree_leaves(value))
    }
    return batch.with_inputs(tree_map_only(Tensor, cp.repeated, learning))


def _are_same(group: Group, inputs: Inputs, *keys: str) -> bool:
    return group.size == 1 or group.all_equal(fingerprint([inputs.get(key) for key in keys]))


def _users_code_around_media(parts: ModelParts, modules: list[nn.Module], lockstep: Group) -> UsersCode:
    if not parts.towers():
        return UsersCode()
    return UsersCode.find([*modules, *(x for part in parts.encoders() for x in part.modules())], lockstep)


def _own_keys_taken(modules: list[nn.Module]) -> set[str]:
    forwards = [type(module).forward for module in modules[:-1] if is_custom(module)]
    return {key for key in OWN_KEYS if any(accepts(forward, key) for forward in forwards)}


def _merge(model: "ShardedModel", modules: list[nn.Module], batch: Batch, request: Request) -> tuple[Batch, LossScale]:
    scale = request.scale or LossScale.given(batch.inputs.get(COUNT))
    merged = merge_media(modules, batch, model.parts.conventions)
    if merged.targets is batch.targets:
        return merged, scale
    scale = scale.after_merge(count_targets(batch.targets), count_targets(merged.targets), model.job.mesh.replicas)
    return merged.with_inputs({COUNT: scale.tokens} if COUNT in merged.inputs else {}), scale


def _prepare(entry: Entry, batch: Batch, request: Request) -> Call:
    parts, job = entry.model.parts, entry.step.job
    owns_rows = batch.inputs.get("inputs_embeds") is None and not any(map(is_custom, entry.modules))
    with job.autocast():
        batch, scale = _merge(entry.model, entry.modules, batch, request)
    batch, mrope = prepare_mrope(entry.modules, batch)
    loss = None
    if parts.has_standard_loss and batch.targets is not None:
        loss = StandardLoss(parts, batch, scale)
    loss_only = request.loss_only and loss is not None and vocabulary(parts.head) > 0
    return Call(entry, batch, mrope, loss, loss_only, frees_rows=loss_only and owns_rows)
