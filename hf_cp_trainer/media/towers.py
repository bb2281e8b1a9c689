"""Sharing the towers' work: each rank encodes a run of the media items, and holds only their features."""

from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_cp_trainer.compat.python import defining_module, patched
from hf_cp_trainer.distributed.agreement import Rendezvous
from hf_cp_trainer.distributed.mesh import is_sharded
from hf_cp_trainer.distributed.on_host import uploaded
from hf_cp_trainer.distributed.randomness import RankRandomness
from hf_cp_trainer.errors import warn_once
from hf_cp_trainer.media.batch_norm import (
    SameLayerDrop,
    can_sum_over,
    errors_heard_before,
    statistics_summed,
    training_batch_norms,
)
from hf_cp_trainer.media.division import TRIED_ITEMS, candidates, media_argument, proven, trials
from hf_cp_trainer.media.encoders import Encoder, encoders, projectors
from hf_cp_trainer.media.lazy_rows import LazyRows, made_real, version_of
from hf_cp_trainer.media.outputs import as_tensor, entry_sizes, map_rows, regrouped, tensors_of
from hf_cp_trainer.media.routing import Encoded, RowTable
from hf_cp_trainer.media.shares import balance, chunk_count, encode_run, masked_as_a_whole, media_values
from hf_cp_trainer.model.families import Items
from hf_cp_trainer.model.families.splitters import Arguments, Splitter, stacked
from hf_cp_trainer.model.introspection import named, parameters
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.model.probe import changing_hooks
from hf_cp_trainer.model.users_code import UsersCode, runs_users_code

USERS_CODE = "a part of it is your own code, and no `register_family` of yours says that its items stay apart"


@dataclass
class TowerFindings:
    """What running a model's towers has shown."""

    divisions: dict[Hashable, Splitter | None] = field(default_factory=dict)  # proven, or found wanting
    shared: set[str] = field(default_factory=set)  # the kinds of media whose work the ranks have shared
    changed_by_hooks: set[int] = field(default_factory=set)  # ids of encoders and projectors


class TowerRecord(NamedTuple):
    """What the ranks agree on once each has encoded its items."""

    hooks_changed_nothing: bool


@dataclass(frozen=True)
class _Assembled:
    """A shared tower's output `[items, tokens, width]`, and what it was put together from."""

    whole: Tensor
    version: int | None
    own: Tensor
    sizes: tuple[list[int], ...]
    items: Items

    def is_still(self, x: Any) -> bool:
        return x is self.whole and self.version is not None and self.version == version_of(x)


def _working(items: Items, ranks: int) -> list[bool]:
    return [start < stop for start, stop in pairwise(balance(list(items.costs), ranks))]


