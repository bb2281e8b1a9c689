"""One forward call of a model: its batch, read once and agreed on by the ranks, and all that follows from it."""

import zlib
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from torch import Tensor, nn

from hf_cp_trainer.compat.torch import tree_leaves, tree_map_only
from hf_cp_trainer.distributed.agreement import Rendezvous, together
from hf_cp_trainer.distributed.batches import broadcast_batches, fingerprint
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.engine.checks import check_no_cache
from hf_cp_trainer.engine.sharded_model import ShardedModel
from hf_cp_trainer.errors import warn_once
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.loss.standard import StandardLoss
from hf_cp_trainer.media.merge import Merge
from hf_cp_trainer.media.merge_hook import merge_media
from hf_cp_trainer.media.mrope import prepare_mrope
from hf_cp_trainer.media.towers import SharedTowers
from hf_cp_trainer.memory.planner import MemoryPlan
from hf_cp_trainer.model.introspection import accepts, has_active_dropout, is_custom
from hf_cp_trainer.model.parts import vocabulary
from hf_cp_trainer.model.users_code import UsersCode, has_backward_hooks_inside, has_users_code_inside
from hf_cp_trainer.plan.batch import OWN_KEYS, Batch, Inputs, media_keys, parse_batch
from hf_cp_trainer.plan.scale import COUNT, LossScale, count_targets
from hf_cp_trainer.plan.shard_plan import ShardPlan
from hf_cp_trainer.plan.tree import PrefixTree
from hf_cp_trainer.tensors import spans
from hf_cp_trainer.weights.units import check_same_media

LABELS = ("labels", "shift_labels")


class CallRecord(NamedTuple):
    """What the ranks compare as a call begins."""

    tokens: int  # a hash of `input_ids`, which must be the same within a CP group
    labels: int  # likewise
    media_keys: int  # a hash of the kinds of media in the batch
    users_code: int  # a hash of where the user's code is around the towers
    users_code_sees_shards: bool  # inside a decoder or a tower of the step
    users_code_would_see_tree: bool  # inside those of this model, on a batch with common prefixes


