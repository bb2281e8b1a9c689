"""Sparse attention: an indexer chooses each query's keys from the whole row, and attention reads only those.

A rank keeps its own queries, and gathers the keys, which are narrow. `indexer` runs the model's own indexer on blocks
of queries, `attention` attends to its choice, `latent` keeps MLA's keys narrow, and `compressed` adds DeepSeek-V4's
pooled keys.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn

from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.patch import Replacement
from hf_cp_trainer.layers.sparse.attention import Chosen
from hf_cp_trainer.layers.sparse.compressed import run_compressor, run_with_compressed_keys
from hf_cp_trainer.layers.sparse.indexer import run_indexer
from hf_cp_trainer.layers.sparse.keys import POOLERS, pool
from hf_cp_trainer.layers.sparse.latent import left_latent
from hf_cp_trainer.model.introspection import is_peft_code
from hf_cp_trainer.model.parts import ModelParts, decoder_files, layer_modules

DENSE_MASK = "build_attention_mask_from_topk"


def indexers(parts: ModelParts) -> list[nn.Module]:
    return [x for module in _owners(parts, "indexer") for x in _unwrapped(module.indexer)]


def is_sparse(parts: ModelParts) -> bool:
    return bool(indexers(parts) or _owners(parts, "compressor"))


def _owners(parts: ModelParts, child: str) -> list[Any]:
    return [module for module in parts.find(layer_modules) if child in dict(module.named_children())]


def _unwrapped(module: Any) -> list[nn.Module]:
    """PEFT's `modules_to_save` wraps a module together with its copies."""
    return [module.original_module, *module.modules_to_save.values()] if is_peft_code(module) else [module]


def sparse_functions(parts: ModelParts) -> list[Replacement]:
    """Return the methods and functions of a sparse decoder that look along the sequence."""
    if not is_sparse(parts):
        return []
    found = [Replacement(x, "forward", partial(run_indexer, x)) for x in indexers(parts)]
    for attention in _owners(parts, "compressor"):
        found.append(Replacement(attention, "forward", run_with_compressed_keys))
        found += [Replacement(x, "forward", partial(run_compressor, x)) for x in _unwrapped(attention.compressor)]
    for module in parts.find(layer_modules):
        if hasattr(module, "expand_kv"):
            found.append(Replacement(module, "expand_kv", partial(left_latent, module)))
    functions = {DENSE_MASK: _chosen} | {name: partial(pool, outputs) for name, outputs in POOLERS.items()}
    for file in parts.find(decoder_files):
        found += [Replacement(file, name, new) for name, new in functions.items() if name in vars(file)]
    return found


def _chosen(context: ShardContext, _: Any, config: Any, topk_indices: Tensor, *args: Any, **kwargs: Any) -> Chosen:
    return Chosen(topk_indices)
