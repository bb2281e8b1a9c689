"""Plain PyTorch, for what no fused kernel can express."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_cp_trainer.layers.attention.kernels.base import Forward, Gradients, Scores


@dataclass
class Ranges:
    """Any ranges of keys and any scores, in plain PyTorch. It holds all its scores, so it is given few queries."""

    name = "PyTorch"
    scores: Scores
    low: Tensor
    high: Tensor

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Forward:
        seed = int(torch.randint(2**62, ())) if self.scores.dropout else 0
        out, lse = self.attend(q, k, v, seed)
        return out.detach(), lse.detach(), seed

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Forward) -> Gradients:
        total, total_lse, seed = result
        with torch.enable_grad():
            inputs = [x.detach().requires_grad_() for x in (q, k, v)]
            out, lse = self.attend(inputs[0], inputs[1], inputs[2], seed)
        dpart = dout * (lse.detach() - total_lse).exp().T[..., None]  # total = sum over the parts of weight * out
        dlse = (dpart * (out.detach().float() - total)).sum(-1).T
        return torch.autograd.grad((out, lse), inputs, (dpart.to(out.dtype), dlse))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        dtype = torch.promote_types(q.dtype, torch.float32)
        scores = torch.einsum("qgrd,kgd->grqk", q.unflatten(1, (k.shape[1], -1)).to(dtype), k.to(dtype))
        scores = scores * self.scores.scale
        if self.scores.softcap:
            scores = (scores / self.scores.softcap).tanh() * self.scores.softcap
        key = torch.arange(len(k), device=k.device)
        scores = scores.masked_fill((key < self.low[:, None]) | (key >= self.high[:, None]), -torch.inf)
        lse = scores.logsumexp(-1)
        weights = (scores - lse[..., None]).exp()
        if rate := self.scores.dropout:
            draw = torch.rand(weights.shape, device=q.device, generator=torch.Generator(q.device).manual_seed(seed))
            weights = weights * (draw >= rate) / max(1 - rate, 1e-9)
        return torch.einsum("grqk,kgd->qgrd", weights, v.to(dtype)).flatten(1, 2).to(q.dtype), lse.flatten(0, 1)
