"""Data loaders that deal batches out to replicas, not to ranks.

The replicas get one process's batches in turn. A *round* is one batch for each replica. An epoch's last round may be
short: the replicas without a batch then either repeat another's, as a filler, or get none.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias

from accelerate.data_loader import (
    BatchSamplerShard,
    DataLoaderDispatcher,
    DataLoaderShard,
    DataLoaderStateMixin,
    SkipBatchSampler,
)
from accelerate.state import GradientState
from accelerate.utils import find_batch_size

from hf_cp_trainer.distributed.batches import broadcast_batches, same_for_group
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.mesh import Mesh
from hf_cp_trainer.distributed.on_host import media_left_on_host
from hf_cp_trainer.tensors import ceil_div

Loader: TypeAlias = "DataLoaderShard | DataLoaderDispatcher | Dispatcher"  # what `prepare` makes of a `DataLoader`


def dispatch_by_replica(loader: Loader, mesh: Mesh, repeats: bool = True) -> Loader:
    """Return a `Dispatcher` in place of Accelerate's, and any other loader as it is."""
    if issubclass(type(loader), DataLoaderDispatcher) and mesh.world.size > 1:
        return Dispatcher(loader, mesh, repeats)
    return loader


def deal_batches_unchanged(loader: Loader, mesh: Mesh, repeats: bool) -> Loader:
    """Make a prepared loader deal one process's batches out to the replicas, unchanged.

    Args:
        loader: From Accelerate, which would fill the last batches with other examples.
        mesh: The job's ranks.
        repeats: Whether a replica that has no batch in the last round repeats another's, or gets none.
    """
    sampler: Any = getattr(loader, "batch_sampler", None)
    if type(sampler) is BatchSamplerShard and not sampler.drop_last:
        sampler.__class__ = ReplicaBatchSampler
        sampler.even_batches = True  # so that its length is the same on every replica
        sampler.repeats = repeats
    return dispatch_by_replica(loader, mesh, repeats)


def last_round_of(loader: Loader) -> list[int] | None:
    """Return the sizes of the real batches in the last round, once a loader has drawn it. Others' loaders give `None`.

    If the loader has no fixed batch size, as with packs, each batch has the size 1.
    """
    dealer = getattr(loader, "batch_sampler", loader)
    while isinstance(dealer, SkipBatchSampler):
        dealer = dealer.batch_sampler
    return getattr(dealer, "last_round", None)


class ReplicaBatchSampler(BatchSamplerShard):
    """Deals one process's batches of indices out in turn. With `split_batches`, it deals out the parts of each."""

    repeats: bool
    last_round: list[int] | None = None

    def __iter__(self) -> Iterator[list[int]]:
        for batches in self._rounds():
            self.last_round = [len(batch) if self.batch_size else 1 for batch in batches]
            if self.repeats or self.process_index < len(batches):
                yield batches[self.process_index % len(batches)]

    def _rounds(self) -> Iterator[list[list[int]]]:
        if not self.split_batches:
            yield from _in_groups(self.batch_sampler, self.num_processes)
            return
        for batch in self.batch_sampler:
            yield list(_in_groups(batch, self.batch_size // self.num_processes))


def _in_groups(items: Iterable, size: int) -> Iterator[list]:
    iterator = iter(items)
    while group := list(islice(iterator, size)):
        yield group


class GroupLoader(DataLoaderShard):
    """Gives every rank of a CP group its first rank's batches, however the ranks shuffle or augment.

    Attributes:
        peers: The ranks that share a batch.
        observe: Gets the loader and an epoch's batches, and yields those.
    """

    peers: Group
    observe: Callable[[Loader, Iterator], Iterator]

    def __iter__(self) -> Iterator:
        shared_batches = (same_for_group(self.peers, [batch])[0] for batch in super().__iter__())
        return self.observe(self, shared_batches)


@dataclass(eq=False)
class Dispatcher(DataLoaderStateMixin):
    """Reads the data on the first rank, and deals its batches out to the replicas.

    It replaces Accelerate's dispatcher, which deals examples out to ranks.

    Args:
        loader: Accelerate's dispatcher.
        mesh: The job's ranks.
        repeats: Whether a replica that has no batch in the last round repeats another's, or gets none.
        skipped_rounds: How many rounds to leave out at the start, when a run resumes.
        observe: Gets the loader and an epoch's batches, and yields those.
    """

    loader: DataLoaderDispatcher
    mesh: Mesh
    repeats: bool
    skipped_rounds: int = 0
    observe: Callable[[Loader, Iterator], Iterator] | None = None

    def __post_init__(self) -> None:
        self.base_dataloader = self.loader.base_dataloader
        self.dataset = self.loader.dataset
        self.batch_size = self.loader.batch_size
        self.set_epoch = self.loader.set_epoch
        self.gradient_state = GradientState()
        self.last_round: list[int] | None = None

    def skip_first_batches(self, num_batches: int) -> "Dispatcher":
        """Return a dispatcher that leaves out each replica's first batches."""
        return Dispatcher(self.loader, self.mesh, self.repeats, num_batches, self.observe)

    def __len__(self) -> int:
        if self.base_dataloader.drop_last:
            return len(self.base_dataloader) // self.mesh.replicas.size
        return ceil_div(len(self.base_dataloader), self.mesh.replicas.size)

    def __iter__(self) -> Iterator:
        return self.observe(self, self._deal()) if self.observe else self._deal()

    def _deal(self) -> Iterator:
        """Yield this replica's batches. Reading one round ahead shows which round is the last."""
        replicas = self.mesh.replicas
        source = iter(self.base_dataloader if self.mesh.world.rank == 0 else ())
        for _ in islice(source, self.skipped_rounds * replicas.size):
            pass
        self.begin()
        try:
            next_batches = self._receive_round(source)
            while next_batches:
                batches = next_batches
                next_batches = self._receive_round(source)
                if not next_batches:
                    self._record_last_round(batches)
                if self.repeats or replicas.rank < len(batches):
                    yield batches[replicas.rank % len(batches)]
        finally:
            self.end()

    def _receive_round(self, source: Iterator) -> list:
        """Return the first rank's next round on every rank, or nothing at the end of the epoch."""
        world = self.mesh.world
        num_replicas = self.mesh.replicas.size
        batches = [
            media_left_on_host(batch, world.device) if isinstance(batch, Mapping) else batch
            for batch in islice(source, num_replicas)
        ]
        batches = broadcast_batches(world, batches)
        if self.base_dataloader.drop_last and len(batches) < num_replicas:
            return []
        return batches

    def _record_last_round(self, batches: list) -> None:
        """Set what `gather_for_metrics` needs to drop the fillers."""
        sizes = [find_batch_size(batch) or 0 for batch in batches]
        batch_size = self.base_dataloader.batch_size or 0
        self.end_of_dataloader = True
        self.last_round = sizes if sizes[0] == batch_size and all(sizes) else [1] * len(batches)
        self.remainder = 0
        if self.mesh.replicas.size > 1:  # a packed batch has one sequence, however many examples it holds
            self.remainder = sum(max(size, batch_size) for size in sizes[:-1]) + sizes[-1]
