"""Running a tower on this rank's share of the items, in step with the other ranks."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import nn

from hf_cp_trainer.distributed.agreement import Rendezvous
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.mesh import is_sharded
from hf_cp_trainer.distributed.randomness import RankRandomness, digest
from hf_cp_trainer.media.assembly import FeatureAssembler
from hf_cp_trainer.media.batch_norm import SameLayerDrop, check_ranks_before, sync_batch_norms, training_batch_norms
from hf_cp_trainer.media.division import Division, find_originals
from hf_cp_trainer.media.encoders import Encoder
from hf_cp_trainer.media.findings import TowerFindings
from hf_cp_trainer.media.outputs import TowerOutput, map_features, regroup_entries
from hf_cp_trainer.media.placeholders import Repeats
from hf_cp_trainer.media.shares import TowerCall, count_chunks, encode_run
from hf_cp_trainer.model.families import Items
from hf_cp_trainer.model.probe import changing_hooks

T = TypeVar("T")


class TowerRecord(NamedTuple):
    """What the ranks agree on once each has encoded its items."""

    hooks_changed_values: bool
    division: int  # a hash of the `Division`, which follows from the pixels if any item repeats


@dataclass
class WorkSharing:
    """Shares the towers' work in one call of the model. Every rank of the group must call its methods.

    Args:
        cp: The ranks.
        model: The trainer's model, whose mode says whether dropout is on.
        findings: Where to note a hook that changes values.
        randomness: This rank's own, for dropout.
        step_exits: Closes after the step's backward.
        chunk_values: How many values of pixels or audio a tower encodes at a time.
        assembler: Puts the ranks' features together.
    """

    cp: Group
    model: nn.Module
    findings: TowerFindings
    randomness: RankRandomness
    step_exits: ExitStack
    chunk_values: int
    assembler: FeatureAssembler

    def encode(self, call: TowerCall, items: Items, is_trusted: bool, finds_repeats: bool) -> TowerOutput | None:
        """Encode this rank's share of the items, and return the output for all of them.

        Args:
            call: The model's call.
            items: Its arguments, split.
            is_trusted: Whether the user has registered the splitter, and so answers for their hooks in the tower.
            finds_repeats: Whether to look for equal items, and to encode each only once.

        Returns:
            `None` if a hook of the user's turns out to change values. The tower must then run in full.
        """
        encoder = call.encoder
        # BatchNorm needs all of a rank's items at once, and every rank must call an FSDP2 unit equally often.
        needs_one_call = bool(training_batch_norms(encoder.modules())) or any(map(is_sharded, encoder.towers))
        all_distinct = list(range(len(items.costs)))
        originals = find_originals(items) if finds_repeats else all_distinct
        division = Division.of(items.costs, all_distinct if needs_one_call else originals, self.cp.size)
        outputs = self._encode_local_runs(call, items, division, needs_one_call, is_trusted)
        if outputs is None:
            return None
        if originals != all_distinct:
            self.assembler.repeats[encoder.kind] = Repeats(torch.tensor(originals))
        if self.cp.size == 1 and not division.has_repeats:
            return map_features(partial(regroup_entries, items), list(outputs.values()), items.outputs)
        if self.assembler.is_lazy and items.proportional and not is_trusted:
            # These built-in families only concatenate their entries again, which is slow for hundreds of them.
            items = replace(items, entries=None)
        return self.assembler.assemble_output(outputs, items, division, encoder.kind)

    def _encode_local_runs(
        self, call: TowerCall, items: Items, division: Division, needs_one_call: bool, is_trusted: bool
    ) -> dict[range, TowerOutput] | None:
        """Return the output for each of this rank's runs."""
        encoder = call.encoder
        modules = encoder.modules()
        norms = training_batch_norms(modules)
        # A rank without items encodes the cheapest one and discards it, so that backward is the same on all ranks.
        runs = division.runs[self.cp.rank] or [_cheapest_item(items)]

        def encode_runs() -> dict[range, TowerOutput]:
            saves_memory = not needs_one_call and count_chunks(call, items, runs, self.chunk_values) > 1
            outputs = {}
            for run in runs:
                num_chunks = count_chunks(call, items, [run], self.chunk_values) if saves_memory else 1
                outputs[run] = encode_run(call, items, run, num_chunks, saves_memory)
            return outputs

        syncs_norms = bool(norms) and self.cp.size > 1
        if syncs_norms:
            self.step_exits.enter_context(sync_batch_norms(norms, self.cp, list(map(bool, division.runs))))
        syncs_layer_drop = syncs_norms and any(vars(module).get("layerdrop") for module in modules)
        watched = [] if is_trusted else [module for module in modules if module is not encoder.owner]
        with SameLayerDrop() if syncs_layer_drop else nullcontext():
            return self.run_locally(encoder, watched, encode_runs, norms, division)

    def run_locally(
        self,
        part: Encoder | nn.Module,
        watched: list[nn.Module],
        run: Callable[[], T],
        norms: Sequence[nn.Module] = (),
        division: Division | None = None,
    ) -> T | None:
        """Call `run` with this rank's own dropout masks. If it fails on one rank, raise on all.

        Args:
            part: The encoder or the projector that `run` calls on this rank's items.
            watched: The modules in it whose hooks are watched.
            run: The work.
            norms: The BatchNorms in it, at which the ranks wait for each other.
            division: The one that this rank has followed, which must be that of all.

        Returns:
            What `run` returns, or `None` if a hook changed values on any rank, since it may have mixed the items.
        """
        with Rendezvous(self.cp) as rendezvous, changing_hooks(watched) as hooks:
            with self.randomness.own(self.model.training), check_ranks_before(norms, rendezvous):
                output = run()
            records = rendezvous.all_gather(TowerRecord(bool(hooks), digest(repr(division))))
        if len({record.division for record in records}) > 1:
            raise ValueError(
                "The ranks of a CP group called the model with different media. Change the batch in the collator, or "
                "draw only from the global generators of torch, NumPy or `random`."
            )
        if any(record.hooks_changed_values for record in records):
            self.findings.changed_by_hooks.add(id(part))
            return None
        return output


def _cheapest_item(items: Items) -> range:
    """Return the run that has only the item of the lowest cost."""
    costs = list(items.costs)
    index = costs.index(min(costs))
    return range(index, index + 1)
