"""The size of a job's nodes, which need not be alike."""

import math
import os

from hf_cp_trainer.distributed.group import Group


def common_node_size(world: Group) -> int:
    """Return the largest number of ranks that divides every node. All ranks must call it, and get the same.

    Groups of that many consecutive ranks stay inside a node.
    """
    own_size = int(os.environ.get("LOCAL_WORLD_SIZE", world.size))
    return math.gcd(*world.all_gather_int(own_size))
