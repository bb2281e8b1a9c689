"""Probing a decoder in its first call, so that one which would not be exact is refused before the first update."""

from collections.abc import Container, Iterator
from contextlib import contextmanager

import torch

from hf_cp_trainer.compat.torch import rng_forked
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.engine.sharded_model import ShardedModel
from hf_cp_trainer.layers.attention.masks import Mask
from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.patch import Function
from hf_cp_trainer.model.probe import PROBE_SEQUENCES, PROBE_TOKENS, changing_hooks, probe
from hf_cp_trainer.plan.segments import Segments
from hf_cp_trainer.plan.shard_plan import ShardPlan


@contextmanager
def probed(model: ShardedModel, forward: Function) -> Iterator[bool]:
    """Wrap a call of the decoder. Yield whether the model's own default positions skip padding."""
    parts, mesh, findings = model.parts, model.job.mesh, model.findings
    if findings.positions_skip_padding is not None:
        yield findings.positions_skip_padding
        return
    skips_padding = _probe(model, forward, hooks=())
    with changing_hooks(parts.decoder.modules() if mesh.peers.size > 1 else ()) as hooks:
        yield skips_padding
    if not mesh.lockstep(parts.model).all_true(not hooks):  # hooks that change values count as the model's code
        skips_padding = _probe(model, forward, hooks)
    findings.positions_skip_padding = skips_padding


def _probe(model: ShardedModel, forward: Function, hooks: Container[Function]) -> bool:
    device = model.job.mesh.device
    alone = Group(device)
    plan = ShardPlan.of(alone, Segments.unpacked(torch.ones(PROBE_SEQUENCES, PROBE_TOKENS, dtype=torch.bool)))
    query_scale = model.parts.family.query_scale
    context = ShardContext(plan, alone, alone, model.job.config, query_scale=query_scale, probing=True)
    with context.active(), rng_forked(device):
        skips_padding = probe(model.parts, forward, device, hooks)
    masks = {mask for mask in context.probed_masks if isinstance(mask, Mask)}
    model.findings.looks_ahead = any(mask.looks_ahead(device) for mask in masks)
    return skips_padding
