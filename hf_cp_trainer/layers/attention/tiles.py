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
from hf_cp_trainer.layers.chunks import ChunkSums
from hf_cp_trainer.layers.context import ShardContext, kept_through_checkpoint
from hf_cp_trainer.layers.fast.fusion import compiled

Part = tuple[Tensor, Tensor]  # the output over some of the keys, and its log-sum-exp `[tokens, heads]`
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
    to_values: Tensor | None = None


class Seen(NamedTuple):
    """The keys of one tile."""

    rows: Tensor  # [queries or 1, key heads or 1, keys], in the table
    visible: Tensor  # [queries, key heads or 1, keys]
    distances: Tensor | None = None  # [queries, keys], within the band


@dataclass(frozen=True)
class Tiles:
    context: ShardContext
    scores: Scores
    size: int  # queries in a tile
    seen: Callable[[slice], Seen]

    def attend(self, operands: Operands) -> Part:
        self.context.kernels["attention"].add("tiles")
        return _Tiled.apply(self, *operands)

    def spans(self) -> list[slice]:
        """No tile crosses the edge of a chunk, so that its queries lie together in the row."""
        layout = self.context.layout
        return [
            slice(chunk + start, chunk + min(start + self.size, layout.chunk))
            for chunk in range(0, layout.rows * layout.local, layout.chunk)
            for start in range(0, layout.chunk, self.size)
        ]

    def cut(self, x: Operands, span: slice) -> tuple[Operands, Seen]:
        """Return a tile's operands, with `k` and `v` as `[queries or 1, key heads, keys, dim]`."""
        seen, heads = self.seen(span), x.k.shape[1]
        rows = seen.rows * heads + torch.arange(heads, device=x.k.device)[:, None]
        k, v = (None if table is None else F.embedding(rows, table.flatten(0, 1)) for table in (x.k, x.v))
        band = None if x.band is None else x.band[span]
        return x._replace(q=x.q[span], k=k, v=v, band=band), seen._replace(rows=rows)  # type: ignore[arg-type]

    def run(self, x: Operands, seen: Seen) -> Part:
        q = x.q if x.to_keys is None else torch.einsum("thd,hcd->thc", x.q, x.to_keys)
        products = torch.einsum("tgrd,tgkd->tgrk", q.unflatten(1, (x.k.shape[1], -1)), x.k)
        bias = None
        if x.band is not None and seen.distances is not None:
            bias = x.band.gather(2, seen.distances[:, None].expand(-1, q.shape[1], -1)).reshape(products.shape)
        softmax = compiled(_softmax) if self.context.fuses else _softmax
        weights, lse = softmax(products.contiguous(), bias, seen.visible, self.scores.scale, self.scores.softcap)
        weights = F.dropout(weights, self.scores.dropout)
        out = torch.einsum("tgrk,tgkd->tgrd", weights, x.k if x.v is None else x.v).flatten(1, 2)
        return out if x.to_values is None else torch.einsum("thc,hcd->thd", out, x.to_values), lse.flatten(1)


def _softmax(products: Tensor, bias: Tensor | None, visible: Tensor, scale: float, cap: float | None) -> Part:
    """A query that sees no key gets no weights, and a log-sum-exp that loses to any other."""
    logits = products.to(torch.promote_types(products.dtype, torch.float32)) * scale
    logits = (logits / cap).tanh() * cap if cap else logits
    logits = (logits if bias is None else logits + bias).where(visible[:, :, None], -1e30)
    lse = logits.logsumexp(-1, keepdim=True)
    return (logits - lse).exp().where(visible[:, :, None], 0).to(products.dtype), lse[..., 0]


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiles: Tiles, *tensors: Any) -> Part:
        def attend() -> Part:
            x = Operands(*(None if y is None else y.detach() for y in tensors))
            outs, lses = zip(*(tiles.run(*tiles.cut(x, span)) for span in tiles.spans()), strict=True)
            return torch.cat(outs), torch.cat(lses)

        ctx.tiles, ctx.random = tiles, random_state(tensors[0].device)
        ctx.save_for_backward(*tensors)
        out, lse = kept_through_checkpoint(attend, lambda n: not tiles.scores.dropout and tiles.context.budget.spend(n))
        return out, lse.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        tiles, x = ctx.tiles, Operands(*ctx.saved_tensors)
        learning = [name for name, needs in zip(x._fields, ctx.needs_input_grad[1:], strict=True) if needs]
        own = {name: torch.empty_like(getattr(x, name)) for name in learning if name in ("q", "band")}
        tables = {
            name: torch.zeros_like(getattr(x, name), dtype=grads[1].dtype, memory_format=torch.contiguous_format)
            for name in learning
            if name in ("k", "v")
        }
        shared = [name for name in learning if name.startswith("to_")]
        sums, device = ChunkSums([getattr(x, name) for name in shared], len(tiles.spans())), x.q.device
        with replayed(ctx.random, device), torch.autocast(device.type, enabled=False):
            for span in tiles.spans():
                tile, seen = tiles.cut(x, span)
                leaves = {name: getattr(tile, name).detach().requires_grad_() for name in learning}
                with torch.enable_grad():
                    pairs = zip(tiles.run(tile._replace(**leaves), seen), grads, strict=True)
                outputs, seeds = zip(*((y, grad[span]) for y, grad in pairs if y.requires_grad), strict=True)
                found = dict(zip(leaves, torch.autograd.grad(outputs, list(leaves.values()), seeds), strict=True))
                for name, total in own.items():
                    total[span] = found[name]
                for name, total in tables.items():
                    total.flatten(0, 1).index_add_(0, seen.rows.flatten(), found[name].flatten(0, 2).to(total.dtype))
                sums.add([found[name] for name in shared])
        totals = own | {name: total.to(x.k.dtype) for name, total in tables.items()}
        return None, *map((totals | dict(zip(shared, sums.result(), strict=True))).get, x._fields)
