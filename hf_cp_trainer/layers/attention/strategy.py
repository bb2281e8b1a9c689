"""How a CP group divides between Ulysses and the ring."""


def ulysses_size(strategy: str, ranks: int, ranks_per_node: int, heads: int) -> int:
    """The number of ranks that exchange tokens for heads. Such groups form the ring."""
    if strategy != "auto":
        return ranks if strategy == "all_to_all" else 1
    in_one_node = ranks_per_node % ranks == 0
    sizes = [n for n in range(1, ranks + 1) if ranks % n == 0 and (in_one_node or ranks_per_node % n == 0)]
    return max(n for n in sizes if n <= heads)
