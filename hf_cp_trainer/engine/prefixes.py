"""Deciding whether a call of the decoder runs as a prefix tree, and giving the decoder the tree's tokens."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TypeGuard

import torch
from torch import Tensor

from hf_cp_trainer.compat.torch import BatchNorm, tree_leaves
from hf_cp_trainer.engine.call import Call, warn_not_shared
from hf_cp_trainer.engine.sharded_model import ShardedModel
from hf_cp_trainer.engine.shards import batch_positions, token_axis
from hf_cp_trainer.errors import UnsupportedError, announce
from hf_cp_trainer.layers.attention.masks import Mask
from hf_cp_trainer.layers.attention.schedule import KeyRanges
from hf_cp_trainer.layers.recurrent import scans_take_state
from hf_cp_trainer.layers.rope import largest_position_by_token, long_ropes
from hf_cp_trainer.layers.sharing import layer_that_cannot_share
from hf_cp_trainer.media.encoders import find_encoders
from hf_cp_trainer.media.lazy_embeddings import LazyEmbeddings
from hf_cp_trainer.media.merge_hook import has_merge_hook
from hf_cp_trainer.media.placeholders import token_sources
from hf_cp_trainer.model.introspection import is_custom
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.model.users_code import has_users_code_inside
from hf_cp_trainer.plan.batch import LABEL_KEYS, MEDIA_STATES, Inputs, media_keys
from hf_cp_trainer.plan.segments import Segments
from hf_cp_trainer.plan.shard_plan import ShardPlan
from hf_cp_trainer.plan.tree import PrefixTree
from hf_cp_trainer.tensors import upload

DEEPSTACK = "deepstack_visual_embeds"
LOOKS_AHEAD = "its attention sees later tokens"


class _CannotShare(Exception):
    """A tree would not be exact. The message is the reason."""


def plan_with_shared_prefixes(call: Call, inputs: Inputs, plan: ShardPlan) -> ShardPlan:
    """Return the plan as a prefix tree, if that is exact and saves enough. This does not communicate.

    Args:
        call: It has found whether the sequences begin with the same token ids.
        inputs: The decoder's, for the full batch.
        plan: The one for those inputs.
    """
    if not call.has_common_prefixes:
        return plan
    try:
        _check_can_share(call, inputs, plan.segments)
        identities = list(_token_identities(call, inputs, plan))
    except _CannotShare as reason:
        return without_sharing(plan, str(reason))
    masks = list(_relative_key_ranges(inputs, plan))
    identities += [bound for ranges in masks for bound in ranges]
    lookahead = torch.stack([ranges.high for ranges in masks]).amax(0) - 1 if masks else None
    tree = PrefixTree.find(plan.segments, identities, lookahead)
    return plan if tree is None else plan.sharing(tree)


def without_sharing(plan: ShardPlan, reason: str) -> ShardPlan:
    """Return the plan that runs every sequence in full, and log why."""
    warn_not_shared(reason)
    if plan.tree is None:
        return plan
    return ShardPlan.of(plan.cp, plan.batch, type(plan.layout), plan.targets, plan.scale)


def log_first_saving(call: Call, tree: PrefixTree) -> None:
    """Say what the trained model's first tree has saved."""
    findings = call.model.findings
    if not findings.saved_fraction and call.parts.model is call.step.trained:
        findings.saved_fraction = tree.saved_fraction
        announce(
            f"Shared prefixes are computed once. This batch has {len(tree.indices):,} tokens, of which "
            f"{len(tree.sources):,} are distinct: {tree.saved_fraction:.0%} are saved."
        )


def doubt_about_sharing(model: ShardedModel) -> str | None:
    """Return why a pack's common prefixes might take their memory more than once, or `None` if they will not."""
    parts = model.parts
    if parts.custom or any(map(has_merge_hook, parts.chain)) or has_users_code_inside(parts):
        return "the model has a hook or a module of yours"
    if parts.find(long_ropes):
        return "the model's RoPE depends on each document's length"
    if not parts.find(scans_take_state):
        return "the model's scans repeat each prefix"
    if not _is_known_to_share_media(parts):
        return "the model's tower has BatchNorm, or no registered splitter"
    return _obstacle(model)


def _is_known_to_share_media(parts: ModelParts) -> bool:
    """Whether equal pixels are sure to be recognised. A tower without a registered splitter may fail its trial."""
    encoders = parts.find(find_encoders)
    vision_modules = [module for encoder in encoders if encoder.kind != "audio" for module in encoder.modules()]
    return not encoders or (bool(parts.family.towers) and not any(isinstance(x, BatchNorm) for x in vision_modules))


def _obstacle(model: ShardedModel) -> str | None:
    """Return why the model or the options rule a tree out for every batch, if they do."""
    parts = model.parts
    if layer := parts.find(layer_that_cannot_share):
        return f"the model has {layer}"
    if model.findings.looks_ahead:
        return LOOKS_AHEAD
    if model.job.config.strategy == "transformer_engine":
        return "Transformer Engine's ring cannot attend in a tree"
    return None


