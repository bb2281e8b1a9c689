"""The decoder's edge: whole rows go in, this rank's tokens run through the layers, and whole rows come out."""

from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hf_cp_trainer.compat.liger import is_liger_code
from hf_cp_trainer.compat.torch import call_with_hooks, calls_replaced, checkpoints_wrapped, rng_forked
from hf_cp_trainer.compat.transformers import without_offload
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.engine.adapters import DECODER_ADAPTERS, applied
from hf_cp_trainer.engine.checks import check_decoder_call, without_empty_cache
from hf_cp_trainer.engine.cross_attention import with_same_layers
from hf_cp_trainer.engine.shards import settled, shard_inputs, unshard_output, whole_positions, with_defaults
from hf_cp_trainer.engine.step import Findings
from hf_cp_trainer.errors import UnsupportedError, announce
from hf_cp_trainer.layers.attention.interface import prepare_schedules
from hf_cp_trainer.layers.context import Budget, ShardContext
from hf_cp_trainer.loss.logits.graph import Lazy, Shard
from hf_cp_trainer.loss.logits.tensor import ShardedLogits
from hf_cp_trainer.memory.measurement import Workload
from hf_cp_trainer.memory.offload import Offload, checkpoint_on_host
from hf_cp_trainer.memory.planner import MemoryPlan
from hf_cp_trainer.memory.release import release
from hf_cp_trainer.model.introspection import trainable
from hf_cp_trainer.model.parts import ModelParts, decoder_modules, vocabulary
from hf_cp_trainer.model.probe import PROBE_ROWS, PROBE_TOKENS, changing_hooks, probe
from hf_cp_trainer.sequence.batch import MEDIA_STATES, OWN_KEYS, Inputs, documents_of, has_media, tokens_of
from hf_cp_trainer.sequence.documents import Documents, real_tokens
from hf_cp_trainer.sequence.zigzag import Zigzag

if TYPE_CHECKING:
    from hf_cp_trainer.engine.call import Call
    from hf_cp_trainer.engine.sharded_model import ShardedModel


