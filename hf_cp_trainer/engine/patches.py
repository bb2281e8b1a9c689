"""Every change that the engine makes to a user's model, as tables of patches.

Each table is applied in order, for as long as its name says. `print(trainer.sharded_model)` lists what a model needs.
A patch's code is beside the layer that it changes.
"""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import nn

from hf_cp_trainer.compat.fsdp import freezing_followed, gathered_bit_for_bit, gathered_until_backward
from hf_cp_trainer.compat.fsdp_gather import gathered_in_place
from hf_cp_trainer.compat.liger import liger_in_triton
from hf_cp_trainer.distributed.group import Group
from hf_cp_trainer.engine import decoder, forward
from hf_cp_trainer.engine.call import Call
from hf_cp_trainer.engine.head import record_head_calls
from hf_cp_trainer.engine.recomputation import plan_checkpoints
from hf_cp_trainer.engine.sharded_model import PatchTables, ShardedModel
from hf_cp_trainer.layers import halo, mlp, recurrent, rope, sparse
from hf_cp_trainer.layers.attention.band import position_biases
from hf_cp_trainer.layers.attention.interface import use_sharded_attention
from hf_cp_trainer.layers.fast import experts, gated_mlp, lora, pointwise
from hf_cp_trainer.layers.parallel.experts import dispatch_to_experts, splittable_experts
from hf_cp_trainer.layers.parallel.sequence import gather_tokens_for
from hf_cp_trainer.layers.parallel.tensor import splittable_blocks, sum_over_ranks
from hf_cp_trainer.layers.patch import Patch, Undoable, replace_when_sharded, wrap_forward
from hf_cp_trainer.loss.logits.functions import gathering_for_functions
from hf_cp_trainer.media import attention as tower_attention
from hf_cp_trainer.media import patch_embedding, precision, rotary
from hf_cp_trainer.media.merge import merging_by_token
from hf_cp_trainer.media.mrope import mrope_on_host
from hf_cp_trainer.media.shares import keep_nothing_if_frozen
from hf_cp_trainer.model.parts import ModelParts, vocabulary
from hf_cp_trainer.plan.scale import COUNT
from hf_cp_trainer.weights import gradients, usable
from hf_cp_trainer.weights.quantized import packed_as_floats
from hf_cp_trainer.weights.slices import edits_kept
from hf_cp_trainer.weights.units import inputs_unrounded

Targets = Callable[[ModelParts], list[nn.Module]]


def _root(parts: ModelParts) -> list[nn.Module]:
    return [parts.model]


def _root_if(is_needed: Callable[[ModelParts], object]) -> Targets:
    """For a patch that changes the model as a whole."""
    return lambda parts: [parts.model] if is_needed(parts) else []


def _having(method: str) -> Targets:
    """The modules from the model down to the decoder whose class has a method."""
    return lambda parts: [module for module in parts.chain if hasattr(type(module), method)]


def _decoder(parts: ModelParts) -> list[nn.Module]:
    return [parts.decoder]


def _head(parts: ModelParts) -> list[nn.Module]:
    return [parts.head] if parts.head is not None and vocabulary(parts.head) else []


def _embedding(parts: ModelParts) -> list[nn.Module]:
    return [] if parts.embedding is None else [parts.embedding]


def _towers(parts: ModelParts) -> list[nn.Module]:
    return list(parts.towers().values())


def _tp(model: ShardedModel) -> Group:
    assert model.job.mesh.tp is not None
    return model.job.mesh.tp.group


def _in_fp8(model: ShardedModel) -> Undoable:
    job = model.job
    assert job.fp8 is not None
    return job.fp8.applied(model.parts, job.config, job.dtype or torch.float32, job.mesh.device)


