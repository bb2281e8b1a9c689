"""`Trainer`'s data loaders, made to serve replicas and packs."""

from dataclasses import replace
from typing import Any

from torch.utils.data import IterableDataset
from transformers import Trainer
from transformers.trainer_pt_utils import LengthGroupedSampler

from hf_cp_trainer.compat.python import patched
from hf_cp_trainer.compat.trainer import loaders_batched_by
from hf_cp_trainer.data.sampler import PackingSampler
from hf_cp_trainer.integrations.accelerate.loaders import Dispatcher, dealing_whole_batches, dispatching_by_replica
from hf_cp_trainer.integrations.accelerate.replicas import ReplicaAccelerator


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
