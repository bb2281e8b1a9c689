"""A call of the decoder: it gets the full batch, runs its layers on this rank's shard, and returns the full shape."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from hf_cp_trainer.compat.liger import is_liger_code
from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import call_with_hooks, calls_replaced
from hf_cp_trainer.distributed.agreement import minimum
from hf_cp_trainer.distributed.batches import fingerprint
from hf_cp_trainer.distributed.mesh import is_sharded
from hf_cp_trainer.engine.call import Call
from hf_cp_trainer.engine.checks import check_decoder_call, without_empty_cache
from hf_cp_trainer.engine.cross_attention import with_zero_media_states
from hf_cp_trainer.engine.prefixes import (
    LOOKS_AHEAD,
    distinct_inputs,
    log_first_saving,
    plan_with_shared_prefixes,
    without_sharing,
)
from hf_cp_trainer.engine.probing import probed
from hf_cp_trainer.engine.sharded_model import CallPlace, Findings, ShardedModel
from hf_cp_trainer.engine.shards import (
    batch_positions,
    gather_other_lazy_inputs,
    shard_inputs,
    unshard_output,
    with_defaults,
)
from hf_cp_trainer.errors import UnsupportedError, announce
from hf_cp_trainer.layers.attention.interface import prepare_schedules
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.patch import Function, Undoable
from hf_cp_trainer.loss.logits.forecast import Forecast, Usage
from hf_cp_trainer.loss.logits.graph import Lazy, Shard
from hf_cp_trainer.loss.logits.tensor import ShardedLogits
from hf_cp_trainer.memory.measurement import Workload
from hf_cp_trainer.memory.planner import MemoryOffer
from hf_cp_trainer.memory.release import release
from hf_cp_trainer.model.introspection import named, trainable
from hf_cp_trainer.model.parts import ModelParts, vocabulary
from hf_cp_trainer.model.users_code import has_hook
from hf_cp_trainer.plan.batch import MEDIA_STATES, OWN_KEYS, Inputs, media_keys, segments_of, tokens_of
from hf_cp_trainer.plan.boundaries import non_padding_tokens
from hf_cp_trainer.plan.shard_plan import ShardPlan


class DecoderRecord(NamedTuple):
    """What the ranks agree on as the decoder begins. But for `structure`, each field's minimum holds for all."""

    kept_bytes: int  # these three are the rank's `MemoryOffer`
    layers_not_recomputed: int
    layers_kept_gathered: int
    can_shard_logits: bool
    lacks_media_states: bool  # for cross-attention
    structure: int  # a hash of the documents, padding and prefix tree, which must be the same within a CP group


def shard_decoder(decoder: nn.Module, call: Call) -> Undoable:
    """Make the decoder's `forward` run on this rank's shard."""
    forward = call.model.forwards[decoder]

    @wraps(forward)
    def sharded(*args: Any, **kwargs: Any) -> Any:
        inputs = named(forward, args, kwargs)
        assert inputs is not None
        return run_decoder(call, forward, inputs)

    return patched(decoder, "forward", wraps(forward)(torch.compiler.disable(sharded)))


def run_decoder(call: Call, forward: Function, inputs: Inputs) -> Any:
    """Shard the inputs, run the layers, and return the output as one process would have it."""
    model = call.model
    parts = call.parts
    step = call.step
    inputs, plan = _read_inputs(call, forward, inputs)
    plan = plan_with_shared_prefixes(call, inputs, plan)
    agreed = _agree_on_memory(call, inputs, plan)

    inputs = gather_other_lazy_inputs(inputs)
    with probed(model, forward) as positions_skip_padding:
        if plan.tree is not None and model.findings.looks_ahead:  # the first call's probe has only now shown it
            plan = without_sharing(plan, LOOKS_AHEAD)
        positions = batch_positions(inputs.get("position_ids"), plan, positions_skip_padding)
        inputs = with_defaults(forward, inputs, plan.batch, positions)
        batch_inputs = inputs
        if plan.tree is not None:
            log_first_saving(call, plan.tree)
            inputs = distinct_inputs(inputs, plan.tree, plan.cp.device)
        if inputs.get(MEDIA_STATES) is None and not agreed.lacks_media_states:
            inputs = with_zero_media_states(forward, inputs, plan.segments, parts, call.job)
        context = call.context = _make_context(call, plan, positions, inputs)
        local_inputs = _with_features_requiring_grad(parts, shard_inputs(inputs, plan, call.job, step.exits))
        call.merge.has_ended = True
        if call.frees_gathered_inputs:
            _free_gathered_inputs(call, batch_inputs, inputs)
        with model.applying(model.patches.decoder, call), context.active(), step.randomness.own(parts.decoder.training):
            prepare_schedules(local_inputs.get("attention_mask"), context)
            output = forward(**local_inputs)
    _record_kernels(model, context)
    for observe in model.observers:
        observe(plan.segments)

    stays_sharded = agreed.can_shard_logits or call.returns_only_loss
    unshard_hidden = partial(_sharded_hidden, call, context) if stays_sharded else plan.all_gather
    return unshard_output(output, plan, unshard_hidden, type(parts.decoder).__name__)


