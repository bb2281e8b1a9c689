"""How a CP group is divided between Ulysses and the ring."""


def ulysses_size(strategy: str, ranks: int, ranks_per_node: int, heads: int) -> int:
    """Return the number of ranks that exchange tokens for heads. The groups of that size form the ring.

    `"auto"` takes the largest group that stays inside a node and has a head for each rank.

    Args:
        strategy: The option of that name.
        ranks: The size of the CP group.
        ranks_per_node: The number of ranks on each node.
        heads: The model's number of query heads.
    """
    if strategy == "all_to_all":
        return ranks
    if strategy != "auto":
        return 1
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    return max(size for size in divisors if ranks_per_node % size == 0 and size <= heads)
