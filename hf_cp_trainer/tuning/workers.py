"""The worker processes that prepare a run's batches while the ranks train."""

import os
import sys

import psutil
from transformers import TrainingArguments

from hf_cp_trainer.data.workers import cores_of_rank
from hf_cp_trainer.tensors import ceil_div

MAX_WORKERS = 4
MEDIA_BYTES_PER_TOKEN = 25_000  # four patches of two frames in fp32, as in Qwen-VL
BATCH_COPIES = 4  # that a worker holds at its peak: frames, pixels, the finished batch and the one before it
HOST_MEMORY_SHARE = 0.25  # of the node's memory, for all workers


def default_num_workers(media_tokens: float, ranks_per_batch: int) -> int:
    """Return the number of workers for each rank's loader, as the node's cores and memory allow.

    Args:
        media_tokens: The most tokens of a batch that come from images, video or sound.
        ranks_per_batch: The ranks that share a batch. On a node, one of them decodes its media.
    """
    if not media_tokens:
        return 1
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    decoding_loaders = max(1, local_ranks // ranks_per_batch)
    limit_by_cores = cores_of_rank() * local_ranks // (2 * decoding_loaders)
    bytes_per_worker = BATCH_COPIES * MEDIA_BYTES_PER_TOKEN * media_tokens
    limit_by_memory = int(HOST_MEMORY_SHARE * psutil.virtual_memory().total / (decoding_loaders * bytes_per_worker))
    return max(1, min(MAX_WORKERS, limit_by_cores, limit_by_memory))


def set_worker_defaults(args: TrainingArguments) -> None:
    """Unless the user has chosen otherwise, fork the workers, and let them prefetch one optimizer step together."""
    if not args.dataloader_num_workers:
        return
    if args.dataloader_multiprocessing_context is None and sys.platform == "linux":
        args.dataloader_multiprocessing_context = "fork"  # any other way imports torch again, in each epoch
    if args.dataloader_prefetch_factor is None:
        args.dataloader_prefetch_factor = ceil_div(args.gradient_accumulation_steps, args.dataloader_num_workers)
