"""Attention in plain PyTorch, for what no fused kernel can express."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_cp_trainer.layers.attention.kernels.base import Gradients, KernelOutput, Scores


@dataclass
class Plain:
    """Attention to any range of keys for each query. It holds all its scores at once, so it is given few queries.

    Args:
        scores: Gives the scale, the soft cap and the dropout.
        low: `[queries]` on the device: the first key that each query sees.
        high: `[queries]` on the device: the key after its last.
    """

    name = "PyTorch"
    scores: Scores
    low: Tensor
    high: Tensor

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> KernelOutput:
        seed = int(torch.randint(2**62, ())) if self.scores.dropout else 0
        out, lse = self.attend(q, k, v, seed)
        return KernelOutput(out.detach(), lse.detach(), seed)

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: KernelOutput) -> Gradients:
        total_out, total_lse, seed = result
        with torch.enable_grad():
            q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
            out, lse = self.attend(q, k, v, seed)
        # The total output is the sum over all kernels of `exp(lse - total_lse) * out`.
        local_dout = dout * (lse.detach() - total_lse).exp().T[..., None]
        dlse = (local_dout * (out.detach().float() - total_out)).sum(-1).T
        return torch.autograd.grad((out, lse), (q, k, v), (local_dout.to(out.dtype), dlse))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        """Return the output and the log-sum-exp, differentiably. `seed` determines the dropout.

        Axes: queries `q`, keys `k`, key/value heads `g`, the query heads of each `r`, and the head dimension `d`.
        """
        dtype = torch.promote_types(q.dtype, torch.float32)
        scores = torch.einsum("qgrd,kgd->grqk", q.unflatten(1, (k.shape[1], -1)).to(dtype), k.to(dtype))
        scores = scores * self.scores.scale
        if self.scores.softcap:
            scores = (scores / self.scores.softcap).tanh() * self.scores.softcap
        key = torch.arange(len(k), device=k.device)
        scores = scores.masked_fill((key < self.low[:, None]) | (key >= self.high[:, None]), -torch.inf)
        lse = scores.logsumexp(-1)
        weights = (scores - lse[..., None]).exp()
        if dropout := self.scores.dropout:
            generator = torch.Generator(q.device).manual_seed(seed)
            uniform = torch.rand(weights.shape, device=q.device, generator=generator)
            weights = weights * (uniform >= dropout) / max(1 - dropout, 1e-9)
        out = torch.einsum("grqk,kgd->qgrd", weights, v.to(dtype)).flatten(1, 2).to(q.dtype)
        return out, lse.flatten(0, 1)
