"""The collectives of one micro-batch, in order. A change here changes what a real job waits for."""

import inspect
from itertools import groupby

import pytest
import torch
import torch.distributed as dist
from harness import make_trainer, pack, run, text
from videos import video
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelTrainer
from hf_cp_trainer.distributed import group
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.integrations.accelerate import ddp_losses

pytestmark = pytest.mark.skipif(not Group(torch.device("cpu")).has_chunked_all_to_all, reason="needs a later Gloo")

ON_THE_HOST = {"all_gather": "record", "all_reduce": "flags"}


def collectives_of(name, batch):
    """Return this package's collectives in the second step, without FSDP2's.

    The host waits for each "record". It waits for the "flags" only if a weight has got no gradient.
    """
    seen = []

    def noting(kind, collective):
        def noted(*args, **kwargs):
            caller = inspect.currentframe().f_back
            if caller.f_globals is vars(ddp_losses):  # which watches `all_reduce` under a trainer of the user's
                caller = caller.f_back
            if caller.f_globals is vars(group):
                is_integer = isinstance(args[0], torch.Tensor) and not args[0].is_floating_point()
                seen.append(ON_THE_HOST.get(kind, kind) if is_integer else kind)
            return collective(*args, **kwargs)

        return noted

    for kind in ("all_reduce", "all_to_all", "all_to_all_single", "broadcast", "all_gather_object"):
        setattr(dist, kind, noting(kind, getattr(dist, kind)))
    group.all_gather_flat = noting("all_gather", group.all_gather_flat)
    group.reduce_scatter_flat = noting("reduce_scatter", group.reduce_scatter_flat)

    class Recording(ContextParallelTrainer):
        def training_step(self, *args):
            seen.clear()
            loss = super().training_step(*args)
            self.last = list(seen)
            return loss

    trainer = make_trainer(FAMILIES[name].build(), [batch], kind=Recording, args={"max_steps": 2})
    trainer.train()
    return [(len(list(same)), kind) for kind, same in groupby(trainer.last)]


def full_step(records, forward):
    """The backward pass moves the same data in reverse. Between the passes are the loss's sum and its adjoint."""
    return [(records, "record"), *forward, (2, "all_reduce"), *reversed(forward), (1, "flags")]


TEXT = full_step(2, [(8, "all_to_all")])
HYBRID = full_step(2, [(1, "all_to_all_single"), (16, "all_to_all"), (1, "all_to_all_single"), (12, "all_to_all")])
VIDEO = full_step(3, [(3, "all_to_all_single"), (12, "all_to_all")])


@pytest.mark.parametrize(
    ("name", "batch", "want"),
    [("llama", text(61), TEXT), ("qwen3_next", pack([20, 41])[0], HYBRID), ("qwen3_vl", video(8), VIDEO)],
    ids=["text", "hybrid", "video"],
)
def test_number_and_order(name, batch, want):
    first, second = run(2, collectives_of, name, batch)
    assert first == second == want