OWN_UNITS: list[Patch[ShardedModel]] = [
    Patch(
        "expert_parallel",
        "Sends each token to the ranks that hold its experts",
        splittable_experts,
        lambda layer, model: dispatch_to_experts(layer, model.job.mesh),
        needs="ep",
    ),
    Patch(
        "tensor_parallel",
        "Adds up the ranks' outputs of each split attention layer and MLP",
        splittable_blocks,
        lambda block, model: sum_over_ranks(block, _tp(model)),
        needs="tp",
    ),
    Patch(
        "split_gradients",
        "Averages the split layers' gradients over the TP group too",
        _root,
        lambda root, model: gradients.averaged_over_axis(root, model.job.mesh.tp),
        needs="tp",
    ),
    Patch(
        "experts_gradients",
        "Averages the experts' gradients over the EP group too",
        _root,
        lambda root, model: gradients.averaged_over_axis(root, model.job.mesh.ep),
        needs="ep",
    ),
    Patch(
        "in_place_gather",
        "Gathers the layers' large weights straight into their own memory",
        _root,
        lambda _, model: gathered_in_place(
            list(model.parts.layers.children()), model.job.config.thresholds.in_place_gather_values
        ),
    ),
    Patch(
        "gradient_hooks",
        "Runs the hooks on the weights, with their full gradients",
        _root,
        lambda root, model: gradients.gradient_hooks_run(root, model.job.mesh.world),
    ),
    Patch(
        "gradient_agreement",
        "Gives zero gradients to towers and experts that only other ranks used",
        _root,
        lambda root, model: gradients.gradients_completed(root, model.job.mesh.world),
    ),
    Patch(
        "checkpointing",
        "Recomputes the layers in backward, if the FSDP config asks for it",
        _root,
        lambda _, model: model.checkpointing.applied(),
    ),
    Patch(
        "gathered_saving",
        "Makes `save_pretrained` gather the weights, and keep their names",
        _root_if(lambda parts: hasattr(parts.model, "save_pretrained")),
        lambda root, model: usable.saving_gathered(root, model.job.mesh.world),
    ),
    Patch(
        "full_loading",
        "Lets `load_state_dict` and `load_adapter` take full tensors",
        _root,
        lambda root, _: usable.loading_full_tensors(root),
    ),
    Patch(
        "peft_changes",
        "Unshards the model before `get_peft_model` and `merge_and_unload`",
        _root,
        lambda root, _: usable.unsharded_for_peft(root),
    ),
]

FSDP: list[Patch[ShardedModel]] = [
    Patch(
        "editing",
        "Lets a part of a sharded weight be edited",
        _root,
        lambda root, model: edits_kept(root, model.job.mesh.world),
    ),
    Patch(
        "resharding",
        "Reshards the weights after a call outside a step",
        _root,
        lambda root, _: usable.resharded_after_use(root),
    ),
    Patch(
        "gathered_generation",
        "Gathers the root's weights for `generate()`",
        _root_if(lambda parts: hasattr(parts.model, "generate")),
        lambda root, _: usable.generation_gathered(root),
    ),
    Patch(
        "freezing",
        "Lets weights be frozen and unfrozen at any time",
        _root,
        lambda root, _: freezing_followed(root),
    ),
    Patch(
        "packed_weights",
        "Gathers 4-bit weights bit for bit",
        _root_if(packed_as_floats),
        lambda root, model: gathered_bit_for_bit(root, packed_as_floats(model.parts)),
    ),
    Patch(
        "zero_grad",
        "Makes `zero_grad` clear an unfinished accumulation too",
        _root,
        lambda root, _: gradients.zero_grad_clearing_all(root),
    ),
]

# All that communicates inside a layer.
_TOKEN_MIXERS: list[Patch[ShardedModel]] = [
    Patch(
        "attention",
        "Attends across the ranks, with masks as ranges of keys",
        ModelParts.decoder_configs,
        use_sharded_attention,
    ),
    Patch(
        "recurrent",
        "Gives convolutions a halo, and scans the full sequence for some of the heads",
        recurrent.scan_functions,
        lambda function, model: recurrent.exchange_between_ranks(function, model.parts.decoder),
    ),
    Patch(
        "halos",
        "Gives modules that look a few tokens back those tokens",
        halo.modules_with_halos,
        replace_when_sharded,
    ),
    Patch(
        "sparse_attention",
        "Runs indexers on blocks of queries, and attends only to the chosen keys",
        sparse.sparse_functions,
        replace_when_sharded,
    ),
    Patch(
        "position_bias",
        "Forms a position bias only for the band of keys that has one",
        position_biases,
        replace_when_sharded,
    ),
    Patch(
        "long_rope",
        "Shows long and dynamic RoPE each document's largest position",
        rope.long_ropes,
        wrap_forward(rope.rotate_by_document_length),
    ),
]

