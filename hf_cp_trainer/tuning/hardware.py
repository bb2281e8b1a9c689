"""The hardware that a run is planned for. It is the same on all ranks, even if their nodes differ."""

import os
from dataclasses import replace

import torch
from accelerate.utils import gather_object

from hf_cp_trainer.memory.allocator import GIB
from hf_cp_trainer.memory.cluster import Cluster
from hf_cp_trainer.memory.host import HostMemory


def job_cluster(num_ranks: int, device: torch.device) -> Cluster:
    """Return a cluster of the job's smallest GPU, in the node that has the least host memory for each of its ranks.

    Every rank must call it.
    """
    own = Cluster(
        num_ranks,
        int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        torch.cuda.get_device_properties(device).total_memory / GIB,
        HostMemory.read().total / GIB,
    )
    clusters: list[Cluster] = gather_object([own])
    tightest = min(clusters, key=lambda cluster: cluster.host_gib / cluster.gpus_per_node)
    return replace(tightest, gpu_gib=min(cluster.gpu_gib for cluster in clusters))
