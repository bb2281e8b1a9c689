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
from transformers.trainer_pt_utils import LengthGroupedSampler

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.trainer import loaders_batched_by
from hf_cp_trainer.data.sampler import PackingSampler
from hf_cp_trainer.distributed.batches import broadcast_batches, same_for_group
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.mesh import Mesh
from hf_cp_trainer.distributed.on_host import media_left_on_host
from hf_cp_trainer.integrations.replicas import ReplicaAccelerator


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


class ReplicaLoaders(Trainer):
    """`Trainer`'s loaders, by replica. Together the replicas get one process's batches, unchanged and each once."""

    accelerator: ReplicaAccelerator
    _cp_needs_even_batches = False  # every replica's batches must have the same size
    _cp_pack_group: int | None = None  # the packs that are dealt together, if not those of an optimizer step

    def __init__(self, *args: Any, packs: PackingSampler | None = None, **kwargs: Any) -> None:
        self._cp_packs = packs
        super().__init__(*args, **kwargs)

    def _cp_batches_per_step(self) -> int:
        """The micro-batches of an optimizer step, over all replicas."""
        return self.accelerator.mesh.replicas.size * self.args.gradient_accumulation_steps

    def get_train_dataloader(self) -> Any:
        if self._cp_packs is None:
            return super().get_train_dataloader()
        if len(self._cp_packs.lengths) != len(self.train_dataset):
            raise ValueError("`packs` has the lengths of other rows than `train_dataset`. Give one for each row.")
        # A step then holds the same packs however it is divided into replicas and micro-batches.
        packs = replace(self._cp_packs, replicas=self._cp_pack_group or self._cp_batches_per_step())
        with loaders_batched_by(packs), patched(self.accelerator.dataloader_config, "even_batches", False):
            return super().get_train_dataloader()

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        sampler = super()._get_train_sampler(*args, **kwargs)
        if isinstance(sampler, LengthGroupedSampler):  # as for packs, the order then follows from a step's size
            sampler.batch_size *= self.accelerator.mesh.replicas.size
        return sampler

    def train(self, *args: Any, **kwargs: Any) -> Any:
        get_loader = self.get_train_dataloader  # a subclass may have replaced the method
        with patched(self, "get_train_dataloader", lambda: self._cp_dealing(get_loader(), repeats=False)):
            return super().train(*args, **kwargs)

    def _get_dataloader(self, dataset: Any, *args: Any, is_training: bool = False, **kwargs: Any) -> Any:
        settings = self.accelerator.dataloader_config
        dispatch = settings.dispatch_batches
        if self.accelerator.mesh.replicas.size > 1:
            if settings.split_batches:
                dispatch = False
            elif isinstance(dataset, IterableDataset) and not (is_training or self._cp_needs_even_batches):
                dispatch = True  # only a dispatcher knows where a stream's last rows are
        with patched(settings, "dispatch_batches", dispatch):
            loader = super()._get_dataloader(dataset, *args, is_training=is_training, **kwargs)
        return self._cp_dealing(loader, repeats=not is_training)

    def _cp_dealing(self, loader: Any, repeats: bool) -> Any:
        if self._cp_needs_even_batches:
            return dispatching_by_replica(loader, self.accelerator.mesh)
        return dealing_whole_batches(loader, self.accelerator.mesh, repeats)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, Dispatcher):
            return dataloader.skipping(num_batches)
        return super().get_resumed_dataloader(dataloader, num_batches)
