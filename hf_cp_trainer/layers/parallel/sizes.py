"""Which sizes of expert and tensor parallelism a model allows."""

import math

from hf_cp_trainer.distributed.mesh import Splits
from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.layers.parallel.experts import splittable_experts
from hf_cp_trainer.layers.parallel.tensor import splittable_blocks
from hf_cp_trainer.model.parts import ModelParts, config_size

Counts = list[tuple[int, str]]  # numbers that a size must divide, each with what it counts


def check_splits(parts: ModelParts, splits: Splits, ranks: int) -> None:
    """Refuse a model whose weights cannot be split in this way, over this many ranks."""
    name = type(parts.outer).__name__
    if splits.ep > 1:
        if not splittable_experts(parts):
            raise UnsupportedError(
                f"{name} has no stacked, unquantized experts, or has several sets of them in each layer. Leave `--ep` "
                "or `ep_size` out."
            )
        _check_divides("ep", splits.ep, ranks, _divided_by_ep(parts, ranks))
    if splits.tp > 1:
        if not splittable_blocks(parts):
            raise UnsupportedError(
                f"The `tp_plan` of {name} splits no attention layer or MLP that has plain, unquantized linear "
                "layers, or LoRA on those. Leave `--tp` or `tp_size` out, and split the sequences further."
            )
        _check_divides("tp", splits.tp, ranks, _divided_by_tp(parts, ranks))


def ep_sizes(parts: ModelParts, ranks: int) -> list[int]:
    """Return each size of an EP group that the model allows on this many ranks, from 1 up."""
    return _common_divisors(_divided_by_ep(parts, ranks)) if splittable_experts(parts) else [1]


def _divided_by_ep(parts: ModelParts, ranks: int) -> Counts:
    return [(ranks, "ranks"), *((experts.num_experts, "experts") for experts in splittable_experts(parts))]


def _divided_by_tp(parts: ModelParts, ranks: int) -> Counts:
    counts = [(ranks, "ranks")]
    heads = config_size(parts.config, "num_attention_heads") or 0
    for block in splittable_blocks(parts):
        if not block.is_tokenwise:
            counts.append((heads, "attention heads"))
            counts.append((heads // getattr(block.module, "num_key_value_groups", 1), "key/value heads"))
        counts.append((block.width, f"channels of `{block.name}`"))
    return counts


def _check_divides(axis: str, size: int, ranks: int, counts: Counts) -> None:
    for count, name in counts:
        if count % size:
            allowed = ", ".join(map(str, _common_divisors(counts)))
            raise UnsupportedError(
                f"`--{axis}` or `{axis}_size` is {size}, which does not divide the {count} {name}. "
                f"On {ranks} ranks, give one of: {allowed}."
            )


def _common_divisors(counts: Counts) -> list[int]:
    largest = math.gcd(*(count for count, _ in counts))
    return [size for size in range(1, largest + 1) if largest % size == 0]
