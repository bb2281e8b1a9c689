"""Making a CP group act as one data-parallel replica: one batch in, one copy of each result out."""

import hashlib
import pickle
import random
from collections import UserDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard, DataLoaderStateMixin
from accelerate.state import GradientState
from accelerate.utils import find_batch_size, recursively_apply
from torch import Tensor
from transformers.utils import ModelOutput

from . import upstream
from .collectives import Group, as_bytes, pad_rows
from .mesh import Mesh

TOWER_STATES = ("image_hidden_states", "video_hidden_states", "audio_hidden_states")
FOLD = 509  # the width at which a tensor's words are laid out to be summed


def same_for_group(cp: Group, batches: list[Any]) -> list[Any]:
    """Return the first rank's batches, and take over its random state. Only what differs is sent."""
    if cp.size == 1:
        return batches
    generators = [torch] if cp.device.type == "cpu" else [torch, torch.get_device_module(cp.device)]
    states = [generator.get_rng_state() for generator in generators]
    host_states = random.getstate(), np.random.get_state()
    marks = [fingerprint(batches), fingerprint([states, pickle.dumps(host_states)])]
    least = cp.least([*marks, *(-mark for mark in marks)])
    if least[1] != -least[3]:
        for generator, state in zip(generators, states, strict=True):
            generator.set_rng_state(cp.broadcast(state).cpu())
        host_states = cp.broadcast_object(host_states)
        random.setstate(host_states[0])
        np.random.set_state(host_states[1])
    if least[0] == -least[2]:
        return batches
    return [like(next(iter(batches), None), batch) for batch in broadcast_batches(cp, batches)]


def differ(group: Group, value: Any) -> bool:
    mark = fingerprint([value]) if group.size > 1 else 0
    return sum(group.least([mark, -mark])) != 0


def fingerprint(batches: list[Any]) -> int:
    """A hash that changes when values change or move. It reads each tensor twice, on the device where it lies."""
    digest = hashlib.blake2b(digest_size=7)
    for leaf in upstream.tree_leaves(_plain(batches, ordered=True)):
        if isinstance(leaf, Tensor):
            data = as_bytes(leaf.detach().contiguous())
            data = data if data.storage_offset() % 8 == 0 else data.clone()
            whole = len(data) // (8 * FOLD) * 8 * FOLD
            blocks = (data[:whole], pad_rows(data[whole:], 8 * FOLD))
            sums = [
                block.view(torch.int64).view(-1, FOLD).sum(axis) for block in blocks if len(block) for axis in (0, 1)
            ]
            digest.update(repr((leaf.shape, leaf.dtype)).encode() + torch.cat(sums).cpu().numpy().tobytes())
        elif isinstance(leaf, np.ndarray) and leaf.dtype != object:
            digest.update(leaf.tobytes())
        else:  # an object's address would differ between ranks that agree
            digest.update(repr(leaf if isinstance(leaf, str | bytes | int | float) else type(leaf)).encode())
    return int.from_bytes(digest.digest(), "big")


@dataclass
class _Slot:
    shape: torch.Size
    dtype: torch.dtype


def broadcast_batches(group: Group, batches: list[Any]) -> list[Any]:
    batches = _plain(batches)
    tensors = iter([leaf for leaf in upstream.tree_leaves(batches) if isinstance(leaf, Tensor)])
    outline = group.broadcast_object(upstream.tree_map_only(Tensor, lambda x: _Slot(x.shape, x.dtype), batches))

    def fill(slot: _Slot) -> Tensor:
        return group.broadcast(
            torch.empty(slot.shape, dtype=slot.dtype, device=group.device) if group.rank else next(tensors)
        )

    return upstream.tree_map_only(_Slot, fill, outline)


def _plain(value: Any, ordered: bool = False) -> Any:
    """Turn mappings of any class into what torch's tree functions look inside."""
    if isinstance(value, Mapping):
        pairs = [(key, _plain(item, ordered)) for key, item in value.items()]
        return sorted(pairs, key=lambda pair: str(pair[0])) if ordered else dict(pairs)
    return type(value)(_plain(item, ordered) for item in value) if type(value) in (list, tuple) else value


