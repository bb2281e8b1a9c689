"""From the decoder's whole inputs to this rank's shard of them, and from its outputs back to whole rows."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_cp_trainer.compat.torch import gradient_hooks, tree_leaves, tree_map_only
from hf_cp_trainer.engine.cross_attention import MEDIA_MASKS
from hf_cp_trainer.engine.step import Step
from hf_cp_trainer.errors import USE_TRAINER, UnsupportedError
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.media.lazy_rows import LazyRows
from hf_cp_trainer.model.introspection import accepts, is_library_code, parameters
from hf_cp_trainer.sequence.batch import FILLS, MEDIA_STATES, Inputs
from hf_cp_trainer.sequence.documents import Documents
from hf_cp_trainer.sequence.zigzag import Zigzag
from hf_cp_trainer.tensors import upload

WHOLE_KEYS = ("logits_to_keep", MEDIA_STATES)  # that every rank gets as they are


def token_axis(name: str, x: Tensor, documents: Documents) -> int | None:
    if name == "position_ids":
        return x.ndim - 1
    if name in MEDIA_MASKS:
        return 2 if x.ndim == 4 else None
    return 1 if x.shape[:2] == documents.real.shape and name not in WHOLE_KEYS else None


def with_defaults(forward: Callable[..., Any], inputs: Inputs, documents: Documents, positions: Tensor) -> Inputs:
    """Spell out what the decoder would otherwise work out from the tokens that it sees."""
    defaults = {"position_ids": positions, "use_cache": False}
    if inputs.get("attention_mask") is None:  # without one, transformers reads the zigzag's jump as a boundary
        defaults["attention_mask"] = torch.ones_like(documents.real, dtype=torch.long, device=positions.device)
    defaults = {key: value for key, value in defaults.items() if accepts(forward, key)}
    if "logits_to_keep" in parameters(forward):  # a decoder that drops early tokens itself would drop the wrong ones
        defaults["logits_to_keep"] = None
    return inputs | defaults


def whole_positions(given: Tensor | None, documents: Documents, skip_padding: bool, device: torch.device) -> Tensor:
    """`[..., rows, length]`: those that were given, or else the ones that the model would count itself."""
    rows, length = documents.real.shape
    if given is None:
        given = (documents.real.cumsum(1) - 1).clamp(min=0) if skip_padding else torch.arange(length) - documents.first
    positions = torch.atleast_2d(given.to(device))
    return positions.expand(*positions.shape[:-2], rows, -1).contiguous()


def settled(inputs: Inputs) -> Inputs:
    """Keep the embeddings and DeepStack's features lazy, if they still are. Make all other rows real."""

    def settle(key: str, x: LazyRows) -> Tensor:
        return x if x.is_lazy and key in ("inputs_embeds", "deepstack_visual_embeds") else x.gathered(key)

    has_lazy = [key for key, value in inputs.items() if any(isinstance(x, LazyRows) for x in tree_leaves(value))]
    return inputs | {key: tree_map_only(LazyRows, partial(settle, key), inputs[key]) for key in has_lazy}


