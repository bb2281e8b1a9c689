"""`Trainer`'s data loaders, made to serve replicas and packs."""

from dataclasses import replace
from typing import Any

from torch.utils.data import Dataset, IterableDataset, Sampler
from transformers import Trainer
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import TrainOutput

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.trainer import loaders_batched_by
from hf_cp_trainer.data.sampler import PackingSampler
from hf_cp_trainer.engine.prefixes import doubt_about_sharing
from hf_cp_trainer.errors import warn_once
from hf_cp_trainer.integrations.accelerate.loaders import (
    Dispatcher,
    Loader,
    deal_batches_unchanged,
    dispatch_by_replica,
)
from hf_cp_trainer.integrations.accelerate.replicas import ReplicaAccelerator


class ReplicaLoaders(Trainer):
    """Builds loaders from which the replicas together get one process's batches, unchanged and each once."""

    # What `ContextParallelTrainer` gives this class.
    accelerator: ReplicaAccelerator
    _cp_packs: PackingSampler | None

    _cp_needs_even_batches = False  # whether every replica's batches must have the same size
    _cp_pack_group: int | None = None  # how many packs are dealt together, if not those of an optimizer step
    _cp_packs_share: bool | None = None  # whether they charge a common prefix once, as the ranks agree in `train()`

    def _cp_batches_per_step(self) -> int:
        """Return the number of micro-batches in an optimizer step, over all replicas."""
        return self.accelerator.mesh.replicas.size * self.args.gradient_accumulation_steps

    def _cp_can_count_on_sharing(self) -> bool:
        """Whether this rank finds that the packs' common prefixes will be computed once. If not, it logs why."""
        engine = self.accelerator.engine
        if self._cp_packs is None or not (engine.job.config.share_prefixes and self._cp_packs.shares_prefixes):
            return False
        doubt = doubt_about_sharing(engine.prepare(self.model))
        if self.args.neftune_noise_alpha is not None:
            doubt = "NEFTune gives each example its own noise"
        if doubt and self.is_world_process_zero():
            warn_once(f"The examples have common prefixes, but the packs charge every token, because {doubt}.")
        return doubt is None

    def _cp_training_packs(self) -> PackingSampler:
        """Return the `packs` for this run. They charge a common prefix once only if it will be computed once."""
        assert self._cp_packs is not None
        shares = self._cp_can_count_on_sharing() if self._cp_packs_share is None else self._cp_packs_share
        return self._cp_packs if shares else replace(self._cp_packs, prefixes=None)

    def get_train_dataloader(self) -> Loader:
        """Return this replica's training loader. If the trainer was given `packs`, each batch is one of them."""
        if self._cp_packs is None:
            return super().get_train_dataloader()
        if len(self._cp_packs.lengths) != len(self.train_dataset):
            raise ValueError("`packs` has the lengths of other rows than `train_dataset`. Give one for each row.")
        # A step then holds the same packs however it is divided into replicas and micro-batches.
        packs = replace(self._cp_training_packs(), replicas=self._cp_pack_group or self._cp_batches_per_step())
        with loaders_batched_by(packs), patched(self.accelerator.dataloader_config, "even_batches", False):
            return super().get_train_dataloader()

    def get_resumed_dataloader(self, dataloader: Loader, num_batches: int) -> Loader:
        """Return a loader that starts later in the epoch.

        Args:
            dataloader: The training loader.
            num_batches: How many of each replica's batches to leave out.
        """
        if isinstance(dataloader, Dispatcher):
            return dataloader.skip_first_batches(num_batches)
        return super().get_resumed_dataloader(dataloader, num_batches)

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        """Wrap `get_train_dataloader` from outside, since a subclass may have replaced it."""
        stock_get_train_dataloader = self.get_train_dataloader

        def get_train_dataloader() -> Loader:
            return self._cp_deal_to_replicas(stock_get_train_dataloader(), repeats=False)

        with patched(self, "get_train_dataloader", get_train_dataloader):
            return super().train(*args, **kwargs)

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Sampler | None:
        """Group by length over all replicas, so that the order depends only on an optimizer step's size."""
        sampler = super()._get_train_sampler(*args, **kwargs)
        if isinstance(sampler, LengthGroupedSampler):
            sampler.batch_size *= self.accelerator.mesh.replicas.size
        return sampler

    def _get_dataloader(self, dataset: Dataset, *args: Any, is_training: bool = False, **kwargs: Any) -> Loader:
        settings = self.accelerator.dataloader_config
        dispatches = settings.dispatch_batches
        if self.accelerator.mesh.replicas.size > 1:
            if settings.split_batches:
                dispatches = False
            elif isinstance(dataset, IterableDataset) and not (is_training or self._cp_needs_even_batches):
                dispatches = True  # only a dispatcher knows which of a stream's examples are the last
        with patched(settings, "dispatch_batches", dispatches):
            loader = super()._get_dataloader(dataset, *args, is_training=is_training, **kwargs)
        return self._cp_deal_to_replicas(loader, repeats=not is_training)

    def _cp_deal_to_replicas(self, loader: Loader, repeats: bool) -> Loader:
        """Change how a prepared loader ends its epoch. With `repeats`, a replica without a batch gets another's."""
        if self._cp_needs_even_batches:
            return dispatch_by_replica(loader, self.accelerator.mesh)
        return deal_batches_unchanged(loader, self.accelerator.mesh, repeats)
