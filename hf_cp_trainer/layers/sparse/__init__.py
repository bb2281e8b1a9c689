"""Sparse attention: an indexer chooses each query's keys from the full sequence, and attention reads only those.

A rank keeps its own queries, and gathers the keys, which are narrow.

- `keys` makes the indexer's own keys, and `indexer` runs the model's indexer on blocks of queries.
- `head_scores` fuses that indexer's scores into `score_kernel`.
- `attention` attends to the chosen keys, in plain PyTorch or with `cudnn`.
- `latent` keeps the keys of multi-head latent attention (MLA) narrow.
- `compressed` adds DeepSeek-V4's pooled keys.
"""

from functools import partial

from torch import Tensor, nn

from hf_cp_trainer.layers.context import ShardContext
from hf_cp_trainer.layers.patch import Function, Replacement
from hf_cp_trainer.layers.sparse.attention import ChosenKeys
from hf_cp_trainer.layers.sparse.compressed import run_compressor, run_with_compressed_keys
from hf_cp_trainer.layers.sparse.indexer import run_indexer
from hf_cp_trainer.layers.sparse.keys import POOLERS, run_pooler
from hf_cp_trainer.layers.sparse.latent import keep_latent
from hf_cp_trainer.model.introspection import is_peft_code
from hf_cp_trainer.model.parts import ModelParts, decoder_files, layer_modules

DENSE_MASK_FUNCTION = "build_attention_mask_from_topk"  # in a modeling file; it makes a length x length mask


def indexers(parts: ModelParts) -> list[nn.Module]:
    """Return the decoder's indexers."""
    return [copy for parent in _parents_of(parts, "indexer") for copy in _copies_of_child(parent, "indexer")]


def is_sparse(parts: ModelParts) -> bool:
    """Whether the decoder has an indexer or a compressor."""
    return bool(indexers(parts) or _parents_of(parts, "compressor"))


def sparse_functions(parts: ModelParts) -> list[Replacement]:
    """Return replacements for those methods and functions of a sparse decoder that read other tokens."""
    if not is_sparse(parts):
        return []
    found = [Replacement(indexer, "forward", partial(run_indexer, indexer)) for indexer in indexers(parts)]
    for attention in _parents_of(parts, "compressor"):
        found.append(Replacement(attention, "forward", run_with_compressed_keys))
        for compressor in _copies_of_child(attention, "compressor"):
            found.append(Replacement(compressor, "forward", partial(run_compressor, compressor)))
    for module in parts.find(layer_modules):
        if hasattr(module, "expand_kv"):
            found.append(Replacement(module, "expand_kv", partial(keep_latent, module)))
    functions: dict[str, Function] = {DENSE_MASK_FUNCTION: _skip_dense_mask}
    functions |= {name: partial(run_pooler, num_outputs) for name, num_outputs in POOLERS.items()}
    for file in parts.find(decoder_files):
        found += [Replacement(file, name, function) for name, function in functions.items() if name in vars(file)]
    return found


def _parents_of(parts: ModelParts, name: str) -> list[nn.Module]:
    """Return the modules of the layers that have a child of this name."""
    return [module for module in parts.find(layer_modules) if name in dict(module.named_children())]


def _copies_of_child(parent: nn.Module, name: str) -> list[nn.Module]:
    """Return the child. If it is in PEFT's `modules_to_save`, return the original and each adapter's copy."""
    child = getattr(parent, name)
    if is_peft_code(child):
        return [child.original_module, *child.modules_to_save.values()]
    return [child]


def _skip_dense_mask(
    context: ShardContext, original: Function, config: object, topk_indices: Tensor, *args: object, **kwargs: object
) -> ChosenKeys:
    """Replace the function that turns an indexer's choice into a mask, and pass that choice on as it is."""
    return ChosenKeys(topk_indices)
