"""No rank holds all of a long video: not its pixels, its features or its embeddings."""

import os
from unittest import mock

import pytest
import torch
from harness import (
    Job,
    assert_same_step,
    both_ways,
    check,
    fit,
    on_ranks,
    outcome,
    pad_examples,
    plain_step,
    rank,
    repeat,
    run,
    thresholds,
    train_step,
    with_lora,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from videos import as_on_a_gpu, video
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelConfig, ContextParallelTrainer
from hf_cp_trainer.compat.torch import in_backward
from hf_cp_trainer.distributed import batches
from hf_cp_trainer.layers.context import active_context
from hf_cp_trainer.media import merge

HIDDEN_SIZE = 64  # of the zoo's models
VALUES_PER_FRAME = 16 * 96  # of `video`


class LargestTensors(TorchDispatchMode):
    """Records the bytes of the largest floating-point tensors that operations make, apart from views."""

    overall = 0
    of_embeddings = 0  # among those of the hidden size that are made outside the decoder's layers

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            for x in tree_leaves(result):
                if type(x) is torch.Tensor and x.is_floating_point() and not x.is_meta:
                    self.record(x)
        return result

    def record(self, x):
        num_bytes = x.untyped_storage().nbytes()
        self.overall = max(self.overall, num_bytes)
        if active_context() is None and not in_backward() and x.shape[-1:] == (HIDDEN_SIZE,):
            self.of_embeddings = max(self.of_embeddings, num_bytes)


def measure_largest_tensors():
    largest = LargestTensors()

    class MeasuredTrainer(ContextParallelTrainer):
        def training_step(self, *args):
            with largest:
                return super().training_step(*args)

    as_on_a_gpu()
    batch = video(480)
    options = thresholds(tower_chunk_values=8 * VALUES_PER_FRAME)
    args = {"activation_checkpointing": True}
    got = train_step(FAMILIES["qwen3_vl"].build(), [batch], kind=MeasuredTrainer, options=options, args=args)
    assert_same_step(got, plain_step(FAMILIES["qwen3_vl"].build(), [batch]))
    return largest.overall, largest.of_embeddings


def test_a_ranks_largest_tensor_shrinks_as_cp_grows():
    overall_at_two, embeddings_at_two = max(run(2, measure_largest_tensors))
    overall_at_four, embeddings_at_four = max(run(4, measure_largest_tensors))
    # The largest is in attention, whose two key heads are repeated for four ranks. So it does not quite halve.
    assert overall_at_four < 0.7 * overall_at_two
    assert 0 < embeddings_at_four < 0.55 * embeddings_at_two


@pytest.mark.parametrize(
    ("name", "lora"),
    [("smolvlm", False), ("qwen2_audio", True), repeat("phi4_multimodal", False), repeat("nemotron_h_omni", False)],
)
@on_ranks(2)
def test_media_on_the_host_encoded_an_item_at_a_time(name, lora):
    def build(attention):
        model = FAMILIES[name].build(attention)
        return with_lora(model) if lora else model

    as_on_a_gpu()
    options = thresholds(tower_chunk_values=1)
    check(build, [FAMILIES[name].batch(0, 61)], args={"activation_checkpointing": True}, options=options)


@pytest.mark.parametrize(
    ("name", "gathers"),
    [
        ("qwen3_vl", False),
        ("gemma3", False),
        repeat("smolvlm", False),
        repeat("qwen2_audio", False),
        ("phi4_multimodal", True),
    ],
)
@on_ranks(3)
def test_only_a_merge_that_gathers_the_embeddings_warns(name, gathers):
    with mock.patch.object(merge, "warn_once") as warn:
        check(name, [FAMILIES[name].batch(0, 61)])
    assert warn.called == gathers, warn.call_args_list


@on_ranks(2)
def test_ranks_that_augment_a_little_differently_train_on_the_first_ones_pixels():
    as_on_a_gpu()
    batches.SAMPLED_BYTES = 2**12
    batches.PIECE = 1000
    augmented = video(12)
    augmented["pixel_values_videos"][160:176] += rank()  # one frame
    got = train_step(FAMILIES["qwen3_vl"].build(), [augmented])
    assert_same_step(got, plain_step(FAMILIES["qwen3_vl"].build(), [video(12)]))


def train_with_collate_once(job, workers, folder):
    """Train with a collator that leaves a file for each of its calls, whose name has the caller's rank."""

    def collate(rows):
        (folder / f"{job.ours}-{rank()}-{os.getpid()}-{rows[0]['input_ids'][0]}").touch()
        return pad_examples(rows)

    class CollateOnceTrainer(job.kind()):
        def __init__(self, *args, **kwargs):
            if job.ours:
                kwargs["cp_config"] = ContextParallelConfig(collate_once=True)
            super().__init__(*args, **kwargs)

    args = {"dataloader_num_workers": workers, "dataloader_multiprocessing_context": "fork" if workers else None}
    trainer = fit(job, FAMILIES["llama"].build(), kind=CollateOnceTrainer, collate=collate, **args)
    return outcome(trainer), trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize("workers", [1, repeat(0)])
def test_a_group_collates_once(tmp_path, workers):
    both_ways(train_with_collate_once, workers=workers, folder=tmp_path)
    collating_ranks = {path.name.split("-")[1] for path in tmp_path.glob("True-*")}
    assert collating_ranks == {"0"}


@on_ranks(2)
def test_an_error_in_the_one_collator_reaches_every_rank():
    job = Job(ours=True)
    trainer = ContextParallelTrainer(
        FAMILIES["llama"].build(),
        job.arguments(),
        lambda _: 1 / 0,
        [0] * 4,
        cp_config=ContextParallelConfig(collate_once=True),
    )
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        trainer.train()


@on_ranks(2)
def test_patches_that_a_collator_stacked_by_example():
    batch = {key: torch.cat([x, video(3, seed=1)[key]]) for key, x in video(3).items()}
    check("qwen3_vl", [batch | {"pixel_values_videos": batch["pixel_values_videos"].view(2, -1, 96)}])
