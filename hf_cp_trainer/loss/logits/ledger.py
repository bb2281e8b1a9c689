"""What is known of one projection's logits: which have been read, and the narrow results that were computed of them."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_cp_trainer.loss.logits.assignment import take_tokens
from hf_cp_trainer.loss.logits.graph import Projection, number_tokens
from hf_cp_trainer.loss.logits.recipe import Recipe, Request
from hf_cp_trainer.tensors import upload


class Found(NamedTuple):
    """The results for some of the tokens that were asked for, and on the host their places among those."""

    places: Tensor
    results: Sequence[Tensor]


class _Table:
    """One recipe's results, with room for one label of each entry."""

    def __init__(self, num_entries: int, examples: Sequence[Tensor]) -> None:
        self.is_known = torch.zeros(num_entries, dtype=torch.bool, device="cpu")
        self.labels = torch.zeros(num_entries, dtype=torch.long, device="cpu")
        self.results = [x.new_empty(num_entries, *x.shape[1:]) for x in examples]

    def has(self, entries: Tensor, labels: Tensor) -> Tensor:
        return self.is_known[entries] & (self.labels[entries] == labels)


class Ledger:
    """The reads and results of a projection's tokens. It is the same on every rank.

    It has an *entry* for each token, but one for all the copies of a token in a shared prefix. Its tensors are made
    and changed outside inference mode, since the logits may be read both inside and outside it.
    """

    @torch.inference_mode(False)
    def __init__(self, projection: Projection) -> None:
        self._entries = number_tokens([projection.num_tokens])
        if projection.shard.context.plan.tree is not None:
            self._entries = projection.slots(self._entries).unique(return_inverse=True)[1]
        self._is_read = torch.zeros_like(self._entries, dtype=torch.bool)
        self._has_gradient = torch.zeros_like(self._is_read)
        self._is_only_scored = torch.zeros_like(self._is_read)
        self._tables: defaultdict[Recipe, dict[Hashable, _Table]] = defaultdict(dict)

    # Reads

    def note_read(self, tokens: Tensor, has_gradient: bool) -> tuple[Tensor, int]:
        """Return which tokens were read before, and how many of those that were scored now get a second gradient."""
        entries = self._entries[tokens]
        is_repeated = self._is_read[entries]
        self._is_read[entries] = True
        if not has_gradient:
            return is_repeated, 0
        scored_and_read_again = entries[self._is_only_scored[entries] & self._has_gradient[entries]]
        self._is_only_scored[scored_and_read_again] = False
        self._has_gradient[entries] = True
        return is_repeated, len(scored_and_read_again)

    def note_scored(self, tokens: Tensor) -> None:
        """Note the tokens of the model's own loss."""
        self._is_only_scored[self._entries[tokens]] = True

    # Results

    def look_up(self, tokens: Tensor, request: Request) -> tuple[list[Found], Tensor]:
        """Return copies of the results that are known, and the places of the tokens for which none is."""
        entries = self._entries[tokens]
        is_missing = torch.ones_like(entries, dtype=torch.bool)
        found = []
        for table in self._tables[request.recipe].values():
            places = (is_missing & table.has(entries, request.labels)).nonzero()[:, 0]
            if len(places):
                copies = [x.index_select(0, upload(entries[places], x.device)) for x in table.results]
                found.append(Found(places, copies))
                is_missing[places] = False
        return found, is_missing.nonzero()[:, 0]

    def unknown(self, tokens: Tensor, request: Request) -> Tensor:
        """Return the places of the tokens for which no result is known, in order, and at most one for each entry."""
        entries = self._entries[tokens]
        is_unknown = _is_first(entries)
        for table in self._tables[request.recipe].values():
            is_unknown &= ~table.has(entries, request.labels)
        return is_unknown.nonzero()[:, 0]

    @torch.inference_mode(False)
    def keep(self, tokens: Tensor, request: Request, results: Sequence[Tensor], source: Hashable) -> None:
        """Copy results. They replace those that the same source has given for the same recipe and tokens."""
        tables = self._tables[request.recipe]
        if source not in tables:
            tables[source] = _Table(len(self._entries), results)
        table = tables[source]
        places = _is_first(self._entries[tokens]).nonzero()[:, 0]
        entries = self._entries[tokens[places]]
        table.is_known[entries] = True
        table.labels[entries] = request.labels[places]
        for kept, result in zip(table.results, results, strict=True):
            kept[upload(entries, kept.device)] = take_tokens(result, places)


def _is_first(values: Tensor) -> Tensor:
    """Return for each value whether no equal one comes before it."""
    is_first = torch.zeros_like(values, dtype=torch.bool)
    is_first[torch.from_numpy(np.unique(values.numpy(), return_index=True)[1])] = True
    return is_first
