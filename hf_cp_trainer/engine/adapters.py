"""Every change that the engine makes to a user's model.

An adapter's `apply` returns a context: entering it makes the change, and leaving it undoes the change. The tables are
applied in order by the objects that they are named after, and `print(trainer.sharded_model)` lists them.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from torch import nn

from hf_cp_trainer.compat.fsdp import freezing_followed, gathered_bit_for_bit, gathered_until_backward
from hf_cp_trainer.compat.liger import liger_in_triton
from hf_cp_trainer.engine.fsdp.gradients import gradient_hooks_run, gradients_completed, zero_grad_clearing_all
from hf_cp_trainer.engine.fsdp.quantized import packed_as_floats
from hf_cp_trainer.engine.fsdp.slices import edits_kept
from hf_cp_trainer.engine.fsdp.units import inputs_unrounded
from hf_cp_trainer.engine.fsdp.usable import (
    generation_gathered,
    loading_whole,
    resharded_after_use,
    saving_whole,
    unsharded_for_peft,
)
from hf_cp_trainer.engine.head import head_recorded
from hf_cp_trainer.layers.attention.band import bands, biases_as_bands
from hf_cp_trainer.layers.attention.interface import attention_across_ranks
from hf_cp_trainer.layers.fast.experts import experts_in_few_passes, stacked_experts
from hf_cp_trainer.layers.fast.gated_mlp import fusing_gated_mlps, gated_mlps
from hf_cp_trainer.layers.fast.lora import lora_in_one_pass, lora_linears
from hf_cp_trainer.layers.fast.pointwise import fusing_norms_and_rope
from hf_cp_trainer.layers.halo import modules_with_halos, reaches
from hf_cp_trainer.layers.mlp import chunked_mlps, mlps
from hf_cp_trainer.layers.recurrent import exchanging, scan_functions
from hf_cp_trainer.layers.rope import long_ropes, whole_sequence_rope
from hf_cp_trainer.layers.sparse import is_sparse, sparse_attention
from hf_cp_trainer.loss.logits.functions import gathering_for_functions
from hf_cp_trainer.loss.scale import COUNT
from hf_cp_trainer.media.attention import attending_by_length, loops_over_items
from hf_cp_trainer.media.kernels import (
    batch_norms,
    eager_before_batch_norm,
    in_mixed_precision,
    merging_by_token,
    patches_by_product,
)
from hf_cp_trainer.media.mrope import mrope_on_host
from hf_cp_trainer.media.rotary import fusing_rotary, rotary_files
from hf_cp_trainer.media.shares import frozen_keeping_nothing
from hf_cp_trainer.model.introspection import trainable
from hf_cp_trainer.model.parts import vocabulary

if TYPE_CHECKING:
    from hf_cp_trainer.engine.call import Call, Entry
    from hf_cp_trainer.engine.decoder import DecoderCall
    from hf_cp_trainer.engine.sharded_model import ShardedModel

Subject = TypeVar("Subject")


@dataclass(frozen=True)
class Adapter(Generic[Subject]):
    """One named change to a model, and whether a given model needs it."""

    name: str
    description: str
    apply: Callable[[Subject], AbstractContextManager]
    needed: Callable[["ShardedModel"], Any] = lambda _: True


@contextmanager
def applied(adapters: Iterable[Adapter[Subject]], model: "ShardedModel", subject: Subject) -> Iterator[None]:
    with ExitStack() as stack:
        for adapter in adapters:
            if adapter.needed(model):
                stack.enter_context(adapter.apply(subject))
        yield


def _towers(model: "ShardedModel") -> list[nn.Module]:
    return list(model.parts.towers().values())


def _has_method(name: str) -> Callable[["ShardedModel"], bool]:
    return lambda model: any(hasattr(type(module), name) for module in model.parts.chain)


# For a model whose FSDP2 units we choose.
UNIT_ADAPTERS: list[Adapter["ShardedModel"]] = [
    Adapter(
        "gradient_hooks",
        "Runs the hooks on the weights, with their whole gradients",
        lambda model: gradient_hooks_run(model.parts.model, model.job.mesh.world),
    ),
    Adapter(
        "gradient_agreement",
        "Gives zero gradients to towers and experts that only other ranks used",
        lambda model: gradients_completed(model.parts.model, model.job.mesh.world),
    ),
    Adapter(
        "checkpointing",
        "Recomputes the layers in backward, as the FSDP config asks",
        lambda model: model.checkpointing.applied(),  # type: ignore[has-type]
        lambda model: model.checkpointing.modules,
    ),
    Adapter(
        "whole_saving",
        "Makes `save_pretrained` gather the weights, and keep their names",
        lambda model: saving_whole(model.parts.model, model.job.mesh.world),
        lambda model: hasattr(model.parts.model, "save_pretrained"),
    ),
    Adapter(
        "whole_loading",
        "Lets `load_state_dict` and `load_adapter` take whole tensors",
        lambda model: loading_whole(model.parts.model),
    ),
    Adapter(
        "peft_changes",
        "Unshards the model before `get_peft_model` and `merge_and_unload`",
        lambda model: unsharded_for_peft(model.parts.model),
    ),
]

# For any model under FSDP2, also one that was sharded as it loaded.
FSDP_ADAPTERS: list[Adapter["ShardedModel"]] = [
    Adapter(
        "editing",
        "Lets rows of a sharded weight be edited",
        lambda model: edits_kept(model.parts.model, model.job.mesh.world),
    ),
    Adapter(
        "resharding",
        "Reshards the weights after a call outside a step",
        lambda model: resharded_after_use(model.parts.model),
    ),
    Adapter(
        "gathered_generation",
        "Gathers the root's weights for `generate()`",
        lambda model: generation_gathered(model.parts.model),
        lambda model: hasattr(model.parts.model, "generate"),
    ),
    Adapter(
        "freezing",
        "Lets weights be frozen and unfrozen at any time",
        lambda model: freezing_followed(model.parts.model),
    ),
    Adapter(
        "packed_weights",
        "Gathers 4-bit weights bit for bit",
        lambda model: gathered_bit_for_bit(model.parts.model, packed_as_floats(model.parts)),
        lambda model: packed_as_floats(model.parts),
    ),
    Adapter(
        "zero_grad",
        "Makes `zero_grad` clear an unfinished accumulation too",
        lambda model: zero_grad_clearing_all(model.parts.model),
    ),
]

# These stay applied in backward, so that recomputation runs the same code.
STEP_ADAPTERS: list[Adapter["ShardedModel"]] = [
    Adapter(
        "attention",
        "Attends across the ranks, with masks as ranges of keys",
        lambda model: attention_across_ranks(model.parts.decoder_configs()),
    ),
    Adapter(
        "recurrent",
        "Gives convolutions a halo, and scans the whole row for some of the heads",
        lambda model: exchanging(model.parts),
        lambda model: model.parts.find(scan_functions),
    ),
    Adapter(
        "halos",
        "Gives modules that look a few tokens back those tokens",
        lambda model: modules_with_halos(model.parts),
        lambda model: model.parts.find(reaches),
    ),
    Adapter(
        "sparse_attention",
        "Runs indexers on blocks of queries, and attends only to the chosen keys",
        lambda model: sparse_attention(model.parts),
        lambda model: model.parts.find(is_sparse),
    ),
    Adapter(
        "position_bias",
        "Forms a position bias only for the band of keys that has one",
        lambda model: biases_as_bands(model.parts),
        lambda model: model.parts.find(bands),
    ),
    Adapter(
        "long_rope",
        "Shows long and dynamic RoPE each document's largest position",
        lambda model: whole_sequence_rope(model.parts),
        lambda model: model.parts.find(long_ropes),
    ),
    Adapter(
        "gated_mlps",
        "Compiles gated MLPs' activations, and saves none, for a long shard on a GPU",
        lambda model: fusing_gated_mlps(model.parts),
        lambda model: model.parts.find(gated_mlps),
    ),
    Adapter(
        "mlp_chunks",
        "Runs dense MLPs on `mlp_chunk_tokens` tokens at a time",
        lambda model: chunked_mlps(model.parts, model.job.config.mlp_chunk_tokens),
        lambda model: model.parts.find(mlps),
    ),
    Adapter(
        "fused_pointwise",
        "Compiles the norms and RoPE, for a long shard on a GPU",
        lambda model: fusing_norms_and_rope(model.parts),
    ),
    Adapter(
        "liger_in_triton",
        "Chooses those of Liger's kernels that do not compile for each length",
        lambda _: liger_in_triton(),
        lambda model: model.job.mesh.device.type == "cuda" and "liger_kernel" in sys.modules,
    ),
    Adapter(
        "lora",
        "Adds a base layer's product onto its adapter's, in one pass",
        lambda model: lora_in_one_pass(model.parts),
        lambda model: model.parts.find(lora_linears),
    ),
    Adapter(
        "experts",
        "Runs grouped experts in few passes, on `mlp_chunk_tokens` tokens at a time",
        lambda model: experts_in_few_passes(model.parts),
        lambda model: model.parts.find(stacked_experts),
    ),
    Adapter(
        "tower_precision",
        "Runs towers in the job's mixed precision",
        lambda model: in_mixed_precision(model.parts, model.job.dtype, model.job.mesh.device),
        lambda model: model.job.dtype and _towers(model),
    ),
    Adapter(
        "tower_batch_norm",
        "Uses eager attention in towers whose BatchNorm sees padding",
        lambda model: eager_before_batch_norm(_towers(model)),
        lambda model: any(map(batch_norms, _towers(model))),
    ),
    Adapter(
        "tower_rotary",
        "Compiles the towers' rotary embedding, for many patches on a GPU",
        lambda model: fusing_rotary(model.parts),
        lambda model: model.parts.find(rotary_files),
    ),
    Adapter(
        "tower_patches",
        "Embeds patches by a matrix product, not a 3-D convolution",
        lambda model: patches_by_product(model.parts.tower_modules()),
        lambda model: any(type(module) is nn.Conv3d for module in model.parts.tower_modules()),
    ),
    Adapter(
        "tower_attention",
        "Attends to all frames of one size in one call",
        lambda model: attending_by_length(model.parts.tower_modules()),
        lambda model: any(map(loops_over_items, model.parts.tower_modules())),
    ),
    Adapter(
        "entrances",
        "Reads and checks the batch, wherever the model is called",
        lambda model: model.entrances(),  # type: ignore[has-type]
    ),
    Adapter(
        "sharded_logits",
        "Records the head's call, to run it later on each rank's share of the tokens",
        head_recorded,
        lambda model: vocabulary(model.parts.head),
    ),
    Adapter(
        "autograd_functions",
        "Gives custom autograd functions real tensors in place of sharded logits",
        lambda model: gathering_for_functions(model.job.tokenwise),
        lambda model: vocabulary(model.parts.head),
    ),
    Adapter(
        "unrounded_inputs",
        "Keeps FSDP2 from rounding positions and the token count to 16 bits",
        lambda model: inputs_unrounded(model.parts.model, ("position_ids", COUNT), model.job.mesh.device),
    ),
    Adapter(
        "plain_generation",
        "Lets `generate()` run the ordinary model",
        lambda model: model.plain_generation(),  # type: ignore[has-type]
        _has_method("generate"),
    ),
]

ENTRY_ADAPTERS: list[Adapter["Entry"]] = [
    Adapter(
        "inner_calls",
        "Keeps inner modules from reading the batch again",
        lambda entry: entry.inner_calls_plain(),  # type: ignore[has-type]
    ),
    Adapter(
        "frozen_towers",
        "Keeps checkpointing from asking for gradients in frozen towers",
        lambda entry: frozen_keeping_nothing(_towers(entry.model)),
        lambda model: not all(map(trainable, _towers(model))),
    ),
    Adapter(
        "shared_towers",
        "Encodes a share of the media items on each rank, a chunk at a time",
        lambda entry: entry.towers.installed(),
        _towers,
    ),
    Adapter(
        "lazy_embedding",
        "Merges text and media as row numbers, and embeds only a rank's own tokens",
        lambda entry: entry.merge.embedding_lazily(),
        lambda model: _towers(model) and model.parts.embedding is not None,
    ),
    Adapter(
        "merge_by_token", "Scatters media features by token, not by element", lambda _: merging_by_token(), _towers
    ),
]

CALL_ADAPTERS: list[Adapter["Call"]] = [
    Adapter(
        "mrope_on_host",
        "Computes mRoPE positions on the host while the tower runs",
        lambda call: mrope_on_host(call.entry.modules, call.batch.inputs, _towers(call.entry.model)),
        _has_method("get_rope_index"),
    ),
    Adapter(
        "mrope_by_document",
        "Computes mRoPE positions for each packed document",
        lambda call: call.mrope,
        _has_method("compute_3d_position_ids"),
    ),
    Adapter(
        "zigzag",
        "Shards the rows at the decoder's entrance, and unshards its outputs",
        lambda call: call.decoder_sharded(),
    ),
    Adapter(
        "chunked_loss",
        "Scores each rank's share of the tokens, `loss_chunk_tokens` at a time",
        lambda call: call.loss.installed() if call.loss else nullcontext(),
        lambda model: model.parts.has_standard_loss,
    ),
]

DECODER_ADAPTERS: list[Adapter["DecoderCall"]] = [
    Adapter(
        "neftune",
        "Adds NEFTune's noise at the whole row's length",
        lambda call: call.noise_at_full_length(),  # type: ignore[has-type]
        lambda model: hasattr(model.parts.embedding, "neftune_noise_alpha"),
    ),
    Adapter(
        "recomputation",
        "Recomputes checkpointed layers on the same shard, unless memory is free",
        lambda call: call.checkpoints_planned(),
    ),
    Adapter(
        "kept_weights",
        "Leaves layers' weights gathered until backward, if memory is free",
        lambda call: gathered_until_backward(call.plan.gathered),
        lambda model: model.job.fsdp,
    ),
]

UNDER_FSDP = "while FSDP2 holds the weights"
LIFETIMES: dict[str, list[Adapter[Any]]] = {
    UNDER_FSDP: [*UNIT_ADAPTERS, *FSDP_ADAPTERS],
    "during a step": STEP_ADAPTERS,
    "during a call": [*ENTRY_ADAPTERS, *CALL_ADAPTERS, *DECODER_ADAPTERS],
}
