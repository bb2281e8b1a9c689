"""BatchNorm in a tower whose items lie on several ranks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import BatchNorm
from hf_cp_trainer.distributed.agreement import Rendezvous
from hf_cp_trainer.distributed.group import Group


def training_batch_norms(modules: Iterable[nn.Module]) -> list[Any]:
    """Those that take their statistics from the batch."""
    return [x for x in modules if isinstance(x, BatchNorm) and (x.training or x.running_mean is None)]


@contextmanager
def statistics_summed(norms: Iterable[nn.Module], cp: Group, working: list[bool]) -> Iterator[None]:
    """As `SyncBatchNorm`, which runs only on GPUs, over the ranks that are `working`.

    It must last through backward, which may recompute the layers.
    """
    with ExitStack() as stack:
        for norm in norms:
            stack.enter_context(patched(norm, "forward", partial(_normalize, norm, norm.forward, cp, working=working)))
        yield


@contextmanager
def errors_heard_before(norms: Iterable[nn.Module], rendezvous: Rendezvous) -> Iterator[None]:
    """A rank that has failed will not come to sum its statistics."""
    with ExitStack() as stack:
        for norm in norms:
            stack.enter_context(norm.register_forward_pre_hook(lambda *_: rendezvous.check()))
        yield


def can_sum_over(norms: Iterable[nn.Module], working: list[bool]) -> bool:
    """Not if an earlier call of this step summed over other ranks: backward would recompute it with these."""
    return all(getattr(norm.forward, "keywords", {}).get("working", working) == working for norm in norms)


def _normalize(norm: Any, stock: Callable[[Tensor], Tensor], cp: Group, input: Tensor, working: list[bool]) -> Tensor:
    if not training_batch_norms([norm]):  # a later call of the step, in evaluation mode
        return stock(input)
    x, weight = input.float().movedim(1, -1), float(working[cp.rank])
    rows = x.flatten(0, -2)
    total = cp.all_reduce(weight * torch.cat([rows.sum(0), rows.new_full((1,), len(rows))]))
    count = total[-1].detach()
    mean = total[:-1] / count
    variance = cp.all_reduce(weight * (rows - mean).square().sum(0)) / count
    if norm.training and norm.running_mean is not None:
        norm.num_batches_tracked += 1
        rate = 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
        norm.running_mean.lerp_(mean.detach().to(norm.running_mean), rate)
        norm.running_var.lerp_((variance.detach() * count / (count - 1)).to(norm.running_var), rate)
    out = (x - mean) * (variance + norm.eps).rsqrt()
    out = out if norm.weight is None else out * norm.weight
    return (out if norm.bias is None else out + norm.bias).movedim(-1, 1).to(input.dtype)


class SameLayerDrop(TorchFunctionMode):
    """Ranks that dropped different layers would wait for each other's statistics. Build it from their common state."""

    def __init__(self) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(int(torch.randint(2**62, ())))

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func is torch.rand and not kwargs and args in (([],), ((),)):
            return torch.rand((), generator=self.generator)
        return func(*args, **kwargs or {})
