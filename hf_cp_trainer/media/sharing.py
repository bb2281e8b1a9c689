"""Running a tower on this rank's share of the items, in step with the other ranks."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

from torch import nn

from hf_cp_trainer.distributed.agreement import Rendezvous
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.distributed.mesh import is_sharded
from hf_cp_trainer.distributed.randomness import RankRandomness
from hf_cp_trainer.media.assembly import FeatureAssembler
from hf_cp_trainer.media.batch_norm import SameLayerDrop, check_ranks_before, sync_batch_norms, training_batch_norms
from hf_cp_trainer.media.encoders import Encoder
from hf_cp_trainer.media.findings import TowerFindings
from hf_cp_trainer.media.outputs import TowerOutput, map_features, regroup_entries
from hf_cp_trainer.media.shares import TowerCall, count_chunks, encode_run, split_evenly
from hf_cp_trainer.model.families import Items
from hf_cp_trainer.model.probe import changing_hooks

T = TypeVar("T")


class TowerRecord(NamedTuple):
    """What the ranks agree on once each has encoded its items."""

    hooks_changed_nothing: bool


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

    def encode(self, call: TowerCall, items: Items, is_trusted: bool) -> TowerOutput | None:
        """Encode this rank's run of the items, and return the output for all of them.

        Args:
            call: The model's call.
            items: Its arguments, split.
            is_trusted: Whether the user has registered the splitter, and so answers for their hooks in the tower.

        Returns:
            `None` if a hook of the user's turns out to change values. The tower must then run in full.
        """
        runs = split_evenly(items.costs, self.cp.size)
        # A rank without items encodes the cheapest one and discards it, so that backward is the same on all ranks.
        local = runs[self.cp.rank] or _cheapest_item(items)
        output = self._encode_local_items(call, items, local, [bool(run) for run in runs], is_trusted)
        if output is None:
            return None
        if self.cp.size == 1:
            return map_features(partial(regroup_entries, items), [output], items.outputs)
        if self.assembler.is_lazy and items.proportional and not is_trusted:
            # These built-in families only concatenate their entries again, which is slow for hundreds of them.
            items = replace(items, entries=None)
        return self.assembler.assemble_output(output, items, runs, local, call.encoder.kind)

    def _encode_local_items(
        self, call: TowerCall, items: Items, local: range, has_items: list[bool], is_trusted: bool
    ) -> TowerOutput | None:
        """Return the output for the `local` items. `has_items` says which ranks' items count for BatchNorm."""
        encoder = call.encoder
        modules = encoder.modules()
        norms = training_batch_norms(modules)
        # BatchNorm needs all of a rank's items at once, and every rank must call an FSDP2 unit equally often.
        needs_one_call = bool(norms) or any(map(is_sharded, encoder.towers))
        num_chunks = 1 if needs_one_call else count_chunks(call, items, local, self.chunk_values)

        syncs_norms = bool(norms) and self.cp.size > 1
        if syncs_norms:
            self.step_exits.enter_context(sync_batch_norms(norms, self.cp, has_items))
        syncs_layer_drop = syncs_norms and any(vars(module).get("layerdrop") for module in modules)
        watched = [] if is_trusted else [module for module in modules if module is not encoder.owner]
        with SameLayerDrop() if syncs_layer_drop else nullcontext():
            return self.run_locally(encoder, watched, partial(encode_run, call, items, local, num_chunks), norms)

    def run_locally(
        self,
        part: Encoder | nn.Module,
        watched: list[nn.Module],
        run: Callable[[], T],
        norms: Sequence[nn.Module] = (),
    ) -> T | None:
        """Call `run` with this rank's own dropout masks. If it fails on one rank, raise on all.

        Args:
            part: The encoder or the projector that `run` calls on this rank's items.
            watched: The modules in it whose hooks are watched.
            run: The work.
            norms: The BatchNorms in it, at which the ranks wait for each other.

        Returns:
            What `run` returns, or `None` if a hook changed values on any rank, since it may have mixed the items.
        """
        with Rendezvous(self.cp) as rendezvous, changing_hooks(watched) as hooks:
            with self.randomness.own(self.model.training), check_ranks_before(norms, rendezvous):
                output = run()
            agreed = rendezvous.minimum(TowerRecord(hooks_changed_nothing=not hooks))
        if not agreed.hooks_changed_nothing:
            self.findings.changed_by_hooks.add(id(part))
            return None
        return output


def _cheapest_item(items: Items) -> range:
    """Return the run that has only the item of the lowest cost."""
    costs = list(items.costs)
    index = costs.index(min(costs))
    return range(index, index + 1)