def _agree_on_memory(call: Call, inputs: Inputs, plan: ShardPlan) -> DecoderRecord:
    """Exchange the ranks' records, set the call's memory plan, and return what holds for all."""
    parts = call.parts
    planner = call.step.memory
    workload = Workload.of(parts, call.job.config, plan, inputs, has_media=bool(media_keys(call.batch.inputs)))
    own_record = DecoderRecord(
        *planner.offer(parts, workload),
        can_shard_logits=_can_shard_logits(call.model),
        lacks_media_states=inputs.get(MEDIA_STATES) is None,
        structure=_fingerprint_structure(plan),
    )
    records = call.rendezvous.all_gather(own_record)
    if call.differs_within_a_group([record.structure for record in records]):
        raise ValueError(
            "The ranks of a CP group found different shared prefixes or documents, so their masks, positions or media "
            "differ. Change the batch in the collator, or for prefixes set `share_prefixes=False`."
        )
    agreed = minimum(records)
    offer = MemoryOffer(agreed.kept_bytes, agreed.layers_not_recomputed, agreed.layers_kept_gathered)
    call.memory = planner.plan(parts, workload, offer)
    return agreed


def _fingerprint_structure(plan: ShardPlan) -> int:
    """Hash the documents, the padding and the tree, from which each rank derives what it sends and receives."""
    documents = [plan.batch.begin, plan.batch.non_padding] if plan.cp.size > 1 else []
    return fingerprint(documents if plan.tree is None else [*documents, plan.tree.indices])


def _read_inputs(call: Call, forward: Function, inputs: Inputs) -> tuple[Inputs, ShardPlan]:
    """Return the decoder's checked inputs and their plan. It is the call's, unless the model changed the tokens."""
    parts = call.parts
    plan = call.plan
    is_first_call = not call.rendezvous.has_exchanged
    if parts.family.embed:
        inputs = dict(parts.family.embed(parts.decoder, inputs))
    inputs = without_empty_cache(inputs, is_first_call)
    tokens = tokens_of(inputs)
    assert tokens is not None
    shape_has_changed = plan.segments.shape != tokens.shape[:2]
    if is_first_call and shape_has_changed and (plan.segments.is_packed or call.returns_only_loss):
        raise UnsupportedError(
            f"The batch has {plan.segments.shape} tokens, but {type(parts.decoder).__name__} got "
            f"{tuple(tokens.shape[:2])}. A merge that changes the length belongs in `prepare_model_inputs_for_cp`, "
            "which must also return the expanded `labels`."
        )
    if shape_has_changed or not is_first_call:
        plan = ShardPlan.of(plan.cp, segments_of(inputs), call.job.layout)
    elif isinstance(mask := inputs.get("attention_mask"), Tensor):
        non_padding = non_padding_tokens({"attention_mask": mask}, plan.segments.shape)
        if not non_padding.equal(plan.segments.non_padding):  # the model has hidden more tokens
            plan = replace(plan, segments=replace(plan.segments, non_padding=non_padding))
    inputs = {key: value for key, value in inputs.items() if key not in OWN_KEYS}  # the segments hold what they say
    check_decoder_call(parts, call.job, forward, inputs, plan.segments, _scores_padding(call))
    return inputs, plan


def _scores_padding(call: Call) -> bool:
    return call.loss is not None and call.loss.scores_padding


def _can_shard_logits(model: ShardedModel) -> bool:
    """Whether the head may run after the model's call has ended. DDP and a model's own FSDP2 must see it inside."""
    job = model.job
    mesh = job.mesh
    head = model.parts.head
    if head is None or not job.config.shard_logits or not vocabulary(head) or is_sharded(head):
        return False
    is_ddp = mesh.cp.size == 1 and mesh.world.size > 1
    if not job.fsdp and (is_ddp or isinstance(model.parts.model, FSDPModule)):
        return False
    return not any(map(has_hook, head.modules()))  # a hook expects all the logits, during the call


