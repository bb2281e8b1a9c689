"""Attention of this rank's queries to a table of keys, one tile of queries at a time.

Each tile reads only the keys that it sees. Backward runs each tile again, so no queries x keys tensor is ever saved.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.compat.torch import random_state, replayed
from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.kernels.lse import NO_KEYS, PartialAttention
from hf_cp_trainer.layers.checkpointing import keep_through_checkpoint
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.fast.fusion import compiled

TILE_VALUES = 2**29  # the most values that one tile may hold on a GPU
MAX_GPU_QUERIES = 1024  # in a tile
CPU_QUERIES = 64


def tile_size(device: torch.device, values_per_query: int) -> int:
    """Return the number of queries in a tile, if each needs that many temporary values."""
    if device.type == "cpu":
        return CPU_QUERIES
    queries_that_fit = TILE_VALUES // max(1, values_per_query)
    return max(1, min(MAX_GPU_QUERIES, queries_that_fit))


class Operands(NamedTuple):
    """The tensors of one call of attention.

    Args:
        q: `[local tokens, heads, dim]`.
        k: `[keys, key/value heads, key dim]`: the table of keys.
        v: The table of values, unless the keys are also the values.
        band: `[local tokens, heads, distances]`: a bias on the scores.
        to_keys: `[heads, key dim, dim]`: expands a table of latent keys into each head's keys.
        to_values: `[heads, latent dim, value dim]`: expands its first `latent dim` features into each head's values.
    """

    q: Tensor
    k: Tensor
    v: Tensor | None = None
    band: Tensor | None = None
    to_keys: Tensor | None = None
    to_values: Tensor | None = None


PER_QUERY_OPERANDS = ("q", "band")
TABLE_OPERANDS = ("k", "v")


class TileKeys(NamedTuple):
    """The keys that one tile reads.

    Args:
        indices: `[queries or 1, key/value heads or 1, keys]`: where they are in the table.
        visible: `[queries, key/value heads or 1, keys]`: whether each query sees each of them.
        distances: `[queries, keys]`: their indices into the band, if there is one.
    """

    indices: Tensor
    visible: Tensor
    distances: Tensor | None = None


@dataclass(frozen=True)
class Tiles:
    """Tiled attention in plain PyTorch. Each tile gets a copy of the keys that it sees.

    Args:
        context: The call of the decoder.
        scores: The scale, the soft cap and the dropout.
        size: The most queries in a tile.
        keys_of_tile: Takes a span of this rank's flattened shard, and returns the keys of those queries.
    """

    name = "PyTorch tiles"
    context: ShardContext
    scores: Scores
    size: int
    keys_of_tile: Callable[[slice], TileKeys]

    def attend(self, operands: Operands) -> PartialAttention:
        """Return the output and the log-sum-exp of all this rank's queries. It is differentiable."""
        self.context.kernels["attention"].add(self.name)
        out, lse = _TiledAttention.apply(self, *operands)
        return out, lse

    def spans(self) -> list[slice]:
        """Return each tile's queries, which are consecutive in their sequence."""
        return self.context.plan.layout.local_spans(self.size)

    def select_tile(self, operands: Operands, span: slice) -> tuple[Operands, TileKeys]:
        """Return the operands of one tile, and where its keys come from."""
        keys = self.keys_of_tile(span)
        v = None if operands.v is None else self.read_table(operands.v, keys)
        band = None if operands.band is None else operands.band[span]
        return operands._replace(q=operands.q[span], k=self.read_table(operands.k, keys), v=v, band=band), keys

    def attend_tile(self, tile: Operands, keys: TileKeys) -> PartialAttention:
        """Attend within one tile. Latent keys stay latent: their expansion is applied to the queries and the output."""
        if tile.to_keys is None or tile.to_values is None:
            return self.run_kernel(tile.q, tile, keys)
        out, lse = self.run_kernel(torch.einsum("thd,hcd->thc", tile.q, tile.to_keys), tile, keys)
        latent_dim = tile.to_values.shape[1]
        return torch.einsum("thc,hcd->thd", out[..., :latent_dim], tile.to_values), lse

    # What another kernel overrides

    def read_table(self, table: Tensor, keys: TileKeys) -> Tensor:
        """Return a tile's keys or values, as `[queries or 1, key/value heads, keys, dim]`."""
        return F.embedding(_flat_indices(table, keys), table.flatten(0, 1))

    def add_table_gradient(self, total: Tensor, keys: TileKeys, grad: Tensor) -> None:
        """Add the gradient of what `read_table` returned to the gradient of the table."""
        total.flatten(0, 1).index_add_(0, _flat_indices(total, keys).flatten(), grad.flatten(0, 2).to(total.dtype))

    def run_kernel(self, q: Tensor, tile: Operands, keys: TileKeys) -> PartialAttention:
        """Attend from `q`, which replaces the tile's own queries, to what `read_table` returned.

        Axes: queries `t`, keys `k`, key/value heads `g`, the query heads of each `r`, and the head dimension `d`.
        """
        products = torch.einsum("tgrd,tgkd->tgrk", q.unflatten(1, (tile.k.shape[1], -1)), tile.k)
        bias = None
        if tile.band is not None and keys.distances is not None:
            bias = tile.band.gather(2, keys.distances[:, None].expand(-1, q.shape[1], -1)).reshape(products.shape)
        softmax = compiled(_softmax) if self.context.fuses else _softmax
        weights, lse = softmax(products.contiguous(), bias, keys.visible, self.scores.scale, self.scores.softcap)
        weights = F.dropout(weights, self.scores.dropout)
        values = tile.k if tile.v is None else tile.v
        return torch.einsum("tgrk,tgkd->tgrd", weights, values).flatten(1, 2), lse.flatten(1)


