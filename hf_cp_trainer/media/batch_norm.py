"""BatchNorm in a tower whose items are on several ranks.

Its statistics must be those of all the items, so the ranks all-reduce them. `nn.SyncBatchNorm` does that too, but only
on GPUs, and it would count the spare item of a rank that has none.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.torch import BatchNorm
from hf_cp_trainer.distributed.agreement import Rendezvous
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.model.lazy_tensor import TorchFunction


def training_batch_norms(modules: Iterable[nn.Module]) -> list[BatchNorm]:
    """Return the BatchNorms among the modules that take their statistics from the batch."""
    return [x for x in modules if isinstance(x, BatchNorm) and (x.training or x.running_mean is None)]


@contextmanager
def sync_batch_norms(norms: Iterable[BatchNorm], cp: Group, has_items: list[bool]) -> Iterator[None]:
    """Make the norms all-reduce their statistics. The context must last through backward, which may recompute them.

    Args:
        norms: The modules to patch.
        cp: The ranks.
        has_items: For each rank, whether its input counts.
    """
    with ExitStack() as stack:
        for norm in norms:
            forward = partial(_normalize_over_ranks, norm, norm.forward, cp, has_items=has_items)
            stack.enter_context(patched(norm, "forward", forward))
        yield


def can_sync_over(norms: Iterable[BatchNorm], has_items: list[bool]) -> bool:
    """Whether no earlier call in this step counted other ranks. Backward would recompute that call with these."""
    for norm in norms:
        patch_arguments = getattr(norm.forward, "keywords", {})
        if patch_arguments.get("has_items", has_items) != has_items:
            return False
    return True


@contextmanager
def check_ranks_before(norms: Iterable[nn.Module], rendezvous: Rendezvous) -> Iterator[None]:
    """Make each norm first raise if another rank has failed, since that rank would never join its all-reduce."""
    with ExitStack() as stack:
        for norm in norms:
            stack.enter_context(norm.register_forward_pre_hook(lambda *_: rendezvous.check()))
        yield


def _normalize_over_ranks(
    norm: BatchNorm, original: Callable[[Tensor], Tensor], cp: Group, input: Tensor, has_items: list[bool]
) -> Tensor:
    """Apply BatchNorm in fp32 to this rank's `[items, channels, ...]`, with the statistics of all ranks."""
    if not training_batch_norms([norm]):  # a later call of the step, in evaluation mode
        return original(input)
    x = input.float().movedim(1, -1)
    samples = x.flatten(0, -2)
    rank_weight = 1.0 if has_items[cp.rank] else 0.0
    sums_and_count = cp.all_reduce(rank_weight * torch.cat([samples.sum(0), samples.new_full((1,), len(samples))]))
    count = sums_and_count[-1].detach()
    mean = sums_and_count[:-1] / count
    variance = cp.all_reduce(rank_weight * (samples - mean).square().sum(0)) / count
    if norm.training:
        _update_running_statistics(norm, mean, variance, count)

    output = (x - mean) * (variance + norm.eps).rsqrt()
    if norm.weight is not None:
        output = output * norm.weight
    if norm.bias is not None:
        output = output + norm.bias
    return output.movedim(-1, 1).to(input.dtype)


def _update_running_statistics(norm: BatchNorm, mean: Tensor, variance: Tensor, count: Tensor) -> None:
    """Update the norm's buffers as torch does, with the unbiased variance of `count` samples."""
    if norm.running_mean is None:
        return
    assert norm.running_var is not None and norm.num_batches_tracked is not None
    norm.num_batches_tracked += 1
    rate = 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    norm.running_mean.lerp_(mean.detach().to(norm.running_mean), rate)
    unbiased_variance = variance.detach() * count / (count - 1)
    norm.running_var.lerp_(unbiased_variance.to(norm.running_var), rate)


class SameLayerDrop(TorchFunctionMode):
    """A context in which all ranks drop the same layers. Otherwise they would wait for each other's statistics.

    LayerDrop draws with `torch.rand([])`, and those draws come from a generator of this object's. Its seed is drawn
    from the global generator, so build it while the ranks still share that.
    """

    def __init__(self) -> None:
        super().__init__()
        seed = int(torch.randint(2**62, ()))
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_function__(
        self, func: TorchFunction, types: object, args: tuple = (), kwargs: dict[str, object] | None = None
    ) -> object:
        draws_one_number = func is torch.rand and not kwargs and args in (([],), ((),))
        if draws_one_number:
            return torch.rand((), generator=self.generator)
        return func(*args, **kwargs or {})