def like(original: Any, batch: Any) -> Any:
    """Give `batch` the class of `original`, such as `BatchEncoding`."""
    return type(original)(batch) if isinstance(original, UserDict) else batch


class Dispatcher(DataLoaderStateMixin):
    """Takes the place of Accelerate's dispatcher, which deals rows out to ranks. This deals batches out to replicas."""

    def __init__(self, loader: Any, mesh: Mesh, skip: int = 0) -> None:
        self.loader, self.mesh, self.skip = loader, mesh, skip
        self.gradient_state, self.last_round = GradientState(), 0
        self.dataset, self.batch_size, self.set_epoch = loader.dataset, loader.batch_size, loader.set_epoch

    def __len__(self) -> int:
        batches, replicas = len(self.loader.base_dataloader), self.mesh.replicas.size
        return batches // replicas if self.loader.base_dataloader.drop_last else -(-batches // replicas)

    def __iter__(self) -> Iterator[Any]:
        world, replicas = self.mesh.world, self.mesh.replicas
        source = iter(self.loader.base_dataloader if world.rank == 0 else ())
        for _ in islice(source, self.skip * replicas.size):
            pass

        def deal() -> list[Any]:
            batches = broadcast_batches(world, list(islice(source, replicas.size)))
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


@dataclass
class RowsOnly:
    """Empties the towers' outputs among one evaluation's predictions, and keeps their number that of the first batch.

    They have no entry for each row, and a replica without media has none, so gathering them would fail or hang.
    """

    world: Group
    count: int | None = None
    _marked: set[int] = field(default_factory=set)

    def mark(self, _: Any, __: Any, output: Any) -> None:
        """A forward hook for the model. Some give the towers' features as plain tensors."""
        named = output.items() if isinstance(output, Mapping) else ()
        self._marked = {x.data_ptr() for name, x in named if name in TOWER_STATES and isinstance(x, Tensor)}

    def __call__(self, outputs: Any) -> Any:
        if outputs is None or self.world.size == 1:
            return outputs
        parts = outputs if isinstance(outputs, tuple) else (outputs,)
        rows = [
            x
            for x in parts
            if not (x.data_ptr() in self._marked if isinstance(x, Tensor) else isinstance(x, ModelOutput))
        ] or list(parts)
        if self.count is None:
            self.count = max(self.world.gather_ints(len(parts) - len(rows)))
        return (*rows, *({} for _ in range(self.count))) if len(rows) + self.count > 1 else rows[0]


def gather_by_replica(accelerator: Accelerator, replicas: Group) -> None:
    """Make the accelerator's `gather`, `gather_for_metrics` and `reduce` count each CP group once."""
    state, for_metrics = accelerator.gradient_state, accelerator.gather_for_metrics

    def gather_one(x: Tensor, kept: int | None = None) -> Tensor:
        if replicas.size == 1:
            return x
        x = torch.atleast_1d(x.detach())
        counts = replicas.gather_ints(len(x)) if state.end_of_dataloader else [len(x)] * replicas.size
        return torch.cat(replicas.all_gather_rows(x, counts)[:kept])

    def gather_for_metrics(input_data: Any, use_gather_object: bool = False) -> Any:
        loader = state.active_dataloader if state.end_of_dataloader else None
        kept = getattr(getattr(loader, "batch_sampler", loader), "last_round", None)  # a packed batch is only one row
        if not use_gather_object:
            try:
                recursively_apply(lambda x: x, input_data, error_on_other_type=True)
            except TypeError:
                use_gather_object = True
            else:
                with upstream.patched(accelerator, "gather", partial(recursively_apply, gather_one, kept=kept)):
                    return for_metrics(input_data)
        if replicas.size > 1:
            input_data = [item for items in replicas.gather_objects(input_data)[:kept] for item in items]
        return input_data[: state.remainder] if state.end_of_dataloader and state.remainder > 0 else input_data

    def reduce(tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        copies = accelerator.num_processes // replicas.size
        total = type(accelerator).reduce(accelerator, tensor, reduction, scale)
        return recursively_apply(lambda x: (x / copies).to(x.dtype), total) if reduction == "sum" else total

    accelerator.gather = lambda tensor: recursively_apply(gather_one, tensor, error_on_other_type=True)
    accelerator.gather_for_metrics, accelerator.reduce = gather_for_metrics, reduce
