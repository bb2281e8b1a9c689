"""What a model is during a step: the same model from outside, with a sharded decoder inside.

Every module from the trainer's model down to the decoder can be the entry of a call, since a custom loss may call the
model or only its backbone. The outermost one reads the batch and sets the call up.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from . import attention, guard, mixers, positions, upstream
from .anatomy import Anatomy, is_custom, named, source_of
from .batch import OWN_KEYS, Batch, documents_of, mask_labels, model_inputs, set_aside, targets_of, tokens_of
from .chunks import chunked_mlps
from .cut import CACHE_KEYS, CACHE_REFUSAL, Call, Cut
from .errors import UnsupportedError, agree, is_shareable, together
from .media import Towers
from .merge import merge_media
from .replicas import differ
from .scoring import COUNT, run_with_loss
from .session import Session
from .sharding import check_same_media
from .tower_kernels import tuned_towers


class Boundary:
    def __init__(self, model: nn.Module, session: Session) -> None:
        self.anatomy, self.session = Anatomy.of(model), session
        guard.check_model(self.anatomy)
        self._cut = Cut(self.anatomy, session)
        self._call: Call | None = None
        self._patches = ExitStack()
        self._cache_asked = False  # by an earlier call of this step

    @contextmanager
    def open(self) -> Iterator[None]:
        """Shard the model's calls, forward and backward, and undo everything on the way out."""
        self._cache_asked = False
        with self._patches:
            self._patch()
            try:
                yield
            except Exception as error:
                if is_shareable(error):
                    upstream.recover_fsdp(self.anatomy.model)
                raise

    def _patch(self) -> None:
        anatomy, enter = self.anatomy, self._patches.enter_context
        for config in anatomy.decoder_configs():
            enter(upstream.attention_replaced(config, attention.NAME))
        enter(mixers.exchanging(anatomy.decoder))
        enter(positions.whole_sequence_rope(anatomy.decoder))
        enter(chunked_mlps(anatomy.layers, self.session.config.mlp_chunk_tokens))
        enter(tuned_towers(anatomy, self.session))
        for module in anatomy.chain:
            enter(upstream.patched(module, "forward", self._entry(module)))
            if hasattr(type(module), "generate"):
                enter(upstream.patched(module, "generate", partial(self._generate, module)))
        enter(anatomy.model.register_forward_pre_hook(_count_as_number, prepend=True, with_kwargs=True))
        # A custom loss may embed before it calls the model.
        for part in (anatomy.embedding, *anatomy.towers().values()):
            if part is not None:
                enter(upstream.calls_replaced(part, partial(self._call_part, part)))

    def _call_part(self, part: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        run = partial(upstream.call_with_hooks, part, *args, **kwargs)
        return run() if self._call or upstream.in_backward() else self._in_root(part, run)

    def _generate(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        """Every rank generates on its own, with the ordinary model."""
        self._patches.close()
        try:
            return module.generate(*args, **kwargs)
        finally:
            self._patch()

    def shifts(self, batch: Mapping[str, Any]) -> bool:
        """Whether the batch's labels are next-token targets. The user's `forward` may take others."""
        labels, tokens = batch.get("labels"), tokens_of(batch)
        if self.anatomy.custom and isinstance(labels, Tensor) and tokens is not None:
            return self.anatomy.is_language_model and labels.shape == tokens.shape[:2]
        return self.anatomy.is_language_model and getattr(labels, "ndim", 2) == 2

    def labelled(self, batch: Mapping[str, Any]) -> Batch:
        """Return a copy of the batch in which the labels alone say what is scored."""
        if not _has_tokens(batch):
            return dict(batch)
        batch, aside = set_aside(batch, self.anatomy.keys)
        documents = documents_of(batch)
        if self.shifts(batch):
            batch = mask_labels(batch, documents, score_padding=not self.anatomy.family.inline_loss)
        elif batch.get("loss_mask") is not None and batch.get("labels") is not None:
            batch = mask_labels(batch, replace(documents, starts=torch.zeros_like(documents.starts)))
        return batch | aside

    def _entry(self, module: nn.Module) -> Callable[..., Any]:
        forward, is_decoder = module.forward, module is self.anatomy.decoder

        def inner(**inputs: Any) -> Any:
            return self._cut.run(forward, self._call, inputs) if is_decoder and self._call else forward(**inputs)

        @wraps(forward)
        def entry(*args: Any, **kwargs: Any) -> Any:
            inputs = named(forward, args, kwargs)
            if not is_decoder and (self._call or inputs is None or not _has_tokens(inputs)):
                return forward(*args, **kwargs)
            assert inputs is not None
            return inner(**inputs) if self._call else self._in_root(module, lambda: self._run(module, inner, inputs))

        return wraps(forward)(torch.compiler.disable(entry))

    def _in_root(self, module: nn.Module, run: Callable[[], Any]) -> Any:
        """FSDP2 must see every call begin at the root, which also holds the towers' weights."""
        root = self.anatomy.model
        if module is root or not isinstance(root, FSDPModule) or upstream.in_fsdp_forward(root):
            return run()
        with (
            upstream.patched(root, "forward", run),
            upstream.hooks_filtered(root, upstream.forward_hooks(root), upstream.is_fsdp_code),
        ):
            return upstream.call_with_hooks(root)

    def _run(self, module: nn.Module, forward: Callable[..., Any], batch: Batch) -> Any:
        anatomy, mesh = self.anatomy, self.session.mesh
        lockstep, below = mesh.lockstep(anatomy.model), anatomy.chain[anatomy.chain.index(module) :]
        rows_differ = differ(mesh.peers, batch.get("input_ids"))
        with together(lockstep):
            if rows_differ:
                raise ValueError(
                    "The ranks of a CP group called the model with different `input_ids`. Change the batch in the "
                    "collator, or draw only from the global generators of torch, NumPy or `random`."
                )
            self._refuse_cache(batch)
            batch, aside = set_aside(self.labelled(batch), anatomy.keys)
            call = Call(documents_of(batch))
            sources = " ".join(source_of(type(m).forward) for m in below[:-1] if is_custom(m))
            aside |= {key: batch[key] for key in OWN_KEYS if key in batch and re.search(rf"\b{key}\b", sources)}
            batch = model_inputs(batch, call.documents, lockstep.device) | aside
            if module in anatomy.wrappers:
                batch, _ = merge_media([module], batch, call.documents, mesh.replicas.size == 1)
        if module in anatomy.wrappers:  # each call that it makes is read on its own
            return forward(**batch)
        if (embeds := batch.get("inputs_embeds")) is not None and embeds.requires_grad:
            batch["inputs_embeds"] = mesh.cp.repeated(embeds)
        check_same_media(anatomy, lockstep, batch)
        towers, self._call = Towers(anatomy, self.session, batch.get("input_ids")), call
        try:
            with towers.shared(), ExitStack() as stack:
                with self.session.autocast():
                    batch, call.documents = merge_media(below, batch, call.documents, mesh.replicas.size == 1)
                stack.enter_context(positions.mrope_on_host(below, batch, anatomy.towers().values()))
                if rope := positions.mrope_owner(below, batch, call.documents):
                    stack.enter_context(positions.mrope_by_document(rope, call.documents, batch.pop("position_ids")))
                    batch.setdefault("attention_mask", torch.ones_like(batch["input_ids"]))
                if embeds is None and not any(map(is_custom, below)):  # which might read the features again
                    call.whole_rows = towers.features
                if anatomy.has_standard_loss and self.shifts(batch) and targets_of(batch) is not None:
                    call.defer = self.session.loss_only and module is anatomy.model
                    return run_with_loss(anatomy, self.session, forward, batch, call)
                return forward(**batch)
        except Exception as error:
            if not call.met and is_shareable(error):
                agree(lockstep, error)
            raise
        finally:
            self._call = None

    def _refuse_cache(self, batch: Batch) -> None:
        """No call of a step fills a cache, so one that continued from it would miss the earlier tokens."""
        if any(key in batch and (self._cache_asked or batch[key] is not None) for key in CACHE_KEYS):
            raise UnsupportedError(CACHE_REFUSAL)
        self._cache_asked |= bool(batch.get("use_cache"))


def _has_tokens(batch: Mapping[str, Any]) -> bool:
    return batch.get("input_ids") is not None or batch.get("inputs_embeds") is not None


def _count_as_number(_: nn.Module, args: tuple, kwargs: Batch) -> tuple[tuple, Batch]:
    """The replicas' mean count may be a fraction, and FSDP2 would round such a tensor to bf16."""
    count = kwargs.get(COUNT)
    return args, kwargs | ({COUNT: count.item()} if isinstance(count, Tensor) and count.is_floating_point() else {})
