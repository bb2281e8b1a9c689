"""What a model is during a step: the same model from outside, with a sharded decoder inside.

Every module from the trainer's model down to the decoder can be the entry of a call, since a custom loss may call the
model or only its backbone. The outermost one reads the batch and sets the call up.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutput

from . import attention, guard, mixers, positions, upstream
from .anatomy import Anatomy, named
from .batch import IGNORE, Batch, documents_of, mask_labels, model_inputs, set_aside, shift, targets_of
from .chunks import chunked_mlps
from .cut import Call, Cut
from .deferred import Deferred
from .errors import agree, is_shareable, together
from .loss import sharded_loss
from .media import Towers
from .merge import merge_media
from .replicas import differ
from .session import Session
from .sharding import check_same_media
from .tower_kernels import tuned_towers

LIBRARIES = ("transformers.", "peft.")


class Boundary:
    def __init__(self, model: nn.Module, session: Session) -> None:
        self.anatomy, self.session = Anatomy.of(model), session
        guard.check_model(self.anatomy)
        self._cut = Cut(self.anatomy, session)
        self._call: Call | None = None
        self._patches = ExitStack()

    @contextmanager
    def open(self) -> Iterator[None]:
        """Shard the model's calls, forward and backward, and undo everything on the way out."""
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
        if (table := anatomy.embedding) is not None:  # a custom loss may embed tokens before it calls the model
            embed = partial(upstream.call_with_hooks, table)
            enter(upstream.calls_replaced(table, lambda *a, **k: self._in_root(table, partial(embed, *a, **k))))

    def _generate(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        """Every rank generates on its own, with the ordinary model."""
        self._patches.close()
        try:
            return module.generate(*args, **kwargs)
        finally:
            self._patch()

    def labelled(self, batch: Mapping[str, Any]) -> Batch:
        """Return a copy of the batch in which the labels alone say what is scored."""
        if not _has_tokens(batch):
            return dict(batch)
        batch, aside = set_aside(batch, self.anatomy.keys)
        documents = documents_of(batch)
        if self.anatomy.is_language_model and getattr(batch.get("labels"), "ndim", 2) == 2:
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
            batch, aside = set_aside(self.labelled(batch), anatomy.keys)
            call = Call(documents_of(batch))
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
                # A user's `forward` might read the features again.
                if embeds is None and all(type(m).forward.__module__.startswith(LIBRARIES) for m in below):
                    call.whole_rows = towers.features
                if anatomy.has_standard_loss and targets_of(batch) is not None:
                    return self._with_loss(module, forward, batch, call)
                return forward(**batch)
        except Exception as error:
            if not call.met and is_shareable(error):
                agree(lockstep, error)
            raise
        finally:
            self._call = None

    def _with_loss(self, module: nn.Module, forward: Callable[..., Any], batch: Batch, call: Call) -> Any:
        """Run a call that has labels. Divide its loss by the step's token count, whatever the model makes of that."""
        anatomy, targets = self.anatomy, targets_of(batch)
        head: Any = anatomy.head
        assert head is not None and targets is not None
        count = None if anatomy.reads_token_count else batch.pop("num_items_in_batch", None)
        if batch.get("shift_labels") is not None:  # models compute no loss without `labels`, and some read only them
            batch |= {"labels": shift(targets.flip(1)).flip(1), "shift_labels": targets.contiguous()}
        call.defer = self.session.loss_only and module is anatomy.model and hasattr(head, "weight")
        call.scores_padding = bool(((targets.cpu() != IGNORE) & ~call.documents.real).any())
        used = []

        def loss_function(logits: Tensor, labels: Tensor, vocab_size: int, *args: Any, **kwargs: Any) -> Tensor:
            used.append(True)
            given = named(ForCausalLMLoss, (logits, labels, vocab_size, *args), kwargs) or {}
            if count is not None:
                given["num_items_in_batch"] = count
            if not isinstance(logits, Deferred) or logits.head is None or logits.whole is not None:
                return ForCausalLMLoss(**given)
            ignore, wanted = given.get("ignore_index", IGNORE), given.get("shift_labels")
            wanted = shift(labels, ignore) if wanted is None else wanted
            return sharded_loss(logits, wanted, given.get("num_items_in_batch"), ignore)

        def project(hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if isinstance(hidden, Deferred) and hidden.head is None and hidden.whole is None and not (args or kwargs):
                return hidden.through(head, getattr(head, "out_features", None) or head.weight.shape[0])
            return upstream.call_with_hooks(
                head, hidden.resolve() if isinstance(hidden, Deferred) else hidden, *args, **kwargs
            )

        with ExitStack() as stack:
            for model in anatomy.chain:
                if isinstance(model, PreTrainedModel) and upstream.has_standard_loss(model):
                    stack.enter_context(upstream.loss_function_replaced(model, loss_function))
            if not call.defer:
                return _rescaled(forward(**batch), targets, None if used else count)
            stack.enter_context(upstream.calls_replaced(head, project))
            if anatomy.family.inline_loss:
                logits = forward(**batch | {"labels": None}).logits
                return CausalLMOutput(
                    loss=loss_function(logits, batch["labels"], logits.shape[-1], shift_labels=targets)
                )
            output = _rescaled(forward(**batch), targets, None if used else count)
        # Nothing deferred may leave the call: FSDP2 would have resharded the head by the time that it is read.
        if isinstance(output, Mapping):
            return CausalLMOutput(loss=output["loss"]) if "loss" in output else dict.fromkeys(output)
        return (output[0],)


def _has_tokens(batch: Mapping[str, Any]) -> bool:
    return batch.get("input_ids") is not None or batch.get("inputs_embeds") is not None


def _rescaled(output: Any, targets: Tensor, count: Tensor | float | None) -> Any:
    """Turn a loss that the model computed itself, a mean over this batch, into this batch's part of the step's mean."""
    if count is None or (isinstance(output, Mapping) and output.get("loss") is None):
        return output
    loss, here = output["loss" if isinstance(output, Mapping) else 0], (targets != IGNORE).sum()
    loss = loss.where(here > 0, 0) * (here / count)
    if not isinstance(output, Mapping):
        return (loss, *output[1:])
    output["loss"] = loss  # type: ignore[index]
    return output