def shard_inputs(inputs: Inputs, context: ShardContext, step: Step) -> Inputs:
    layout, local = context.layout, dict(inputs)
    if (features := inputs.get("deepstack_visual_embeds")) is not None:  # one row for each visual token
        visual = inputs["visual_pos_masks"].reshape(layout.rows, layout.length, -1)[..., 0]
        by_rank = _by_rank(layout, (visual.flatten().cumsum(0).view_as(visual) - 1).where(visual, -1).cpu(), fill=-1)
        wanted = [places[places >= 0] for places in by_rank]
        local["deepstack_visual_embeds"] = [
            x.own_rows(wanted) if isinstance(x, LazyRows) else x.index_select(0, upload(wanted[layout.rank], x.device))
            for x in features
        ]
    if layout.size == 1:
        return local
    if isinstance(masks := inputs.get("attention_mask"), Mapping):  # by kind of layer; a recurrent one's is the padding
        local["attention_mask"] = {
            kind: layout.shard(x, 1, FILLS["attention_mask"]) if isinstance(x, Tensor) and x.ndim == 2 else x
            for kind, x in masks.items()
        }

    found = {key: token_axis(key, x, context.documents) for key, x in inputs.items() if isinstance(x, Tensor)}
    axes = {key: axis for key, axis in found.items() if axis is not None}
    fills = FILLS | {"visual_pos_masks": False}
    # Torch shards private copies of the integer tensors, in place and outside autograd. It gets whole chunks, because
    # torch 2.11 lists the index in Python. The other tensors are sharded here, by the same index.
    buffers = {
        key: layout.pad(inputs[key], axis, fills.get(key)).unflatten(axis, (layout.chunks, -1))
        for key, axis in axes.items()
        if not inputs[key].is_floating_point()
    }
    index = torch.arange(layout.chunks, device=context.cp.device)[None].clone()
    step.exits.enter_context(step.job.buffers_sharded([*buffers.values(), index], [*map(axes.__getitem__, buffers), 1]))
    if index[0].tolist() != [layout.rank, layout.chunks - 1 - layout.rank]:
        raise UnsupportedError("Torch's context-parallel load balancing is turned off. Leave it on.")
    for key, axis in axes.items():
        if key in buffers:
            local[key] = buffers[key].flatten(axis, axis + 1)
        elif isinstance(inputs[key], LazyRows):
            places = torch.arange(layout.rows * layout.length).view(layout.rows, -1)
            local[key] = inputs[key].own_rows(_by_rank(layout, places)).unflatten(0, (layout.rows, -1))
        else:
            local[key] = layout.shard(inputs[key], axis, fills.get(key))
    return local


def _by_rank(layout: Zigzag, x: Tensor, fill: int | None = None) -> list[Tensor]:
    """Each rank's part of `[rows, length]`, flat."""
    return list(layout.pad(x, fill=fill).flatten()[layout.addresses])


def unshard_output(output: Any, context: ShardContext, whole_hidden: Callable[[Tensor], Tensor], owner: str) -> Any:
    """Return the decoder's output as one process would have it. `whole_hidden` does that for the last hidden state."""
    hidden, layout = output if isinstance(output, Tensor) else output[0], context.layout
    done = {id(hidden): whole_hidden(hidden)}

    def unshard(name: Any, x: Tensor) -> Tensor:
        if id(x) not in done and layout.size > 1:
            if x.ndim == 2 and len(x) == layout.rows * layout.local:  # router logits
                done[id(x)] = context.gather(x.unflatten(0, (layout.rows, -1))).flatten(0, 1)
            elif x.shape[:2] == (layout.rows, layout.local):
                done[id(x)] = _refusing_hooks(context.gather(x), x, name)
            else:
                raise UnsupportedError(
                    f"{owner} returns `{name}`, which has no value per token and so cannot be put together from the "
                    f"ranks. {USE_TRAINER}"
                )
        return done.get(id(x), x)

    if not isinstance(output, Mapping):
        return tree_map_only(Tensor, partial(unshard, "an output"), output)
    for name in list(output):
        output[name] = tree_map_only(Tensor, partial(unshard, name), output[name])  # type: ignore[index]
    return output


def _refusing_hooks(whole: Tensor, local: Tensor, name: str) -> Tensor:
    """The later layers read `local`, so their gradient would pass a hook on `whole` by."""
    if not local.requires_grad:
        return whole
    whole.register_hook(lambda _: None).remove()  # makes the table
    hooks = gradient_hooks(whole)

    def check(_: Tensor) -> None:
        if not all(map(is_library_code, hooks.values())):
            raise UnsupportedError(
                f"`{name}` is gathered from the ranks, and the layers' gradient does not pass a hook on it. Register "
                "the hook inside a forward hook of the layer, where it sees this rank's tokens."
            )

    local.register_hook(check)
    return whole
