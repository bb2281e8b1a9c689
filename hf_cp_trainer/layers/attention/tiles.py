"""This rank's queries against a table of keys, a tile of queries at a time. Each tile reads only the rows it sees.

Backward runs each tile again, so nothing of the size of queries x keys is ever saved.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_cp_trainer.compat.torch import random_state, replayed
from hf_cp_trainer.layers.attention.kernels.base import Scores
from hf_cp_trainer.layers.attention.kernels.lse import NO_KEYS
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.fast.fusion import compiled
from hf_cp_trainer.layers.keeping import kept_through_checkpoint

Part = tuple[Tensor, Tensor]  # the output over some of the keys, and its log-sum-exp `[tokens, heads]`
PER_QUERY = ("q", "band")
TILE_VALUES = 2**29  # that one tile may hold on a GPU
CPU_QUERIES, GPU_QUERIES = 64, 1024  # at most, in a tile


def tile_size(device: torch.device, values_per_query: int) -> int:
    return CPU_QUERIES if device.type == "cpu" else max(1, min(GPU_QUERIES, TILE_VALUES // max(1, values_per_query)))


class Operands(NamedTuple):
    q: Tensor  # [this rank's tokens, heads, dim]
    k: Tensor  # [the table's rows, key heads, dim]
    v: Tensor | None = None  # unless the keys are also the values
    band: Tensor | None = None  # [this rank's tokens, heads, distances]: a bias on the scores
    to_keys: Tensor | None = None  # [heads, dim of `k`, dim]: what expands a latent table for each head
    to_values: Tensor | None = None  # the same, from the first of the dimensions of `k`


class Seen(NamedTuple):
    """The keys of one tile."""

    rows: Tensor  # [queries or 1, key heads or 1, keys], in the table
    visible: Tensor  # [queries, key heads or 1, keys]
    distances: Tensor | None = None  # [queries, keys], within the band


@dataclass(frozen=True)
class Tiles:
    """In plain PyTorch, with a copy of the keys that a tile sees."""

    name = "PyTorch tiles"
    context: ShardContext
    scores: Scores
    size: int  # queries in a tile
    seen: Callable[[slice], Seen]

    def attend(self, operands: Operands) -> Part:
        self.context.kernels["attention"].add(self.name)
        return _Tiled.apply(self, *operands)

    def spans(self) -> list[slice]:
        """Return each tile's queries. They lie together in the sequence."""
        return self.context.plan.layout.local_spans(self.size)

    def cut(self, x: Operands, span: slice) -> tuple[Operands, Seen]:
        seen = self.seen(span)
        v, band = None if x.v is None else self.read(x.v, seen), None if x.band is None else x.band[span]
        return x._replace(q=x.q[span], k=self.read(x.k, seen), v=v, band=band), seen

    def run(self, x: Operands, seen: Seen) -> Part:
        if x.to_keys is None or x.to_values is None:
            return self.weigh(x.q, x, seen)
        out, lse = self.weigh(torch.einsum("thd,hcd->thc", x.q, x.to_keys), x, seen)
        return torch.einsum("thc,hcd->thd", out[..., : x.to_values.shape[1]], x.to_values), lse

    def read(self, table: Tensor, seen: Seen) -> Tensor:
        """Return `[queries or 1, key heads, keys, dim]`."""
        return F.embedding(_by_head(table, seen), table.flatten(0, 1))

    def add_gradient(self, total: Tensor, seen: Seen, grad: Tensor) -> None:
        """The adjoint of `read`."""
        total.flatten(0, 1).index_add_(0, _by_head(total, seen).flatten(), grad.flatten(0, 2).to(total.dtype))

    def weigh(self, q: Tensor, x: Operands, seen: Seen) -> Part:
        products = torch.einsum("tgrd,tgkd->tgrk", q.unflatten(1, (x.k.shape[1], -1)), x.k)
        bias = None
        if x.band is not None and seen.distances is not None:
            bias = x.band.gather(2, seen.distances[:, None].expand(-1, q.shape[1], -1)).reshape(products.shape)
        softmax = compiled(_softmax) if self.context.fuses else _softmax
        weights, lse = softmax(products.contiguous(), bias, seen.visible, self.scores.scale, self.scores.softcap)
        weights = F.dropout(weights, self.scores.dropout)
        return torch.einsum("tgrk,tgkd->tgrd", weights, x.k if x.v is None else x.v).flatten(1, 2), lse.flatten(1)


def _by_head(table: Tensor, seen: Seen) -> Tensor:
    return seen.rows * table.shape[1] + torch.arange(table.shape[1], device=table.device)[:, None]


def _softmax(products: Tensor, bias: Tensor | None, visible: Tensor, scale: float, cap: float | None) -> Part:
    logits = products.to(torch.promote_types(products.dtype, torch.float32)) * scale
    logits = (logits / cap).tanh() * cap if cap else logits
    logits = (logits if bias is None else logits + bias).where(visible[:, :, None], NO_KEYS)
    lse = logits.logsumexp(-1, keepdim=True)
    return (logits - lse).exp().where(visible[:, :, None], 0).to(products.dtype), lse[..., 0]


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiles: Tiles, *tensors: Any) -> Part:
        def attend() -> Part:
            detached: list[Any] = [None if x is None else x.detach() for x in tensors]
            outs, lses = zip(*(tiles.run(*tiles.cut(Operands(*detached), span)) for span in tiles.spans()), strict=True)
            return torch.cat(outs), torch.cat(lses)

        ctx.tiles, ctx.random = tiles, random_state(tensors[0].device)
        ctx.save_for_backward(*tensors)
        out, lse = kept_through_checkpoint(attend, lambda n: not tiles.scores.dropout and tiles.context.budget.spend(n))
        return out, lse.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        tiles, x = ctx.tiles, Operands(*ctx.saved_tensors)
        learning = {
            name: y for (name, y), needs in zip(x._asdict().items(), ctx.needs_input_grad[1:], strict=True) if needs
        }
        totals = {
            name: y.new_empty(y.shape) if name in PER_QUERY else y.new_zeros(y.shape, dtype=grads[1].dtype)
            for name, y in learning.items()
        }
        with replayed(ctx.random, x.q.device), torch.autocast(x.q.device.type, enabled=False):
            for span in tiles.spans():
                _add_tile(tiles, x, span, [grad[span] for grad in grads], totals)
        return None, *(totals.pop(name).to(learning[name].dtype) if name in learning else None for name in x._fields)


def _add_tile(tiles: Tiles, x: Operands, span: slice, grads: list[Tensor], totals: dict[str, Tensor]) -> None:
    tile, seen = tiles.cut(x, span)
    leaves = {name: getattr(tile, name).detach().requires_grad_() for name in totals}
    with torch.enable_grad():
        pairs = zip(tiles.run(tile._replace(**leaves), seen), grads, strict=True)
    outputs, seeds = zip(*((y, grad) for y, grad in pairs if y.requires_grad), strict=True)
    for name, grad in zip(leaves, torch.autograd.grad(outputs, list(leaves.values()), seeds), strict=True):
        if name in PER_QUERY:
            totals[name][span] = grad
        elif name in ("k", "v"):
            tiles.add_gradient(totals[name], seen, grad)
        else:
            totals[name] += grad