# Faster or leaner forms of the decoder's other layers.
_TOKENWISE_LAYERS: list[Patch[ShardedModel]] = [
    Patch(
        "fused_mlps",
        "Compiles gated MLPs' activations, and saves none, for a long shard on a GPU",
        gated_mlp.gated_mlps,
        lambda module, model: gated_mlp.fuse_gated_mlp(module, model.parts),
        is_fused_kernel=True,
    ),
    Patch(
        "fp8",
        "Runs the products of the decoder's wide linear layers in FP8",
        _root,
        lambda _, model: _in_fp8(model),
        needs="fp8",
    ),
    Patch(
        "sequence_parallel",
        "Gathers a TP group's tokens for each split attention layer and MLP",
        splittable_blocks,
        lambda block, model: gather_tokens_for(block, _tp(model)),
        needs="sequence_parallel",
    ),
    Patch(
        "mlp_chunks",
        "Runs dense MLPs on `mlp_chunk_tokens` tokens at a time",
        mlp.mlps,
        lambda module, model: mlp.chunk_mlp(module, model.job.config.mlp_chunk_tokens, model.job.mesh.tp is not None),
    ),
    Patch(
        "fused_norms",
        "Compiles the norms, for a long shard on a GPU",
        pointwise.plain_norms,
        wrap_forward(pointwise.fused_norm_forward),
        is_fused_kernel=True,
    ),
    Patch(
        "fused_rope",
        "Compiles the rotary embedding, for a long shard on a GPU",
        pointwise.rope_files,
        pointwise.fuse_rope,
        is_fused_kernel=True,
    ),
    Patch(
        "fused_lora",
        "Adds a base layer's product onto its adapter's, in one pass",
        lora.lora_linears,
        wrap_forward(lora.fused_lora_forward),
        is_fused_kernel=True,
    ),
    Patch(
        "fused_experts",
        "Runs grouped experts in few passes, on `mlp_chunk_tokens` tokens at a time",
        _root_if(experts.stacked_experts),
        experts.fuse_experts,
        is_fused_kernel=True,
    ),
    Patch(
        "no_liger_experts",
        "Leaves out Liger's kernel for experts, which tunes itself for minutes",
        experts.liger_experts,
        experts.restore_class_forward,
    ),
    Patch(
        "liger_in_triton",
        "On a GPU, chooses those of Liger's kernels that do not compile for each length",
        _root,
        lambda _, model: liger_in_triton() if model.job.mesh.device.type == "cuda" else nullcontext(),
    ),
]

_TOWERS: list[Patch[ShardedModel]] = [
    Patch(
        "tower_precision",
        "Runs towers in the job's mixed precision",
        _towers,
        lambda tower, model: precision.in_mixed_precision(tower, model.parts, model.job.dtype, model.job.mesh.device),
    ),
    Patch(
        "tower_batch_norm",
        "Uses eager attention in towers whose BatchNorm sees padding",
        precision.towers_with_batch_norm,
        precision.use_eager_attention,
    ),
    Patch(
        "tower_rotary",
        "Compiles the towers' rotary embedding, for many patches on a GPU",
        rotary.rotary_files,
        lambda file, model: rotary.fuse_rotary(file, model.job.config),
        is_fused_kernel=True,
    ),
    Patch(
        "tower_patches",
        "Embeds image patches by a matrix product, not a 3-D convolution",
        patch_embedding.patch_convolutions,
        patch_embedding.embed_by_product,
        is_fused_kernel=True,
    ),
    Patch(
        "tower_attention",
        "Attends to all frames of one size in one call",
        tower_attention.attention_loops,
        tower_attention.attend_by_length,
        is_fused_kernel=True,
    ),
]

