"""Data loaders that deal batches out to replicas, not to ranks."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, DataLoaderShard, DataLoaderStateMixin
from accelerate.state import GradientState
from accelerate.utils import find_batch_size

from hf_cp_trainer.distributed.batches import broadcast_batches, same_for_group
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.mesh import Mesh
from hf_cp_trainer.distributed.on_host import media_left_on_host


def dispatching_by_replica(loader: Any, mesh: Mesh, repeats: bool = True) -> Any:
    dispatches = issubclass(type(loader), DataLoaderDispatcher) and mesh.world.size > 1
    return Dispatcher(loader, mesh, repeats) if dispatches else loader


def dealing_whole_batches(loader: Any, mesh: Mesh, repeats: bool) -> Any:
    """Make a prepared loader deal one process's batches out to the replicas, unchanged.

    Args:
        loader: From Accelerate, which would fill the last batches with other examples.
        mesh: The job's.
        repeats: Whether a replica that has no batch left in the last round repeats another's, or gets none.
    """
    sampler: Any = getattr(loader, "batch_sampler", None)
    if type(sampler) is BatchSamplerShard and not (sampler.split_batches or sampler.drop_last):
        sampler.__class__, sampler.even_batches, sampler.repeats = WholeBatches, True, repeats
    return dispatching_by_replica(loader, mesh, repeats)


class GroupLoader(DataLoaderShard):
    """Gives every rank of a CP group its first rank's batches, however they shuffle or augment."""

    peers: Group

    def __iter__(self) -> Iterator[Any]:
        for batch in super().__iter__():
            yield same_for_group(self.peers, [batch])[0]


class Dispatcher(DataLoaderStateMixin):
    """Takes the place of Accelerate's dispatcher, which deals rows out to ranks. This deals batches out to replicas."""

    def __init__(self, loader: Any, mesh: Mesh, repeats: bool, skip: int = 0) -> None:
        self.loader, self.mesh, self.repeats, self.skip = loader, mesh, repeats, skip
        self.base_dataloader = loader.base_dataloader
        self.gradient_state, self.last_round = GradientState(), 0
        self.dataset, self.batch_size, self.set_epoch = loader.dataset, loader.batch_size, loader.set_epoch

    def skipping(self, batches: int) -> "Dispatcher":
        return Dispatcher(self.loader, self.mesh, self.repeats, batches)

    def __len__(self) -> int:
        batches, replicas = len(self.base_dataloader), self.mesh.replicas.size
        return batches // replicas if self.base_dataloader.drop_last else -(-batches // replicas)

    def __iter__(self) -> Iterator[Any]:
        world, replicas = self.mesh.world, self.mesh.replicas
        source = iter(self.base_dataloader if world.rank == 0 else ())
        for _ in islice(source, self.skip * replicas.size):
            pass

        def deal() -> list[Any]:
            batches = broadcast_batches(world, [_left_on_host(x, world) for x in islice(source, replicas.size)])
            return [] if self.base_dataloader.drop_last and len(batches) < replicas.size else batches

        self.begin()
        try:
            batches = deal()
            while batches:
                dealt, batches = batches, deal()
                if not batches:
                    sizes = [find_batch_size(batch) or 0 for batch in dealt]
                    full = self.base_dataloader.batch_size or 0
                    rows = sum(max(size, full) for size in sizes[:-1]) + sizes[-1]
                    self.end_of_dataloader, self.last_round = True, len(dealt)
                    self.remainder = rows if replicas.size > 1 else 0
                if self.repeats or replicas.rank < len(dealt):
                    yield dealt[replicas.rank % len(dealt)]
        finally:
            self.end()


def _left_on_host(batch: Any, world: Group) -> Any:
    return media_left_on_host(batch, world.device) if isinstance(batch, Mapping) else batch


class WholeBatches(BatchSamplerShard):
    """One process's batches, dealt out in turn. Its length is the same on every replica."""

    repeats: bool

    @property
    def last_round(self) -> int:
        """The number of replicas whose last batch is their own."""
        return (len(self.batch_sampler) - 1) % self.num_processes + 1

    def __iter__(self) -> Iterator[list[int]]:
        batches = iter(self.batch_sampler)
        while dealt := list(islice(batches, self.num_processes)):
            if self.repeats or self.process_index < len(dealt):
                yield dealt[self.process_index % len(dealt)]