def _check_can_share(call: Call, inputs: Inputs, segments: Segments) -> None:
    """Raise if the model, the options or the kind of batch rule a tree out."""
    parts = call.parts
    if obstacle := _obstacle(call.model):
        raise _CannotShare(obstacle)
    if inputs.get("is_causal") is False:
        raise _CannotShare(LOOKS_AHEAD)
    if inputs.get(MEDIA_STATES) is not None:
        raise _CannotShare("each sequence cross-attends to its own media")
    if parts.embedding is not None and parts.embedding.training and hasattr(parts.embedding, "neftune_noise_alpha"):
        raise _CannotShare("NEFTune gives each its own noise")
    if names := [name for name, x in call.batch.inputs.items() if _names_each_sequence(x, segments)]:
        raise _CannotShare(f"`{names[0]}` treats each in its own way")
    wants_states = inputs.get("output_hidden_states") or getattr(parts.config, "output_hidden_states", False)
    if (
        wants_states and call.job.mesh.cp.size == 1 and torch.is_grad_enabled()
    ):  # with more ranks they are copies anyway
        raise _CannotShare("the hidden states that you asked for would be copies, which get no gradient")
    if segments.is_packed and not segments.non_padding[:, 0].all():
        raise _CannotShare("a pack is padded on the left")


def _names_each_sequence(x: object, segments: Segments) -> bool:
    """Whether an argument is a list with a name for each sequence, as PEFT's `adapter_names` is."""
    return isinstance(x, list | tuple) and len(x) == segments.shape[0] and all(isinstance(name, str) for name in x)


def _token_identities(call: Call, inputs: Inputs, plan: ShardPlan) -> Iterator[Tensor]:
    """Yield `[batch, length]` host integers in which two tokens agree only if the decoder gets the same for both."""
    segments = plan.segments
    for name, x in inputs.items():
        if not isinstance(x, Tensor) or name in LABEL_KEYS or token_axis(name, x, segments) is None:
            continue
        if name == "position_ids":
            yield from batch_positions(x, plan, skip_padding=False).cpu().view(-1, *segments.shape)
        elif _is_lazy(x):
            yield from x.ids.reshape(*segments.shape, -1).unbind(2)
        elif not x.is_floating_point():
            yield from x.cpu().reshape(*segments.shape, -1).unbind(2)
        else:
            yield _sources_of_values(call, name, segments)
            yield _checksums(x)
    for features in inputs.get(DEEPSTACK) or ():
        is_visual = inputs["visual_pos_masks"].reshape(*segments.shape, -1)[..., 0].cpu()
        ids = features.ids if _is_lazy(features) else _checksums(features[None])[0]
        yield torch.zeros(segments.shape, dtype=torch.long).masked_scatter_(is_visual, ids.long())
    if segments.is_packed:  # each document's length then decides its frequencies
        for rope in call.parts.find(long_ropes):
            positions = batch_positions(inputs.get("position_ids"), plan, skip_padding=False)
            yield largest_position_by_token(segments, positions, rope)


def _is_lazy(x: Tensor) -> TypeGuard[LazyEmbeddings]:
    return isinstance(x, LazyEmbeddings) and x.is_lazy


def _sources_of_values(call: Call, name: str, segments: Segments) -> Tensor:
    """Return for each token an id of what its values in an ordinary tensor, such as `inputs_embeds`, were made from.

    Equal values alone prove nothing. They may come from different weights or pixels, whose gradients differ.
    """
    given = call.batch.inputs
    input_ids = given.get("input_ids")
    embeddings = [] if call.parts.embedding is None else [call.parts.embedding]
    has_hooks = call.users_code.hooks_any([*call.modules[1:], *embeddings])
    is_users = name in given or any(map(is_custom, call.modules)) or has_hooks
    if is_users or input_ids is None or input_ids.shape != segments.shape:
        raise _CannotShare(f"your code makes `{name}`, and equal values in it may need different gradients")
    if not media_keys(given):
        return input_ids.cpu()
    sources = token_sources(input_ids.cpu(), call.parts.outer.config, call.towers.repeats)
    if sources is None:
        raise _CannotShare("it is not known which tokens stand for which media")
    return sources


def _checksums(x: Tensor) -> Tensor:
    """Return on the host a checksum of each token's bits in a `[batch, length, ...]` tensor."""
    words = x.detach().reshape(*x.shape[:2], -1).contiguous().view(torch.int16)
    return words.sum(-1, dtype=torch.int16).cpu()


def _relative_key_ranges(inputs: Inputs, plan: ShardPlan) -> Iterator[KeyRanges]:
    """Yield each mask that the model has made ahead of its decoder, with the keys counted from their query."""
    queries = torch.arange(plan.segments.shape[1])
    for mask in tree_leaves(inputs):
        if isinstance(mask, Mask):
            with suppress(UnsupportedError):  # a mask is refused only if a layer uses it
                low, high = mask.key_ranges(plan.segments, plan.cp.device)
                yield KeyRanges(low - queries, high - queries)


def distinct_inputs(inputs: Inputs, tree: PrefixTree, device: torch.device) -> Inputs:
    """Return the decoder's inputs for the tree, as one sequence. Lazy embeddings stay lazy."""
    batch = tree.batch
    sources = upload(tree.sources, device)

    def take(name: str, x: object) -> object:
        if not isinstance(x, Tensor) or token_axis(name, x, batch) is None:
            return x
        if name == "position_ids":
            return x.flatten(-2)[..., None, sources]
        return x.flatten(0, 1)[tree.sources if isinstance(x, LazyEmbeddings) else sources][None]

    distinct = {name: take(name, x) for name, x in inputs.items()}
    if isinstance(masks := inputs.get("attention_mask"), dict):  # one for each kind of layer
        distinct["attention_mask"] = {kind: take("attention_mask", x) for kind, x in masks.items()}
    if inputs.get(DEEPSTACK) is not None:  # they have an entry for each visual token
        is_visual = inputs["visual_pos_masks"].reshape(len(tree.indices), -1)[:, 0].cpu()
        entries = (is_visual.cumsum(0) - 1)[tree.sources[is_visual[tree.sources]]]
        distinct[DEEPSTACK] = [x[entries] for x in inputs[DEEPSTACK]]
    return distinct
