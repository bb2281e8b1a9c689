"""How many worker processes prepare a run's batches while the ranks train."""

import os
import sys

import psutil
import transformers

from hf_cp_trainer.data.workers import cores_of_rank

MOST_WORKERS = 4
MEDIA_BYTES_PER_TOKEN = 25_000  # four patches of two frames in fp32, as in Qwen-VL
COPIES = 4  # of a batch that a worker holds at its peak: frames, pixels, the finished batch and the one before it
HOST_SHARE = 0.25  # of the node's memory, for all workers


def default_workers(media_tokens: float, ranks_per_batch: int) -> int:
    """Return the workers for each rank's loader.

    Args:
        media_tokens: The most tokens of a batch that come from images, video or sound.
        ranks_per_batch: The ranks that share a batch. On a node, one of them decodes its media.
    """
    if not media_tokens:
        return 1
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    loaders = max(1, ranks // ranks_per_batch)
    by_cores = cores_of_rank() * ranks // (2 * loaders)
    by_memory = HOST_SHARE * psutil.virtual_memory().total / (loaders * COPIES * MEDIA_BYTES_PER_TOKEN * media_tokens)
    return max(1, min(MOST_WORKERS, by_cores, int(by_memory)))


def prefetch_one_step(args: transformers.TrainingArguments) -> None:
    """Unless the user has chosen, the workers together prepare the batches of one optimizer step."""
    if args.dataloader_num_workers and args.dataloader_multiprocessing_context is None and sys.platform == "linux":
        args.dataloader_multiprocessing_context = "fork"  # any other way imports torch again, in each epoch
    if args.dataloader_num_workers and args.dataloader_prefetch_factor is None:
        args.dataloader_prefetch_factor = -(-args.gradient_accumulation_steps // args.dataloader_num_workers)
