"""Shards the decoder's inputs along the sequence, and gathers its outputs."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_cp_trainer.compat.torch import gradient_hooks, tree_leaves, tree_map_only
from hf_cp_trainer.engine.cross_attention import MEDIA_MASKS
from hf_cp_trainer.engine.job import Job
from hf_cp_trainer.errors import USE_TRAINER, UnsupportedError
from hf_cp_trainer.media.lazy_embeddings import LazyEmbeddings
from hf_cp_trainer.model.introspection import accepts, is_library_code, parameters
from hf_cp_trainer.plan.batch import FILLS, MEDIA_STATES, Inputs
from hf_cp_trainer.plan.layout import Layout
from hf_cp_trainer.plan.segments import NONE, Segments
from hf_cp_trainer.plan.shard_plan import ShardPlan
from hf_cp_trainer.tensors import upload

REPLICATED_KEYS = ("logits_to_keep", MEDIA_STATES)  # every rank gets these as they are
_FILLS = FILLS | {"visual_pos_masks": False}


def token_axis(name: str, x: Tensor, segments: Segments) -> int | None:
    """Return the sequence axis of a decoder's input, or `None` if it has no value per token."""
    if name == "position_ids":
        return x.ndim - 1
    if name in MEDIA_MASKS:
        return 2 if x.ndim == 4 else None
    return 1 if x.shape[:2] == segments.shape and name not in REPLICATED_KEYS else None


def with_defaults(forward: Callable[..., object], inputs: Inputs, segments: Segments, positions: Tensor) -> Inputs:
    """Add the inputs that the decoder would otherwise derive from its own shard, such as the positions."""
    defaults = {"position_ids": positions, "use_cache": False}
    if inputs.get("attention_mask") is None:  # without one, transformers reads the zigzag's jump as a boundary
        defaults["attention_mask"] = torch.ones_like(segments.non_padding, dtype=torch.long, device=positions.device)
    defaults = {key: value for key, value in defaults.items() if accepts(forward, key)}
    if "logits_to_keep" in parameters(forward):  # a decoder that drops early tokens itself would drop the wrong ones
        defaults["logits_to_keep"] = None
    return inputs | defaults


def batch_positions(given: Tensor | None, plan: ShardPlan, skip_padding: bool) -> Tensor:
    """Return `[..., batch, length]` positions: those that were given, or else the ones that the model would count."""
    segments = plan.batch
    batch_size, length = segments.shape
    if given is None and skip_padding:
        given = (segments.non_padding.cumsum(1) - 1).clamp(min=0)
    elif given is None:
        given = torch.arange(length) - segments.begin
    positions = torch.atleast_2d(given.to(plan.cp.device))
    return positions.expand(*positions.shape[:-2], batch_size, -1).contiguous()


def gather_other_lazy_inputs(inputs: Inputs) -> Inputs:
    """Turn the lazy tensors among the inputs into real ones, but for the embeddings and DeepStack's features."""

    def resolve(key: str, x: LazyEmbeddings) -> Tensor:
        return x if x.is_lazy and key in ("inputs_embeds", "deepstack_visual_embeds") else x.gathered(key)

    has_lazy = [key for key, value in inputs.items() if any(isinstance(x, LazyEmbeddings) for x in tree_leaves(value))]
    return inputs | {key: tree_map_only(LazyEmbeddings, partial(resolve, key), inputs[key]) for key in has_lazy}


def shard_inputs(inputs: Inputs, plan: ShardPlan, job: Job, step_exits: ExitStack) -> Inputs:
    """Return this rank's shard of each input that has a value for each token."""
    layout = plan.layout
    local = dict(inputs)
    if inputs.get("deepstack_visual_embeds") is not None:
        local["deepstack_visual_embeds"] = _shard_deepstack(inputs, layout)
    masks = inputs.get("attention_mask")
    if isinstance(masks, Mapping):  # one for each kind of layer; a recurrent layer's is the 2-D padding mask
        local["attention_mask"] = {
            kind: layout.shard(x, 1, FILLS["attention_mask"]) if isinstance(x, Tensor) and x.ndim == 2 else x
            for kind, x in masks.items()
        }

    found = {key: token_axis(key, x, plan.segments) for key, x in inputs.items() if isinstance(x, Tensor)}
    axes = {key: axis for key, axis in found.items() if axis is not None}
    integer_axes = {key: axis for key, axis in axes.items() if not inputs[key].is_floating_point()}
    if layout.cp_size > 1:
        local |= _shard_by_torch(inputs, integer_axes, plan, job, step_exits)
    for key, axis in axes.items():  # in the same order on every rank, since fetching features communicates
        if isinstance(inputs[key], LazyEmbeddings):
            flat_indices = torch.arange(layout.batch_size * layout.length).view(layout.batch_size, -1)
            local[key] = inputs[key].fetch_local(layout.all_shards(flat_indices)).unflatten(0, layout.local_shape)
        elif key not in integer_axes:  # torch resizes its buffers outside autograd, so these are sharded here
            local[key] = layout.shard(inputs[key], axis, _FILLS.get(key))
    return local


