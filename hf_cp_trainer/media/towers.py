"""Intercepting a model's calls of its towers, and deciding for each whether the ranks share it.

The model calls its tower for all of the batch's media, on every rank. With six frames and two ranks:

    get_video_features(pixels, grid)
      1. A splitter turns the arguments into six items.       its family's, or one that passes `trials.py`
      2. Rank 0 encodes frames 0 to 2, and rank 1 the rest.   `sharing.py`
      3. Each returns the features of all six, lazily.        `assembly.py`

That is exact only if no item affects another's features. If that is not certain, the tower *runs in full*: every rank
encodes all the items, as one process would.
"""

from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial, wraps

from torch import Tensor

from hf_cp_trainer.compat.python import defining_module, patched
from hf_cp_trainer.distributed.mesh import is_sharded
from hf_cp_trainer.distributed.on_host import uploaded
from hf_cp_trainer.distributed.randomness import RankRandomness
from hf_cp_trainer.errors import warn_once
from hf_cp_trainer.media.assembly import FeatureAssembler
from hf_cp_trainer.media.batch_norm import can_sync_over, training_batch_norms
from hf_cp_trainer.media.encoders import Encoder, find_encoders, find_projectors
from hf_cp_trainer.media.findings import TowerFindings
from hf_cp_trainer.media.lazy_embeddings import gather_embeddings
from hf_cp_trainer.media.outputs import TowerOutput
from hf_cp_trainer.media.placeholders import Repeats
from hf_cp_trainer.media.projectors import SharedProjector
from hf_cp_trainer.media.shares import TowerCall, count_media_values, keep_attention_masks, split_evenly
from hf_cp_trainer.media.sharing import WorkSharing
from hf_cp_trainer.media.trials import candidate_splitters, choose_trials, find_media_name, try_splitter
from hf_cp_trainer.media.vectors import VectorTable
from hf_cp_trainer.model.families.registry import Items, Splitter
from hf_cp_trainer.model.introspection import named
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.model.users_code import UsersCode, runs_users_code

EncodeFunction = Callable[..., TowerOutput]


@dataclass(frozen=True)
class _NotShared:
    """The decision that a call of a tower runs in full, with the reason to log if the user could change it."""

    reason: str | None = None


_HAS_USERS_CODE = _NotShared(
    "a part of it is your own code, and no `register_family` of yours says that its items are independent"
)
_HAS_NO_SPLITTER = _NotShared("no way to split its input gives the same features, and no `register_family` names one")