@dataclass(frozen=True)
class DecoderCall:
    """One call of the decoder. A call of the model may make several."""

    model: "ShardedModel"
    context: ShardContext
    plan: MemoryPlan
    input_ids: Tensor | None  # of the whole rows

    def checkpoints_planned(self) -> AbstractContextManager:
        """Make activation checkpointing follow the plan, and recompute a layer in the context of its first run."""
        around = partial(self._checkpoint, Offload(self.context.cp.device))
        return checkpoints_wrapped(self.model.parts.find(decoder_modules), around)

    def _checkpoint(
        self, offload: Offload, module: nn.Module, given: Any, function: Callable, /, *args: Any, **kwargs: Any
    ) -> Any:
        measurement = self.plan.measurement
        if module in self.plan.not_recomputed:
            return (measurement.not_recomputed(function) if measurement else function)(*args, **kwargs)
        plain, function = _on_device(given), self.context.bind(function)
        offloads = plain is not given or module in self.plan.offloaded
        if measurement:
            offloaded = sum(x.nbytes for x in args[:1]) if offloads else 0
            function = measurement.recomputed(module, function, self.context.budget, offloaded)
        with offload.layer() if offloads else nullcontext():
            return plain(partial(self._inside_step, function), *args, **kwargs)

    def _inside_step(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.model.step is None:
            raise UnsupportedError(
                "A checkpointed layer is recomputed after its context-parallel step has ended. Run the backward "
                "inside the step, or through `accelerator.backward`."
            )
        return function(*args, **kwargs)

    @contextmanager
    def noise_at_full_length(self) -> Iterator[None]:
        """NEFTune scales its noise by the row's length, and draws it from the generator that the ranks share."""
        table = self.model.parts.embedding
        if self.input_ids is None or table is None or not table.training:
            yield
            return
        ready = [self.context.layout.shard(table(self.input_ids))]
        with calls_replaced(table, lambda ids: ready.pop() if ready else call_with_hooks(table, ids)):
            yield


def _on_device(given: Callable[..., Any]) -> Callable[..., Any]:
    """Return a checkpoint function that does not offload: the one given, unless that does."""
    if isinstance(given, partial) and given.func is checkpoint_on_host:
        return partial(checkpoint, **given.keywords)
    return without_offload(given)


def run_decoder(call: "Call", forward: Callable[..., Any], inputs: Inputs) -> Any:
    model, step = call.entry.model, call.entry.step
    parts, job = model.parts, step.job
    inputs, documents = _read(call, forward, inputs)
    rows, length = documents.real.shape
    layout = Zigzag(rows, length, job.mesh.cp.size, job.mesh.cp.rank)
    workload = Workload.of(parts, job.config, layout, documents, inputs, has_media(call.batch.inputs))
    plan = step.memory.plan(parts, workload, call.entry.rendezvous.meet)
    shards_logits = model.agree_on_sharded_logits() or call.loss_only

    inputs = with_same_layers(forward, settled(inputs), documents, parts, job)
    with _probed(model, forward) as positions_skip_padding:
        positions = whole_positions(inputs.get("position_ids"), documents, positions_skip_padding, job.mesh.device)
        inputs = with_defaults(forward, inputs, documents, positions)
        budget = Budget(plan.kept_bytes, plan.keeps_mlps)
        context = _context(call, layout, documents, positions, frozenset(inputs), budget)
        local = _joining_backward(parts, shard_inputs(inputs, context, step))
        call.entry.merge.has_ended = True
        if call.frees_rows:
            _free_whole_rows(call, inputs)
        with (
            applied(DECODER_ADAPTERS, model, DecoderCall(model, context, plan, inputs.get("input_ids"))),
            context.active(),
            step.randomness.own(parts.decoder.training),
        ):
            prepare_schedules(local.get("attention_mask"), context)
            output = forward(**local)
    _name_kernels(model, context)
    whole_hidden = partial(_sharded_hidden, call, context) if shards_logits else context.gather
    return unshard_output(output, context, whole_hidden, type(parts.decoder).__name__)


def _free_whole_rows(call: "Call", inputs: Inputs) -> None:
    """The model's frames still name the features, and any real rows. A described family reads neither again."""
    entry = call.entry
    entry.merge.table.sources.clear()
    if entry.model.parts.family.towers and entry.model.findings.towers.shared and entry.step.job.mesh.cp.size > 1:
        rows = (inputs.get("inputs_embeds"), *(inputs.get("deepstack_visual_embeds") or ()))
        release(x for x in rows if type(x) is Tensor)


def _name_kernels(model: "ShardedModel", context: ShardContext) -> None:
    if model.findings.kernels:
        return
    kinds = [f"{kind}: {', '.join(sorted(names))}" for kind, names in context.kernels.items()]
    has_liger = any(is_liger_code(module.forward) for module in model.parts.layers.modules())
    model.findings.kernels = "; ".join(kinds + ["others: Liger"] * has_liger) or "the model's own"
    if context.cp.device.type != "cpu":
        announce(f"Kernels for {model.findings.kernels}.")


def _read(call: "Call", forward: Callable[..., Any], inputs: Inputs) -> tuple[Inputs, Documents]:
    """Return the decoder's checked inputs and their documents, which are the batch's unless the model changed them."""
    parts, is_first = call.entry.model.parts, not call.entry.rendezvous.has_met
    if parts.family.embed:
        inputs = dict(parts.family.embed(parts.decoder, inputs))
    inputs, documents = without_empty_cache(inputs, is_first), call.batch.documents
    tokens, mask = tokens_of(inputs), inputs.get("attention_mask")
    assert tokens is not None
    if not is_first:
        documents = documents_of(inputs)
    elif documents.real.shape != tokens.shape[:2]:
        if documents.packed or call.loss_only:
            raise UnsupportedError(
                f"The batch has {tuple(documents.real.shape)} tokens, but {type(parts.decoder).__name__} got "
                f"{tuple(tokens.shape[:2])}. A merge that changes the length belongs in `prepare_model_inputs_for_cp`, "
                "which must also return the expanded `labels`."
            )
        documents = documents_of(inputs)
    elif isinstance(mask, Tensor):  # the model may have hidden more tokens
        documents = replace(documents, real=real_tokens({"attention_mask": mask}, documents.real.shape))
    inputs = {key: value for key, value in inputs.items() if key not in OWN_KEYS}  # the documents hold what they say
    check_decoder_call(parts, call.entry.step.job, forward, inputs, documents, _scores_padding(call))
    return inputs, documents


def _scores_padding(call: "Call") -> bool:
    return call.loss is not None and call.loss.scores_padding


def _context(
    call: "Call", layout: Zigzag, documents: Documents, positions: Tensor, keys: frozenset[str], budget: Budget
) -> ShardContext:
    model, job = call.entry.model, call.entry.step.job
    ulysses, ring = job.attention_groups(model.parts)
    return ShardContext(
        layout, documents, job.mesh.cp, ulysses, ring, job.config,
        positions=positions,
        query_scale=model.parts.family.query_scale,
        passed_keys=keys,
        padding_matters=_scores_padding(call) or not (call.loss_only and model.findings.reads_only_targets),
        gather_keys=job.gather_keys,
        budget=budget,
    )  # fmt: skip


@contextmanager
def _probed(model: "ShardedModel", forward: Callable[..., Any]) -> Iterator[bool]:
    """Refuse a decoder that would not be exact, in its first call. Yield whether its own positions skip padding."""
    parts, mesh, findings = model.parts, model.job.mesh, model.findings
    if findings.positions_skip_padding is not None:
        yield findings.positions_skip_padding
        return
    skips_padding = _probe(model, forward, ())
    with changing_hooks(parts.decoder.modules() if mesh.cp.size > 1 else ()) as hooks:
        yield skips_padding
    if not mesh.lockstep(parts.model).all_true(not hooks):  # they are a part of the model, so probe again with them
        skips_padding = _probe(model, forward, hooks)
    findings.positions_skip_padding = skips_padding


def _probe(model: "ShardedModel", forward: Callable[..., Any], hooks: Container[Callable]) -> bool:
    device, real = model.job.mesh.device, torch.ones(PROBE_ROWS, PROBE_TOKENS, dtype=torch.bool)
    alone = Group(device)
    context = ShardContext(
        Zigzag(PROBE_ROWS, PROBE_TOKENS), Documents(real, ~real), alone, alone, alone, model.job.config,
        query_scale=model.parts.family.query_scale, probing=True,
    )  # fmt: skip
    with context.active(), rng_forked(device):
        return probe(model.parts, forward, device, hooks)


def _joining_backward(parts: ModelParts, local: Inputs) -> Inputs:
    """Another replica's batch may have media. Then its backward runs through the layers, and so must this one."""
    idle = {
        key: x for key in ("inputs_embeds", MEDIA_STATES) if (x := local.get(key)) is not None and not x.requires_grad
    }
    if idle and torch.is_grad_enabled() and any(map(trainable, parts.towers().values())):
        return local | {key: x.detach().requires_grad_() for key, x in idle.items()}
    return local


def _sharded_hidden(call: "Call", context: ShardContext, hidden: Tensor) -> Tensor:
    model, layout = call.entry.model, context.layout
    if hidden.ndim != 3:
        return context.gather(hidden)
    findings = model.findings if call.loss_only else Findings()  # other calls say nothing of the model's own needs
    findings.reads_only_targets = True
    shard = Shard(
        context, hidden, vocabulary(model.parts.head), partial(setattr, findings, "reads_only_targets", False)
    )
    return ShardedLogits.of(Lazy.of(shard, (layout.rows, layout.length), 2))