def _flat_indices(table: Tensor, keys: TileKeys) -> Tensor:
    """Return `[queries or 1, key/value heads, keys]` indices into the table, with its keys and heads as one axis."""
    num_heads = table.shape[1]
    return keys.indices * num_heads + torch.arange(num_heads, device=table.device)[:, None]


def _softmax(
    products: Tensor, bias: Tensor | None, visible: Tensor, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """Return the attention weights and their log-sum-exp. A query that sees no key gets weights of zero."""
    logits = products.to(torch.promote_types(products.dtype, torch.float32)) * scale
    if softcap:
        logits = (logits / softcap).tanh() * softcap
    if bias is not None:
        logits = logits + bias
    logits = logits.where(visible[:, :, None], NO_KEYS)
    lse = logits.logsumexp(-1, keepdim=True)
    weights = (logits - lse).exp().where(visible[:, :, None], 0).to(products.dtype)
    return weights, lse[..., 0]


class _TiledAttention(torch.autograd.Function):
    """Takes `Tiles` and the fields of `Operands`, and saves only those."""

    @staticmethod
    def forward(ctx: Any, tiles: Tiles, *tensors: Any) -> PartialAttention:
        def attend() -> PartialAttention:
            operands = Operands._make(None if x is None else x.detach() for x in tensors)
            parts = [tiles.attend_tile(*tiles.select_tile(operands, span)) for span in tiles.spans()]
            return torch.cat([out for out, _ in parts]), torch.cat([lse for _, lse in parts])

        def has_room(nbytes: int) -> bool:
            return not tiles.scores.dropout and tiles.context.budget.spend(nbytes)

        ctx.tiles = tiles
        ctx.random_state = random_state(tensors[0].device)
        ctx.save_for_backward(*tensors)
        out, lse = keep_through_checkpoint(attend, has_room)
        return out, lse.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        dout, dlse = grads
        operands = Operands(*ctx.saved_tensors)
        device = operands.q.device
        totals = {}  # the gradients, by the name of each operand that requires one
        for (name, x), requires_grad in zip(operands._asdict().items(), ctx.needs_input_grad[1:], strict=True):
            if requires_grad and name in PER_QUERY_OPERANDS:
                totals[name] = x.new_empty(x.shape)
            elif requires_grad:  # a sum over the tiles, in the precision of the log-sum-exp
                totals[name] = x.new_zeros(x.shape, dtype=dlse.dtype)
        with replayed(ctx.random_state, device), torch.autocast(device.type, enabled=False):
            for span in ctx.tiles.spans():
                _add_tile_gradients(ctx.tiles, operands, span, [dout[span], dlse[span]], totals)
        # Each total is freed as soon as it has been cast.
        return None, *(
            totals.pop(name).to(x.dtype) if name in totals else None for name, x in operands._asdict().items()
        )


def _add_tile_gradients(
    tiles: Tiles, operands: Operands, span: slice, output_grads: list[Tensor], totals: dict[str, Tensor]
) -> None:
    """Run one tile again, and add its gradients to `totals`."""
    tile, keys = tiles.select_tile(operands, span)
    leaves = {name: getattr(tile, name).detach().requires_grad_() for name in totals}
    with torch.enable_grad():
        results = tiles.attend_tile(tile._replace(**leaves), keys)
    outputs = [x for x in results if x.requires_grad]
    output_grads = [grad for x, grad in zip(results, output_grads, strict=True) if x.requires_grad]
    for name, grad in zip(leaves, torch.autograd.grad(outputs, list(leaves.values()), output_grads), strict=True):
        if name in PER_QUERY_OPERANDS:
            totals[name][span] = grad
        elif name in TABLE_OPERANDS:
            tiles.add_table_gradient(totals[name], keys, grad)
        else:
            totals[name] += grad
