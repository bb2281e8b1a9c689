"""Data loaders that deal batches out to replicas, not to ranks."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, DataLoaderShard, DataLoaderStateMixin
from accelerate.state import GradientState
from accelerate.utils import find_batch_size
from torch.utils.data import IterableDataset
from transformers import Trainer

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.trainer import loaders_batched_by
from hf_cp_trainer.data.sampler import PackingSampler
from hf_cp_trainer.distributed.batches import broadcast_batches, same_for_group
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.mesh import Mesh
from hf_cp_trainer.distributed.on_host import media_left_on_host
from hf_cp_trainer.integrations.replicas import ReplicaAccelerator


def dispatching_by_replica(loader: Any, mesh: Mesh) -> Any:
    dispatches = issubclass(type(loader), DataLoaderDispatcher) and mesh.peers.size > 1
    return Dispatcher(loader, mesh) if dispatches else loader


class GroupLoader(DataLoaderShard):
    """Gives every rank of a CP group its first rank's batches, however they shuffle or augment."""

    peers: Group

    def __iter__(self) -> Iterator[Any]:
        for batch in super().__iter__():
            yield same_for_group(self.peers, [batch])[0]


class Dispatcher(DataLoaderStateMixin):
    """Takes the place of Accelerate's dispatcher, which deals rows out to ranks. This deals batches out to replicas."""

    def __init__(self, loader: Any, mesh: Mesh, skip: int = 0) -> None:
        self.loader, self.mesh, self.skip = loader, mesh, skip
        self.gradient_state, self.last_round = GradientState(), 0
        self.dataset, self.batch_size, self.set_epoch = loader.dataset, loader.batch_size, loader.set_epoch

    def skipping(self, batches: int) -> "Dispatcher":
        return Dispatcher(self.loader, self.mesh, batches)

    def __len__(self) -> int:
        batches, replicas = len(self.loader.base_dataloader), self.mesh.replicas.size
        return batches // replicas if self.loader.base_dataloader.drop_last else -(-batches // replicas)

    def __iter__(self) -> Iterator[Any]:
        world, replicas = self.mesh.world, self.mesh.replicas
        source = iter(self.loader.base_dataloader if world.rank == 0 else ())
        for _ in islice(source, self.skip * replicas.size):
            pass

        def deal() -> list[Any]:
            batches = broadcast_batches(world, [_left_on_host(x, world) for x in islice(source, replicas.size)])
            return [] if self.loader.base_dataloader.drop_last and len(batches) < replicas.size else batches

        self.begin()
        try:
            batches = deal()
            while batches:
                dealt, batches = batches, deal()
                if not batches:
                    sizes = [find_batch_size(batch) or 0 for batch in dealt]
                    full = self.loader.base_dataloader.batch_size or 0
                    rows = sum(max(size, full) for size in sizes[:-1]) + sizes[-1]
                    self.end_of_dataloader, self.last_round = True, len(dealt)
                    self.remainder = rows if replicas.size > 1 else 0
                yield dealt[replicas.rank % len(dealt)]
        finally:
            self.end()


def _left_on_host(batch: Any, world: Group) -> Any:
    return media_left_on_host(batch, world.device) if isinstance(batch, Mapping) else batch


class WholeBatches(BatchSamplerShard):
    """For evaluation: one process's batches, unchanged. A replica that has none left repeats one, to be dropped."""

    @property
    def last_round(self) -> int:
        """The number of replicas whose last batch is their own."""
        return (len(self.batch_sampler) - 1) % self.num_processes + 1

    def __iter__(self) -> Iterator[list[int]]:
        batches = iter(self.batch_sampler)
        while dealt := list(islice(batches, self.num_processes)):
            yield dealt[self.process_index % len(dealt)]


class ReplicaLoaders(Trainer):
    """`Trainer`'s loaders, by replica. In evaluation, the replicas get one process's batches, unchanged."""

    accelerator: ReplicaAccelerator

    def __init__(self, *args: Any, packs: PackingSampler | None = None, **kwargs: Any) -> None:
        self._cp_packs = packs
        super().__init__(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        if self._cp_packs is None:
            return super().get_train_dataloader()
        if len(self._cp_packs.lengths) != len(self.train_dataset):
            raise ValueError("`packs` has the lengths of other rows than `train_dataset`. Give one for each row.")
        packs, settings = (
            replace(self._cp_packs, replicas=self.accelerator.mesh.replicas.size),
            self.accelerator.dataloader_config,
        )
        with loaders_batched_by(packs), patched(settings, "even_batches", False):
            return super().get_train_dataloader()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        get_loader, mesh = self.get_train_dataloader, self.accelerator.mesh  # a subclass may have replaced the method
        with patched(self, "get_train_dataloader", lambda: dispatching_by_replica(get_loader(), mesh)):
            return super().train(*args, **kwargs)

    def _get_dataloader(self, dataset: Any, *args: Any, is_training: bool = False, **kwargs: Any) -> Any:
        mesh, settings = self.accelerator.mesh, self.accelerator.dataloader_config
        dispatch = settings.dispatch_batches
        is_exact = not (is_training or getattr(self, "_cp_needs_even_batches", False))
        if mesh.peers.size > 1 and mesh.replicas.size > 1:
            if settings.split_batches:
                dispatch = False
            elif isinstance(dataset, IterableDataset) and is_exact:
                dispatch = True  # only a dispatcher knows where a stream's last rows are
        with patched(settings, "dispatch_batches", dispatch):
            loader = super()._get_dataloader(dataset, *args, is_training=is_training, **kwargs)
        sampler: Any = getattr(loader, "batch_sampler", None)
        if mesh.peers.size > 1 and is_exact and type(sampler) is BatchSamplerShard:
            if not (sampler.split_batches or sampler.drop_last):
                sampler.__class__, sampler.even_batches = WholeBatches, True
        return dispatching_by_replica(loader, mesh)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, Dispatcher):
            return dataloader.skipping(num_batches)
        return super().get_resumed_dataloader(dataloader, num_batches)
