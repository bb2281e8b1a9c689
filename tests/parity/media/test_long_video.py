"""No rank holds all of a long video: not its pixels, its features or its embeddings."""

import os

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
    pad_rows,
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


class Largest(TorchDispatchMode):
    """The largest floating-point tensor that any operation makes, apart from views: of all, and outside the layers."""

    size = merging = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for x in () if func.is_view else tree_leaves(result):
            if type(x) is torch.Tensor and x.is_floating_point() and not x.is_meta:
                self.size = max(self.size, x.untyped_storage().nbytes())
                if active_context() is None and not in_backward():
                    self.merging = max(self.merging, x.untyped_storage().nbytes() * (x.shape[-1:] == (64,)))
        return result


def largest_tensor():
    class Watched(ContextParallelTrainer):
        def training_step(self, *args):
            with watch:
                return super().training_step(*args)

    as_on_a_gpu()
    watch, batch, options = Largest(), video(480), thresholds(tower_chunk_values=16 * 96 * 8)
    got = train_step(
        FAMILIES["qwen3_vl"].build(), [batch], kind=Watched, options=options, args={"activation_checkpointing": True}
    )
    assert_same_step(got, plain_step(FAMILIES["qwen3_vl"].build(), [batch]))
    return watch.size, watch.merging


def test_a_ranks_largest_tensor_shrinks_as_cp_grows():
    at_two, at_four = (max(run(cp, largest_tensor)) for cp in (2, 4))
    assert at_four[0] < 0.7 * at_two[0], (at_two, at_four)  # in attention, whose two key heads are repeated for four
    assert 0 < at_four[1] < 0.55 * at_two[1], (at_two, at_four)


@pytest.mark.parametrize(
    ("name", "lora"),
    [("smolvlm", False), ("qwen2_audio", True), repeat("phi4_multimodal", False), repeat("nemotron_h_omni", False)],
)
@on_ranks(2)
def test_media_on_the_host_encoded_an_item_at_a_time(name, lora):
    def build(attention):
        return with_lora(FAMILIES[name].build(attention)) if lora else FAMILIES[name].build(attention)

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
def test_a_merge_that_cannot_be_followed_is_named(name, gathers):
    messages = []
    merge.warn_once = messages.append
    check(name, [FAMILIES[name].batch(0, 61)])
    assert bool(messages) == gathers, messages


@on_ranks(2)
def test_ranks_that_augment_a_little_differently_train_on_the_first_ones_pixels():
    as_on_a_gpu()
    batches.SAMPLED_BYTES, batches.PIECE = 2**12, 1000
    batch, plain = video(12), video(12)
    batch["pixel_values_videos"][160:176] += rank()  # one frame
    assert_same_step(
        train_step(FAMILIES["qwen3_vl"].build(), [batch]), plain_step(FAMILIES["qwen3_vl"].build(), [plain])
    )


def collating(job, workers, folder):
    def collate(rows):
        (folder / f"{job.ours}-{rank()}-{os.getpid()}-{rows[0]['input_ids'][0]}").touch()
        return pad_rows(rows)

    class Once(job.kind()):
        def __init__(self, *args, **kwargs):
            super().__init__(
                *args, **kwargs | ({"cp_config": ContextParallelConfig(collate_once=True)} if job.ours else {})
            )

    args = {"dataloader_num_workers": workers, "dataloader_multiprocessing_context": "fork" if workers else None}
    trainer = fit(job, FAMILIES["llama"].build(), kind=Once, collate=collate, **args)
    return outcome(trainer), trainer.evaluate()["eval_loss"] if job.dp == 1 else None


@pytest.mark.parametrize(("dp", "workers"), [(1, 1), repeat(1, 0)])
def test_a_group_collates_once(tmp_path, dp, workers):
    both_ways(collating, dp=dp, workers=workers, folder=tmp_path)
    assert {path.name.split("-")[1] for path in tmp_path.glob("True-*")} == {"0"}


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
def test_patches_that_a_collator_stacked_by_row():
    batch = {key: torch.cat([x, video(3, seed=1)[key]]) for key, x in video(3).items()}
    check("qwen3_vl", [batch | {"pixel_values_videos": batch["pixel_values_videos"].view(2, -1, 96)}])