@dataclass
class SharedTowers:
    """The towers of one model, for one call."""

    parts: ModelParts
    users: UsersCode
    findings: TowerFindings
    randomness: RankRandomness
    step_exits: ExitStack
    table: RowTable
    stays_lazy: bool  # only libraries' code will meet the features
    input_ids: Tensor | None
    hidden: Container[str]  # keyword arguments that are not meant for the towers
    chunk_values: int  # of pixels or sound, that a tower encodes at a time
    _running: list[str] = field(default_factory=list)  # the kinds of the encoders that are being called
    _functions: dict[int, Callable[..., Any]] = field(default_factory=dict)
    _assembled: list[_Assembled] = field(default_factory=list)

    @contextmanager
    def installed(self) -> Iterator[None]:
        self._functions = {id(x): getattr(x.owner, x.name) for x in self.parts.find(encoders)}
        with self._calling(lambda x: wraps(self._functions[id(x)])(partial(self._encode, x))), ExitStack() as stack:
            stack.callback(self._assembled.clear)
            for module in self.parts.find(projectors):
                project = wraps(module.forward)(partial(self._project, module, module.forward))
                stack.enter_context(patched(module, "forward", project))
            yield

    @contextmanager
    def _calling(self, function_of: Callable[[Encoder], Callable[..., Any]]) -> Iterator[None]:
        with ExitStack() as stack:
            for encoder in self.parts.find(encoders):
                stack.enter_context(patched(encoder.owner, encoder.name, function_of(encoder)))
            yield

    def _encode(self, encoder: Encoder, /, *args: Any, **kwargs: Any) -> Any:
        function, kwargs = self._functions[id(encoder)], {key: x for key, x in kwargs.items() if key not in self.hidden}
        kind = self._running[0] if self._running else encoder.kind
        args, kwargs = made_real((args, kwargs), encoder.name)
        arguments, output = named(function, args, kwargs), None
        function = masked_as_a_whole(function, arguments or {}, encoder.modules())
        with self._calling(lambda x: self._functions[id(x)]):  # what it calls in turn is not divided again
            items, reason = self._items(encoder, function, arguments) if arguments else (None, "")
            if arguments and items:
                output = self._share(encoder, function, arguments, items)
                if output is None:
                    reason = USERS_CODE
                else:
                    self.findings.shared.add(kind)
        if output is None:
            with patched(self, "_running", [*self._running, kind]):
                args, kwargs = uploaded((args, kwargs)) if encoder.name == "forward" else (args, kwargs)
                output = function(*args, **kwargs)
        if reason and not self._running and kind not in self.findings.shared and self.table.cp.size > 1:
            warn_once(
                f"The {kind} tower of {self._name} runs whole on every rank, because {reason}. "
                "That is exact, but it saves no time or memory there."
            )
        if encoder.name == "get_audio_features" and encoder.name in self.parts.family.towers:
            self._check_audio(output)
        return output

    @property
    def _name(self) -> str:
        return type(self.parts.outer).__name__.removeprefix("FSDP")

    def _is_vouched_for(self, encoder: Encoder) -> bool:
        """Whether the user has registered its division, and so answers for their own code in it."""
        split = self.parts.family.towers.get(encoder.name)
        return split is not None and not defining_module(split).startswith("hf_cp_trainer.")

    def _items(self, encoder: Encoder, function: Callable, arguments: Arguments) -> tuple[Items | None, str]:
        """Return the items to share, or else the reason why the tower must run whole, if it needs one."""
        split, cp, modules = self.parts.family.towers.get(encoder.name), self.table.cp, encoder.modules()
        own = {
            key: x for key, x in arguments.items() if key in parameters(function) or key.startswith(f"{encoder.kind}_")
        }
        if not self._is_vouched_for(encoder) and (
            id(encoder) in self.findings.changed_by_hooks
            or self.users.replaces(modules)
            or runs_users_code(self._functions[id(encoder)])
        ):
            return None, USERS_CODE
        if cp.size == 1 and (
            media_values(own) <= self.chunk_values or self.users.hooks(modules)
        ):  # a hook expects all items at once
            return None, ""
        if split is None and not any(map(is_sharded, encoder.towers)):  # a trial would call its units unequally often
            split = self._division(encoder, function, arguments, own)
        if split is None:
            return None, "no division of its input gives the same features, and no `register_family` names one"
        items = split(arguments)
        if len(items.costs) < 2 or not can_sum_over(training_batch_norms(modules), _working(items, cp.size)):
            return None, ""
        if left := [key for key in own.keys() - items.take(0, 1).keys() if isinstance(own[key], Tensor)]:
            return None, f"its family does not say how `{left[0]}` splits"
        return items, ""

    def _division(self, encoder: Encoder, function: Callable, arguments: Arguments, own: Arguments) -> Splitter | None:
        """Return the finest division that passes its trials. Each kind of trial runs once for a layout."""
        media, divisions, found = media_argument(own), self.findings.divisions, None
        if media is None:
            return None
        options = repr({key: x for key, x in own.items() if isinstance(x, bool | int | str)})
        for split in candidates(own):
            items = split(arguments)
            if len(items.costs) < 2:
                continue
            layout = id(encoder), split.__qualname__, *items.take(0, 1), options
            for trial, tried in trials(items, own).items():
                if (layout, trial) not in divisions:
                    found = proven(split, function, arguments, media, encoder.modules(), tried)
                    divisions[layout, trial] = found if self.table.cp.all_true(found is not None) else None
                if (found := divisions[layout, trial]) is None:
                    break
            if found:
                break
        return found

    def _share(self, encoder: Encoder, function: Callable, arguments: Arguments, items: Items) -> Any:
        """Return the output for all items, or `None` if a hook of the user's turns out to be a part of the tower."""
        cp, costs, modules = self.table.cp, list(items.costs), encoder.modules()
        edges, norms = balance(costs, cp.size), training_batch_norms(modules)
        run = range(*edges[cp.rank : cp.rank + 2])
        if is_idle := not run:  # encode the cheapest item and discard it, so that backward is the same everywhere
            run = range(cheapest := costs.index(min(costs)), cheapest + 1)
        in_one_call = norms or any(map(is_sharded, encoder.towers))
        chunks = 1 if in_one_call else chunk_count(items, arguments, run, self.chunk_values)
        self.step_exits.enter_context(statistics_summed(norms if cp.size > 1 else (), cp, _working(items, cp.size)))
        drops_layers = norms and cp.size > 1 and any(vars(module).get("layerdrop") for module in modules)
        hooked = [x for x in modules if x is not encoder.owner and not self._is_vouched_for(encoder)]
        with SameLayerDrop() if drops_layers else nullcontext():
            encode = partial(encode_run, function, arguments, items, run, chunks, encoder.towers)
            output = self._run_apart(encoder, hooked, encode, norms)
        if output is None:
            return None
        if cp.size == 1:
            return map_rows(partial(regrouped, items), [output], items.outputs)

        parts = tensors_of(output, items.outputs)
        if items.proportional:  # each rank's count follows from its cost
            shares = [sum(costs[start:stop]) for start, stop in pairwise(edges)]
            rows = [len(as_tensor(x)) for x in parts]
            sizes = [[[share * n // sum(costs[run.start : run.stop])] for n in rows] for share in shares]
        else:
            sizes = self._gathered_sizes(encoder, parts, is_idle)
        if self.stays_lazy and items.proportional and not self._is_vouched_for(encoder):
            items = replace(items, entries=None)  # these built-in families only join them, which is slow for hundreds
        by_part = iter(zip(*sizes, strict=True))
        return map_rows(lambda x: self._whole(x, next(by_part), items), [output], items.outputs)

    def _gathered_sizes(self, encoder: Encoder, parts: list[Any], is_idle: bool) -> list[list[list[int]]]:
        """For each rank and each part of the output, the numbers of rows in its entries."""
        entries = [[x] if isinstance(x, Tensor) else x for x in parts]
        own = [[] if is_idle else list(map(len, part)) for part in entries]
        sizes, shapes = zip(*self.table.cp.all_gather_object((own, [x[0].shape[1:] for x in entries])), strict=True)
        if other := next((x for x in shapes if x != shapes[0]), None):
            raise ValueError(
                f"The ranks' {encoder.kind} features differ in shape beyond their first axis: {shapes[0]} and {other}. "
                "Pad all items alike, or use `register_family` to make the tower's whole input one item."
            )
        return list(sizes)

    def _run_apart(
        self,
        part: Encoder | nn.Module,
        hooked: list[nn.Module],
        run: Callable[[], Any],
        norms: Sequence[nn.Module] = (),
    ) -> Any:
        """Run this rank's items. Return `None` if a hook on `hooked` changed values, since it may have mixed items."""
        with Rendezvous(self.table.cp) as rendezvous, changing_hooks(hooked) as hooks:
            with self.randomness.own(self.parts.model.training), errors_heard_before(norms, rendezvous):
                output = run()
            agreed = rendezvous.minimum(TowerRecord(hooks_changed_nothing=not hooks))
        if not agreed.hooks_changed_nothing:
            self.findings.changed_by_hooks.add(id(part))
            return None
        return output

    def _whole(self, own: Any, sizes: tuple[list[int], ...], items: Items) -> Any:
        """From this rank's tensor or entries to all ranks', given each rank's numbers of rows."""
        cp, x, counts = self.table.cp, as_tensor(own), list(map(sum, sizes))
        if self.stays_lazy and x.is_floating_point() and x.ndim > 1:
            source = Encoded(cp, x.flatten(0, -2), [count * x.shape[1:-1].numel() for count in counts])
            whole: Tensor = LazyRows.of(self.table, source, (sum(counts), *x.shape[1:]), x.dtype)
        else:
            whole = torch.cat(cp.all_gather_uneven(x[: counts[cp.rank]], counts))
        if not isinstance(own, Tensor):
            return whole.split(entry_sizes(items, [size for rank in sizes for size in rank]))
        if whole.ndim == 3:
            self._assembled.append(_Assembled(whole, version_of(whole), own, sizes, items))
        return whole

    def _project(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A projector that is given a shared tower's output, item by item, runs on this rank's items."""
        for given in self._assembled if len(args) == 1 and not kwargs else ():
            if given.is_still(args[0]) and self._keeps_items_apart(module, forward, given.own):
                self._assembled.clear()
                inner = [x for x in module.modules() if x is not module]
                if (projected := self._run_apart(module, inner, partial(forward, given.own))) is not None:
                    return self._whole(projected, given.sizes, given.items)
                break
        return forward(*args, **kwargs)

    def _keeps_items_apart(self, module: nn.Module, forward: Callable[..., Any], own: Tensor) -> bool:
        modules, divisions = list(module.modules()), self.findings.divisions
        is_users = id(module) in self.findings.changed_by_hooks or self.users.replaces(modules)
        if is_users or is_sharded(module) or training_batch_norms(modules):
            return False
        if id(module) not in divisions:
            trial = torch.randn(TRIED_ITEMS, *own.shape[1:], generator=torch.Generator().manual_seed(0)).to(own)
            found = proven(stacked("x"), lambda x: forward(x), {"x": trial}, "x", modules)
            is_apart = found is not None and not found({"x": trial}).outputs
            divisions[id(module)] = found if self.table.cp.all_true(is_apart) else None
        return divisions[id(module)] is not None

    def _check_audio(self, output: Any) -> None:
        """Some models scatter audio features without counting them."""
        features = output.get("last_hidden_state") if output.get("pooler_output") is None else None
        token = getattr(self.parts.outer.config, "audio_token_id", None)
        if features is not None and features.ndim == 2 and token is not None and self.input_ids is not None:
            if (count := int((self.input_ids == token).sum())) != len(features):
                raise ValueError(
                    f"Audio features and audio tokens do not match, tokens: {count}, features: {len(features)}. "
                    "Check that the row was not truncated."
                )
