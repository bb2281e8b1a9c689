"""The *assignments* of a mixture of experts: each is one token with one of its top-k experts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_cp_trainer.layers.fast.fusion import compiled_for_all_lengths

GatherFunction = Callable[[Tensor, Tensor], Tensor]  # takes a tensor and an index


class Assignments(NamedTuple):
    """Some tokens' assignments, sorted by expert. Both ways between tokens and assignments are gathers.

    Args:
        experts: Each assignment's expert.
        order: Each assignment's place in the router's flattened `[tokens, k]`.
        of_tokens: `[tokens, k]`: each token's assignments.
        tokens: Each assignment's token.
        fuses: Whether the sum over a token's assignments is compiled.
    """

    experts: Tensor
    order: Tensor
    of_tokens: Tensor
    tokens: Tensor
    fuses: bool

    @classmethod
    def of(cls, top_k_experts: Tensor, fuses: bool) -> "Assignments":
        """Sort the router's choices, which are `[tokens, k]`."""
        experts, order = top_k_experts.flatten().sort(stable=True)
        of_tokens = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        return cls(experts, order, of_tokens.view_as(top_k_experts), order // top_k_experts.shape[1], fuses)

    def ends(self, num_experts: int) -> Tensor:
        """Return the index after each expert's last assignment."""
        all_experts = torch.arange(num_experts, device=self.experts.device)
        return torch.searchsorted(self.experts, all_experts, right=True, out_int32=True)

    def weights(self, top_k_weights: Tensor) -> Tensor:
        """Return the router's weight of each assignment."""
        return top_k_weights.flatten().gather(0, self.order)

    def select(self, x: Tensor) -> Tensor:
        """Turn `[tokens, hidden]` into `[assignments, hidden]`."""
        return _Gather.apply(x, _select_tokens, self.tokens, self._sum_function, self.of_tokens)

    def sum(self, hidden: Tensor) -> Tensor:
        """Turn `[assignments, hidden]` into `[tokens, hidden]`, by summing each token's assignments in fp32."""
        return _Gather.apply(hidden, self._sum_function, self.of_tokens, _select_tokens, self.tokens)

    @property
    def _sum_function(self) -> GatherFunction:
        if self.of_tokens.shape[1] == 1:
            return _select_only_assignment
        return compiled_for_all_lengths(_sum_assignments, (0, 0)) if self.fuses else _sum_assignments


def _select_tokens(x: Tensor, tokens: Tensor) -> Tensor:
    return x.index_select(0, tokens)


def _select_only_assignment(hidden: Tensor, assignments: Tensor) -> Tensor:
    return hidden.index_select(0, assignments[:, 0])


def _sum_assignments(hidden: Tensor, assignments: Tensor) -> Tensor:
    first, *others = (hidden[index] for index in assignments.unbind(1))  # compiled, this beats a sum over an axis
    return sum(others, first.float()).to(hidden.dtype)


class _Gather(torch.autograd.Function):
    """Computes `gather(x, index)`. Its backward is another gather, `adjoint(grad, adjoint_index)`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gather: GatherFunction, index: Tensor, adjoint: GatherFunction, adjoint_index: Tensor
    ) -> Tensor:
        ctx.adjoint = adjoint
        ctx.adjoint_index = adjoint_index.int()  # `save_for_backward` would make a recomputation run this far
        return gather(x.detach(), index.int())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.adjoint(grads[0], ctx.adjoint_index), None, None, None, None