# How the user's code gets into the model, and what it gets back.
_INTERFACE: list[Patch[ShardedModel]] = [
    Patch(
        "entry_points",
        "Reads and checks the batch, wherever the model is called",
        lambda parts: parts.chain,
        forward.begin_calls_at,
    ),
    Patch(
        "encoders",
        "Gathers the embedding's and the towers' weights if they are called alone",
        ModelParts.encoders,
        forward.call_inside_root,
    ),
    Patch(
        "sharded_logits",
        "Records the head's call, to run it later on each rank's share of the tokens",
        _head,
        record_head_calls,
    ),
    Patch(
        "autograd_functions",
        "Gives custom autograd functions real tensors in place of sharded logits",
        _head,
        lambda _, model: gathering_for_functions(model.job.tokenwise),
    ),
    Patch(
        "unrounded_inputs",
        "Keeps FSDP2 from rounding positions and the token count to 16 bits",
        _root,
        lambda root, model: inputs_unrounded(root, ("position_ids", COUNT), model.job.mesh.device),
    ),
    Patch(
        "plain_generation",
        "Lets `generate()` run the ordinary model",
        _having("generate"),
        forward.generate_unsharded,
    ),
]

MEDIA: list[Patch[Call]] = [
    Patch(
        "inner_calls",
        "Keeps inner modules from reading the batch again",
        lambda parts: parts.chain[:-1],
        forward.join_call,
    ),
    Patch(
        "inner_encoders",
        "Calls the embedding and the towers with the weights that are gathered already",
        ModelParts.encoders,
        forward.call_directly,
    ),
    Patch(
        "frozen_towers",
        "Keeps checkpointing from asking for gradients in frozen towers",
        _towers,
        keep_nothing_if_frozen,
    ),
    Patch(
        "shared_towers",
        "Encodes a share of the media items on each rank, a chunk at a time",
        _root_if(_towers),
        lambda _, call: call.towers.installed(),
    ),
    Patch(
        "lazy_embedding",
        "Merges text and media as indices, and embeds only a rank's own tokens",
        _root_if(lambda parts: _towers(parts) and _embedding(parts)),
        lambda _, call: call.merge.embedding_lazily(),
    ),
    Patch(
        "merge_by_token",
        "Scatters media features by token, not by element",
        _root_if(_towers),
        lambda *_: merging_by_token(),
        is_fused_kernel=True,
    ),
]

CALL: list[Patch[Call]] = [
    Patch(
        "mrope_on_host",
        "Computes mRoPE positions on the host while the tower runs",
        _root_if(_having("get_rope_index")),
        lambda _, call: mrope_on_host(call.modules, call.batch.inputs, _towers(call.parts)),
    ),
    Patch(
        "mrope_by_document",
        "Computes mRoPE positions for each packed document",
        _root_if(_having("compute_3d_position_ids")),
        lambda _, call: call.mrope,
    ),
    Patch(
        "sharded_decoder",
        "Shards the sequences as the decoder begins, and unshards its outputs",
        _decoder,
        decoder.shard_decoder,
    ),
    Patch(
        "chunked_loss",
        "Scores each rank's share of the tokens, `loss_chunk_tokens` at a time",
        _root_if(lambda parts: parts.head is not None),
        lambda _, call: call.loss.installed() if call.loss else nullcontext(),
    ),
]

DECODER: list[Patch[Call]] = [
    Patch(
        "neftune",
        "Adds NEFTune's noise at the full sequence's length, if that is on",
        _embedding,
        decoder.add_noise_before_sharding,
    ),
    Patch(
        "recomputation",
        "Recomputes checkpointed layers on the same shard, unless memory is free",
        _decoder,
        plan_checkpoints,
    ),
    Patch(
        "kept_weights",
        "Leaves layers' weights gathered until backward, if memory is free",
        _decoder,
        lambda _, call: gathered_until_backward(call.memory.gathered if call.job.fsdp else ()),
    ),
]

PATCHES = PatchTables(
    own_units=OWN_UNITS,
    fsdp=FSDP,
    step=[*_TOKEN_MIXERS, *_TOKENWISE_LAYERS, *_TOWERS, *_INTERFACE],
    media=MEDIA,
    call=CALL,
    decoder=DECODER,
)
