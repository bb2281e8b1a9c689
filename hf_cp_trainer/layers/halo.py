"""Halos: the few tokens before each of a rank's chunks, for whatever looks a short way back along the row."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import tree_leaves, tree_map, tree_map_only
from hf_cp_trainer.errors import USE_TRAINER, UnsupportedError
from hf_cp_trainer.layers.context import ShardContext, in_shard
from hf_cp_trainer.model.introspection import named, parameters
from hf_cp_trainer.model.parts import ModelParts
from hf_cp_trainer.tensors import upload


def chunks_of(context: ShardContext, x: Tensor) -> Tensor:
    """`[rows, local tokens, ...]` to `[chunks, tokens, ...]`."""
    return x.unflatten(1, (-1, context.layout.chunk)).flatten(0, 1)


def halo_of(context: ShardContext, chunks: Tensor, reach: int) -> Tensor:
    """Return the `reach` tokens before each chunk. Those before the start of a row are arbitrary."""
    sources = context.once(("halo", reach), lambda: _sources(context, reach))
    return context.cp.all_gather(chunks[:, -reach:]).flatten(0, 2)[sources]


def _sources(context: ShardContext, reach: int) -> Tensor:
    """The places of this rank's halos among all chunks' last tokens."""
    layout = context.layout
    tails = layout.addresses.view(-1, layout.chunk)[:, -reach:].flatten()
    among_tails = torch.zeros(layout.rows * layout.padded, dtype=torch.long)
    among_tails[tails] = torch.arange(len(tails))
    starts = layout.addresses[layout.rank].view(-1, layout.chunk)[:, :1]
    return upload(among_tails[(starts + torch.arange(-reach, 0)).clamp(min=0)], context.cp.device)


def reaches(parts: ModelParts) -> dict[nn.Module, int]:
    """The modules that need a halo, and how many tokens."""
    reach_of = parts.family.halo
    return {module: reach for module in parts.layers.modules() if (reach := reach_of(module))} if reach_of else {}


@contextmanager
def modules_with_halos(parts: ModelParts) -> Iterator[None]:
    with ExitStack() as stack:
        for module, reach in parts.find(reaches).items():
            stack.enter_context(patched(module, "forward", in_shard(module.forward, partial(_run, module, reach))))
        yield


def _run(
    module: nn.Module, reach: int, context: ShardContext, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call the module on each piece of a document, behind as much of the halo as the document has."""
    layout, given = context.layout, named(forward, args, kwargs) or {}
    if "conv_mask" in parameters(forward):  # transformers gives `None` on the ranks that hold no padding
        given["conv_mask"] = context.once("conv_mask", lambda: _real_tokens(context))
    tokens = {
        key: x
        for key, x in given.items()
        if key in parameters(forward) and isinstance(x, Tensor) and x.shape[:2] == (layout.rows, layout.local)
    }

    def call(changes: dict[str, Tensor]) -> Any:
        return forward(**given | changes)

    if context.probing:
        _check_reach(type(module).__name__, call, tokens, reach)
        alone = call({key: x.flatten(0, 1)[:, None] for key, x in tokens.items()})
        return tree_map_only(Tensor, lambda x: x[:, 0].unflatten(0, (layout.rows, -1)), alone)

    pieces, outputs = context.pieces.own, []
    halos = {key: halo_of(context, chunks_of(context, x), reach) for key, x in tokens.items()}
    parts = {key: x.flatten(0, 1).split([piece.size for piece in pieces]) for key, x in tokens.items()}
    for number, piece in enumerate(pieces):
        chunk, borrowed = (piece.row * layout.local + piece.local.start) // layout.chunk, min(reach, piece.offset)
        out = call(
            {key: torch.cat([halos[key][chunk, reach - borrowed :], parts[key][number]])[None] for key in tokens}
        )
        outputs.append(tree_map_only(Tensor, itemgetter((0, slice(borrowed, None))), out))
    return tree_map(lambda *xs: None if xs[0] is None else torch.cat(xs).unflatten(0, (layout.rows, -1)), *outputs)


def _real_tokens(context: ShardContext) -> Tensor:
    return upload(context.layout.shard(context.documents.real.long()), context.cp.device)


def _check_reach(name: str, call: Callable[[dict[str, Tensor]], Any], tokens: dict[str, Tensor], reach: int) -> None:
    """The last token's output must be the same with its halo alone."""
    whole, short = (tree_leaves(call({key: x[:1, at:] for key, x in tokens.items()})) for at in (0, -reach - 1))
    pairs = [(x[:, -1].float(), y[:, -1].float()) for x, y in zip(whole, short, strict=True) if x is not None]
    if any((x - y).norm() > 0.03 * x.norm() for x, y in pairs):
        raise UnsupportedError(f"{name} reads more than the {reach} earlier tokens of its `halo`. {USE_TRAINER}")