class Call:
    """One call of the model, or of a module between it and its decoder. Every rank must make it.

    Building it reads the batch, and is the call's first collective. `prepare` then merges the media and makes the plan.

    Attributes:
        modules: From the one that was called down to the decoder.
        lockstep: The ranks that make this call together: all, if FSDP2 holds the weights.
        own_keys: The keys of `OWN_KEYS` in this batch that the user's `forward` takes too.
        has_common_prefixes: The `input_ids` alone would make a prefix tree worthwhile, and the options allow one.
        rendezvous: The exchange at the start of the decoder, where the ranks learn of each other's errors.
        plan: Set by `prepare`.
        loss: Set by `prepare`, if the call has next-token labels.
        returns_only_loss: The model's own loss is all that the caller reads.
        frees_gathered_inputs: Nothing reads the full batch's embeddings and features once they are sharded.
        mrope: A context in which the model computes each packed document's own positions.
        context: That of the decoder's current call. A call of the model may make several.
        memory: The memory plan of the decoder's current call.
    """

    plan: ShardPlan
    context: ShardContext
    memory: MemoryPlan

    def __init__(self, model: ShardedModel, module: nn.Module, inputs: Inputs) -> None:
        assert model.step is not None
        self.model = model
        self.parts = model.parts
        self.job = model.job
        self.step = model.step
        self.modules = self.parts.below(module)
        self.lockstep = self.job.mesh.lockstep(self.parts.model)
        self.rendezvous = Rendezvous(self.lockstep)
        self.loss: StandardLoss | None = None
        self.frees_gathered_inputs = False
        self.mrope: AbstractContextManager = nullcontext()

        self._given_scale, self.returns_only_loss = self.step.take_hints(self.parts.model)

        taken = own_keys_taken(self.modules)
        batch, self.users_code = self._read_together(inputs)
        self.batch = batch.with_inputs({key: inputs[key] for key in taken if key in inputs})
        self.own_keys = frozenset(taken & self.batch.inputs.keys())
        if module not in self.parts.wrappers:
            self.batch = _with_full_gradients(self.batch, self.job.mesh.cp)

        input_ids = self.batch.inputs.get("input_ids")
        self.merge = Merge(
            self.parts, self.modules, self.users_code, self.job.mesh.cp, input_ids, self.has_common_prefixes
        )
        self.towers = SharedTowers(
            parts=self.parts,
            users=self.users_code,
            findings=model.findings.towers,
            randomness=self.step.randomness,
            step_exits=self.step.exits,
            table=self.merge.table,
            stays_lazy=self.merge.is_lazy,
            input_ids=input_ids,
            hidden=self.own_keys,
            chunk_values=self.job.config.thresholds.tower_chunk_values,
            has_common_prefixes=self.has_common_prefixes,
        )

    def _read_together(self, inputs: Inputs) -> tuple[Batch, UsersCode]:
        """Parse the batch, and compare it between the ranks. If any rank's is bad, all raise."""
        parts = self.parts
        peers = self.job.mesh.peers
        around_towers = self._modules_around_towers()
        with Rendezvous(self.lockstep) as rendezvous:
            check_no_cache(inputs, self.step, parts)
            batch = parse_batch(inputs, parts.conventions, self.step.segments)
            self.has_common_prefixes = self._finds_common_prefixes(batch)
            users_code = UsersCode.on_this_rank(around_towers)
            records = rendezvous.all_gather(self._record(inputs, users_code.digest(around_towers)))

        if self.differs_within_a_group([record.tokens for record in records]):
            raise ValueError(
                "The ranks of a CP group called the model with different `input_ids`. Change the batch in the "
                "collator, or draw only from the global generators of torch, NumPy or `random`."
            )
        if len({record.media_keys for record in records}) > 1:
            check_same_media(parts, media_keys(inputs))
        if self.differs_within_a_group([record.labels for record in records]):  # all take the first rank's
            (labels,) = broadcast_batches(peers, [{key: inputs[key] for key in LABELS if key in inputs}])
            with together(self.lockstep):
                batch = parse_batch(inputs | labels, parts.conventions, self.step.segments)
        if len({record.users_code for record in records}) > 1:  # such as logging on the first rank alone
            users_code = UsersCode.on_any_rank(around_towers, self.lockstep)
        self.model.findings.users_code_sees_shards |= any(record.users_code_sees_shards for record in records)
        if self.has_common_prefixes and any(record.users_code_would_see_tree for record in records):
            self.has_common_prefixes = False
            warn_not_shared("a hook or a module of yours inside the model would get all the sequences as one")
        return batch, users_code

    def _finds_common_prefixes(self, batch: Batch) -> bool:
        """Whether enough of the batch's documents begin with the same token ids. Their media may still differ."""
        input_ids = batch.inputs.get("input_ids")
        has_one_document = batch.segments.shape[0] == 1 and not batch.segments.is_packed
        if input_ids is None or has_one_document or not self.job.config.share_prefixes:
            return False
        tree = PrefixTree.find(batch.segments, [input_ids.cpu()])
        if tree is None:
            return False
        # A loss such as R-Drop's or SimCSE's compares two copies of each sequence, which only dropout makes differ.
        if tree.repeats_every_token and not self.returns_only_loss and has_active_dropout(self.parts.model):
            warn_not_shared("the batch has copies of each, which must draw their own dropout")
            return False
        return True

    def differs_within_a_group(self, values: list[int]) -> bool:
        """Whether two ranks that share a batch have different values, given one for each rank of `lockstep`."""
        return any(len(set(values[group])) > 1 for group in spans(len(values), self.job.mesh.peers.size))

    def _record(self, inputs: Inputs, users_code: int) -> CallRecord:
        mesh = self.job.mesh
        has_peers = mesh.peers.size > 1
        looks_inside = mesh.cp.size > 1 and self.parts.model is self.step.trained
        return CallRecord(
            tokens=fingerprint([inputs.get("input_ids")]) if has_peers else 0,
            labels=fingerprint([inputs.get(key) for key in LABELS]) if has_peers else 0,
            media_keys=zlib.crc32(repr(media_keys(inputs)).encode()),
            users_code=users_code,
            users_code_sees_shards=looks_inside and any(map(has_users_code_inside, self.step.models)),
            users_code_would_see_tree=self.has_common_prefixes
            and (has_users_code_inside(self.parts) or has_backward_hooks_inside(self.parts)),
        )

    def _modules_around_towers(self) -> list[nn.Module]:
        """Return the modules in which the user's code could see media features."""
        if not self.parts.towers():
            return []
        return [*self.modules, *(module for part in self.parts.encoders() for module in part.modules())]

    def run_merge_hook(self, modules: list[nn.Module]) -> LossScale:
        """Let a custom model merge its media into the batch. Return the loss's scale for the merged batch."""
        before = self.batch
        scale = self._given_scale or LossScale.given(before.inputs.get(COUNT))
        self.batch = merge_media(modules, before, self.parts.conventions)
        if self.batch.targets is before.targets:
            return scale
        replicas = self.job.mesh.replicas
        scale = scale.after_merge(count_targets(before.targets), count_targets(self.batch.targets), replicas)
        if COUNT in self.batch.inputs:
            self.batch = self.batch.with_inputs({COUNT: scale.tokens})
        return scale

    def prepare(self) -> None:
        """Merge a custom model's media, and make the plan and the loss."""
        parts = self.parts
        job = self.job
        owns_embeddings = self.batch.inputs.get("inputs_embeds") is None and not any(map(is_custom, self.modules))
        with job.autocast():
            scale = self.run_merge_hook(self.modules)
        self.batch, self.mrope = prepare_mrope(self.modules, self.batch)
        targets = self.batch.targets if parts.has_standard_loss else None
        host_targets = None if targets is None else targets.cpu()
        self.plan = ShardPlan.of(job.mesh.cp, self.batch.segments, job.layout, host_targets, scale)
        if targets is not None:
            self.loss = StandardLoss(parts, self.batch, self.plan)
        self.returns_only_loss &= self.loss is not None and vocabulary(parts.head) > 0
        self.frees_gathered_inputs = self.returns_only_loss and owns_embeddings


def warn_not_shared(reason: str) -> None:
    """Log once why a batch with common prefixes does not run as a tree."""
    warn_once(f"The sequences of a batch have common prefixes, but each runs in full, because {reason}.")


def own_keys_taken(modules: list[nn.Module]) -> set[str]:
    """Return those of our own keys that a `forward` of the user's takes, above the decoder."""
    forwards = [type(module).forward for module in modules[:-1] if is_custom(module)]
    return {key for key in OWN_KEYS if any(accepts(forward, key) for forward in forwards)}


def _with_full_gradients(batch: Batch, cp: Group) -> Batch:
    """Give inputs that require a gradient their full one on every rank, although a rank reads only a part of them."""
    differentiable = {
        key: value
        for key, value in batch.inputs.items()
        if any(isinstance(x, Tensor) and x.requires_grad for x in tree_leaves(value))
    }
    return batch.with_inputs(tree_map_only(Tensor, cp.mark_replicated, differentiable))