@dataclass
class SharedTowers:
    """The towers of one model, for one call.

    Args:
        parts: The model.
        users: Where any rank has code of the user's.
        findings: What earlier calls have shown. This call adds to it.
        randomness: This rank's own, for dropout.
        step_exits: Closes after the step's backward.
        table: The call's ids of vectors, and its CP group.
        stays_lazy: Whether the features may be lazy tensors.
        input_ids: The batch's, if it has any.
        hidden: The keyword arguments to keep from the towers, since they are meant for the user's `forward`.
        chunk_values: How many values of pixels or audio a tower encodes at a time.
        has_common_prefixes: Whether sequences begin with the same token ids, so that their media may repeat.
    """

    parts: ModelParts
    users: UsersCode
    findings: TowerFindings
    randomness: RankRandomness
    step_exits: ExitStack
    table: VectorTable
    stays_lazy: bool
    input_ids: Tensor | None
    hidden: Container[str]
    chunk_values: int
    has_common_prefixes: bool
    _originals: dict[int, EncodeFunction] = field(default_factory=dict)  # by the `id` of their `Encoder`
    _outer_kind: str | None = None  # that of the outermost encoder that is running in full

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Patch the encoders and the projectors, so that the ranks share their work where they can."""
        encoders = self.parts.find(find_encoders)
        self._originals = {id(encoder): getattr(encoder.owner, encoder.name) for encoder in encoders}
        with self._patch_encoders(self._interceptor), ExitStack() as stack:
            stack.callback(self._sharing.assembler.assembled.clear)
            for module in self.parts.find(find_projectors):
                projector = SharedProjector(module, self._sharing, self.users, self.findings)
                forward = wraps(module.forward)(partial(projector.forward, module.forward))
                stack.enter_context(patched(module, "forward", forward))
            yield

    @property
    def repeats(self) -> Mapping[str, Repeats]:
        """For each kind of media that had equal items in this call, which those were."""
        return self._sharing.assembler.repeats

    @cached_property
    def _sharing(self) -> WorkSharing:
        return WorkSharing(
            cp=self.table.cp,
            model=self.parts.model,
            findings=self.findings,
            randomness=self.randomness,
            step_exits=self.step_exits,
            chunk_values=self.chunk_values,
            assembler=FeatureAssembler(self.table, self.stays_lazy),
        )

    @contextmanager
    def _patch_encoders(self, function_for: Callable[[Encoder], EncodeFunction]) -> Iterator[None]:
        with ExitStack() as stack:
            for encoder in self.parts.find(find_encoders):
                stack.enter_context(patched(encoder.owner, encoder.name, function_for(encoder)))
            yield

    def _original(self, encoder: Encoder) -> EncodeFunction:
        return self._originals[id(encoder)]

    def _interceptor(self, encoder: Encoder) -> EncodeFunction:
        return wraps(self._original(encoder))(partial(self._encode, encoder))

    # One call of an encoder

    def _encode(self, encoder: Encoder, /, *args: object, **kwargs: object) -> TowerOutput:
        """Return what the encoder would, by sharing its work or by running it in full."""
        kind = self._outer_kind or encoder.kind
        kwargs = {key: x for key, x in kwargs.items() if key not in self.hidden}
        args, kwargs = gather_embeddings((args, kwargs), encoder.name)
        arguments = named(self._original(encoder), args, kwargs) or {}
        function = keep_attention_masks(self._original(encoder), arguments, encoder.modules())

        with self._patch_encoders(self._original):  # an encoder that this one calls does not split its items again
            output = self._share(TowerCall(encoder, function, arguments))
        if isinstance(output, _NotShared):
            reason = output.reason
            with patched(self, "_outer_kind", kind):  # an encoder that this one calls may still be shared
                if encoder.name == "forward":
                    args, kwargs = uploaded((args, kwargs))
                output = function(*args, **kwargs)
            if reason and self._outer_kind is None and kind not in self.findings.shared:
                self._warn_of_full_run(kind, reason)
        else:
            self.findings.shared.add(kind)

        if encoder.name == "get_audio_features" and encoder.name in self.parts.family.towers:
            self._check_audio_count(output)
        return output

    def _share(self, call: TowerCall) -> TowerOutput | _NotShared:
        """Return the call's output if the ranks could share its work."""
        items = self._split(call)
        if isinstance(items, _NotShared):
            return items
        output = self._sharing.encode(call, items, self._is_trusted(call.encoder), self.has_common_prefixes)
        return _HAS_USERS_CODE if output is None else output

    def _split(self, call: TowerCall) -> Items | _NotShared:
        """Return the call's items, if sharing them is both exact and useful."""
        if not call.arguments:
            return _NotShared()
        encoder = call.encoder
        if not self._is_trusted(encoder) and self._has_users_code(encoder):
            return _HAS_USERS_CODE
        cp = self.table.cp
        modules = encoder.modules()
        own_arguments = call.own_arguments()
        # A single rank can only gain from chunks or repeats, and there a hook expects all the items at once.
        can_gain = count_media_values(own_arguments) > self.chunk_values or self.has_common_prefixes
        if cp.size == 1 and (not can_gain or self.users.hooks_any(modules)):
            return _NotShared()

        splitter = self.parts.family.towers.get(encoder.name)
        has_fsdp_units = any(map(is_sharded, encoder.towers))  # trials would call those unequally often
        if splitter is None and not has_fsdp_units:
            splitter = self._find_splitter(call)
        if splitter is None:
            return _HAS_NO_SPLITTER
        items = splitter(call.arguments)
        if len(items.costs) < 2:
            return _NotShared()
        has_items = [bool(run) for run in split_evenly(items.costs, cp.size)]
        if not can_sync_over(training_batch_norms(modules), has_items):
            return _NotShared()
        for name in own_arguments.keys() - items.take(0, 1).keys():
            if isinstance(own_arguments[name], Tensor):
                return _NotShared(f"its family does not say how `{name}` splits")
        return items

    def _is_trusted(self, encoder: Encoder) -> bool:
        """Whether the user has registered the encoder's splitter, and so answers for their own code in it."""
        splitter = self.parts.family.towers.get(encoder.name)
        return splitter is not None and not defining_module(splitter).startswith("hf_cp_trainer.")

    def _has_users_code(self, encoder: Encoder) -> bool:
        """Whether the encoder runs code of the user's that could mix the items."""
        return (
            id(encoder) in self.findings.changed_by_hooks
            or self.users.replaces_any(encoder.modules())
            or runs_users_code(self._original(encoder))
        )

    # Trials

    def _find_splitter(self, call: TowerCall) -> Splitter | None:
        """Return the candidate with the smallest items that passes all its trials on all ranks."""
        for candidate in candidate_splitters(call.own_arguments()):
            if splitter := self._run_trials(call, candidate):
                return splitter
        return None

    def _run_trials(self, call: TowerCall, candidate: Splitter) -> Splitter | None:
        """Return the candidate as `try_splitter` does. Each trial runs only once for each form of call."""
        own_arguments = call.own_arguments()
        media_name = find_media_name(own_arguments)
        items = candidate(call.arguments)
        if media_name is None or len(items.costs) < 2:
            return None
        options = {name: x for name, x in own_arguments.items() if isinstance(x, bool | int | str)}
        split_names = tuple(items.take(0, 1))
        form: Hashable = (id(call.encoder), candidate.__qualname__, split_names, repr(options))

        results = self.findings.trial_results
        splitter = None
        for trial, tried in choose_trials(items, own_arguments).items():
            if (form, trial) not in results:
                passed = try_splitter(
                    candidate, call.function, call.arguments, media_name, call.encoder.modules(), tried
                )
                results[form, trial] = passed if self.table.cp.all_true(passed is not None) else None
            splitter = results[form, trial]
            if splitter is None:
                break
        return splitter

    # Messages

    def _warn_of_full_run(self, kind: str, reason: str) -> None:
        model_name = type(self.parts.outer).__name__.removeprefix("FSDP")
        if self.has_common_prefixes:
            warn_once(
                f"A shared prefix ends at its first {kind}, since that tower of {model_name} runs in full: {reason}."
            )
        if self.table.cp.size > 1:
            warn_once(
                f"The {kind} tower of {model_name} runs in full on every rank, because {reason}. "
                "That is exact, but it saves no time or memory there."
            )

    def _check_audio_count(self, output: TowerOutput) -> None:
        """Raise unless there is one audio feature for each audio token. Some models scatter them without counting."""
        features = output.get("last_hidden_state") if output.get("pooler_output") is None else None
        audio_token = getattr(self.parts.outer.config, "audio_token_id", None)
        if features is None or features.ndim != 2 or audio_token is None or self.input_ids is None:
            return
        num_tokens = int((self.input_ids == audio_token).sum())
        if num_tokens != len(features):
            raise ValueError(
                f"Audio features and audio tokens do not match, tokens: {num_tokens}, features: {len(features)}. "
                "Check that the example was not truncated."
            )