def _shard_by_torch(inputs: Inputs, axes: dict[str, int], plan: ShardPlan, job: Job, step_exits: ExitStack) -> Inputs:
    """Let `context_parallel` shard private copies of the inputs in place, until the step ends.

    It is given an axis of chunks and not of tokens, because torch 2.11 lists its index in Python.
    """
    cp = plan.cp
    buffers = {key: plan.layout.for_torch(inputs[key], axis, _FILLS.get(key)) for key, axis in axes.items()}
    chunk_numbers = torch.arange(2 * cp.size, device=cp.device)[None].clone()
    step_exits.enter_context(job.buffers_sharded([*buffers.values(), chunk_numbers], [*axes.values(), 1]))
    if chunk_numbers[0].tolist() != [cp.rank, 2 * cp.size - 1 - cp.rank]:
        raise UnsupportedError("Torch's context-parallel load balancing is turned off. Leave it on.")
    return {key: buffers[key].flatten(axis, axis + 1) for key, axis in axes.items()}


def _shard_deepstack(inputs: Inputs, layout: Layout) -> list[Tensor]:
    """Return this rank's part of DeepStack's features, which have an entry for each visual token."""
    is_visual = inputs["visual_pos_masks"].reshape(layout.batch_size, layout.length, -1)[..., 0]
    numbers = (is_visual.flatten().cumsum(0).view_as(is_visual) - 1).where(is_visual, NONE).cpu()
    wanted = [shard[shard != NONE] for shard in layout.all_shards(numbers, fill=NONE)]
    return [
        x.fetch_local(wanted)
        if isinstance(x, LazyEmbeddings)
        else x.index_select(0, upload(wanted[layout.rank], x.device))
        for x in inputs["deepstack_visual_embeds"]
    ]


def unshard_output(output: Any, plan: ShardPlan, unshard_hidden: Callable[[Tensor], Tensor], owner: str) -> Any:
    """Return the decoder's output as one process would have it. `unshard_hidden` handles the last hidden state."""
    layout = plan.layout
    hidden = output if isinstance(output, Tensor) else output[0]
    unsharded = {id(hidden): unshard_hidden(hidden)}

    def unshard(name: str, x: Tensor) -> Tensor:
        if id(x) not in unsharded and (layout.cp_size > 1 or plan.tree is not None):
            if x.ndim == 2 and len(x) == layout.num_local_tokens:  # router logits
                unsharded[id(x)] = plan.all_gather(x.unflatten(0, layout.local_shape)).flatten(0, 1)
            elif x.shape[:2] == layout.local_shape:
                unsharded[id(x)] = _refuse_gradient_hooks(plan.all_gather(x), x, name)
            else:
                raise UnsupportedError(
                    f"{owner} returns `{name}`, which has no value per token and so cannot be put together from the "
                    f"ranks. {USE_TRAINER if layout.cp_size > 1 else 'Set `share_prefixes=False`.'}"
                )
        return unsharded.get(id(x), x)

    if not isinstance(output, Mapping):
        return tree_map_only(Tensor, partial(unshard, "an output"), output)
    for name in list(output):
        output[name] = tree_map_only(Tensor, partial(unshard, name), output[name])  # type: ignore[index]
    return output


def _refuse_gradient_hooks(gathered: Tensor, local: Tensor, name: str) -> Tensor:
    """Return `gathered`, and make backward raise if the user has put a hook on it.

    The later layers read `local`, so their gradient would bypass that hook.
    """
    if not local.requires_grad:
        return gathered
    gathered.register_hook(lambda _: None).remove()  # makes the table
    hooks = gradient_hooks(gathered)

    def check(_: Tensor) -> None:
        if not all(map(is_library_code, hooks.values())):
            raise UnsupportedError(
                f"`{name}` is gathered from the ranks, and the layers' gradient does not pass a hook on it. Register "
                "the hook inside a forward hook of the layer, where it sees this rank's tokens."
            )

    local.register_hook(check)
    return gathered