def _make_context(call: Call, plan: ShardPlan, positions: Tensor, inputs: Inputs) -> ShardContext:
    """Collect what the layers need to know of this call."""
    ulysses, ring = call.job.attention_groups(call.parts)
    reads_only_targets = call.returns_only_loss and call.model.findings.reads_only_targets
    context = ShardContext(
        plan,
        ulysses,
        ring,
        call.job.config,
        positions=positions,
        input_ids=inputs.get("input_ids"),
        query_scale=call.parts.family.query_scale,
        passed_keys=frozenset(inputs),
        padding_matters=_scores_padding(call) or not reads_only_targets,
        gather_keys=call.job.gather_keys,
        budget=call.memory.budget(),
    )
    if (mesh := call.job.mesh.in_tp_blocks) is None:
        return context
    ulysses, ring = call.job.attention_groups(call.parts, mesh)
    return replace(context, in_tp_blocks=replace(context, plan=plan.merged_into(mesh.cp), ulysses=ulysses, ring=ring))


def add_noise_before_sharding(embedding: nn.Module, call: Call) -> Undoable:
    """Run an embedding with NEFTune on the full batch, and give the decoder its shard of the result.

    NEFTune scales its noise by the sequence's length, and draws it from the generator that the ranks share.
    """
    input_ids = call.context.input_ids
    if input_ids is None or not (embedding.training and hasattr(embedding, "neftune_noise_alpha")):
        return nullcontext()
    ready = [call.context.plan.layout.shard(embedding(input_ids))]
    return calls_replaced(embedding, lambda ids: ready.pop() if ready else call_with_hooks(embedding, ids))


def _with_features_requiring_grad(parts: ModelParts, inputs: Inputs) -> Inputs:
    """Make backward run through all layers if a tower is trainable, even for a batch without media.

    Another replica's batch may have media, and FSDP2 needs all replicas to run the same layers' backward.
    """
    if not (torch.is_grad_enabled() and any(map(trainable, parts.towers().values()))):
        return inputs
    features = {key: inputs.get(key) for key in ("inputs_embeds", MEDIA_STATES)}
    frozen = {key: x for key, x in features.items() if x is not None and not x.requires_grad}
    return inputs | {key: x.detach().requires_grad_() for key, x in frozen.items()}


def _free_gathered_inputs(call: Call, batch_inputs: Inputs, unsharded_inputs: Inputs) -> None:
    """Free the features and embeddings of the full batch, and of the full tree if it runs as one.

    The model's local variables still refer to them, but a family that we know does not read them again.
    """
    call.merge.table.sources.clear()
    if not (call.parts.family.towers and call.model.findings.towers.shared):
        return
    unused = [] if unsharded_inputs is batch_inputs else [batch_inputs]
    if call.job.mesh.cp.size > 1:  # on one rank these are the layers' own inputs
        unused.append(unsharded_inputs)
    for inputs in unused:
        tensors = (inputs.get("inputs_embeds"), *(inputs.get("deepstack_visual_embeds") or ()))
        release(x for x in tensors if type(x) is Tensor)


def _record_kernels(model: ShardedModel, context: ShardContext) -> None:
    """Note which kernels the first call has run, and say so on a GPU."""
    if model.findings.kernels:
        return
    kinds = [f"{kind}: {', '.join(sorted(names))}" for kind, names in context.kernels.items()]
    if any(is_liger_code(module.forward) for module in model.parts.layers.modules()):
        kinds.append("others: Liger")
    model.findings.kernels = "; ".join(kinds) or "the model's own"
    if context.device.type != "cpu":
        announce(f"Kernels for {model.findings.kernels}.")


def _sharded_hidden(call: Call, context: ShardContext, hidden: Tensor) -> Tensor:
    """Return the last hidden state with the full batch's shape. Each rank still holds only its own tokens'."""
    if hidden.ndim != 3:
        return context.plan.all_gather(hidden)
    findings = call.model.findings if call.returns_only_loss else Findings()  # other calls say nothing of its needs
    findings.reads_only_targets = True
    on_read = partial(setattr, findings, "reads_only_targets", False)
    shard = Shard(context, hidden, vocabulary(call.parts.head), on_read, _forecast(call, context))
    return ShardedLogits.of(Lazy.of(shard, context.plan.batch.shape, 2))


def _forecast(call: Call, context: ShardContext) -> Forecast:
    """Expect the logits to be read as those of the same call were in the last such step, and note how they are."""
    step = call.step
    has_gradient = torch.is_grad_enabled()
    step.decoder_calls[call.parts.model, has_gradient] += 1
    place = CallPlace(step.training, has_gradient, step.decoder_calls[call.parts.model, has_gradient])
    input_ids = call.batch.inputs.get("input_ids")
    has_own_ids = isinstance(input_ids, Tensor) and input_ids.shape == context.plan.batch.shape
    usages = call.model.findings.logit_usages
    forecast = Forecast(usages.get(place, Usage()), input_ids if has_own_ids else None)
    usages[place] = forecast.usage
    return forecast
