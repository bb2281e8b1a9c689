"""NaN stops a run before it gets into the weights or a checkpoint."""

import contextlib

import pytest
import torch
from harness import make_trainer, on, on_ranks, rank, text, weights
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelAccelerator


def local_shard(x):
    return x.to_local() if hasattr(x, "to_local") else x


@pytest.mark.parametrize("event", ["pre_optimizer_step", "optimizer_step"])
@on_ranks(2)
def test_nan_in_one_ranks_shard_stops_all_and_leaves_the_last_checkpoint(tmp_path, event):
    def inject_nan(state, _, model):
        weight = model.model.norm.weight
        if state.global_step == 1 and rank() == 1:
            local_shard(weight.grad if event == "pre_optimizer_step" else weight.data)[0] = torch.nan

    args = {"output_dir": str(tmp_path), "max_steps": 3, "save_strategy": "steps", "save_steps": 1}
    trainer = make_trainer(
        FAMILIES["llama"].build(), [text(9)], args=args | {"save_total_limit": 1}, callbacks=[on(**{event: inject_nan})]
    )
    with pytest.raises(ValueError, match=r"gradients of step 2|weights are NaN or infinite after step 2"):
        trainer.train()
    assert [x.name for x in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]
    assert all(x.isfinite().all() for x in weights(trainer.model).values()) == (event == "pre_optimizer_step")


@on_ranks(1)
def test_in_a_loop_of_ones_own_the_error_can_be_caught():
    accelerator = ContextParallelAccelerator()
    model = FAMILIES["llama"].build()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    before = weights(model)
    with accelerator.context_parallel():
        accelerator.backward(model(**text(9)).loss * torch.inf)
    with pytest.raises(ValueError, match="NaN or infinite"):
        optimizer.step()
    optimizer.step()
    torch.testing.assert_close(weights(model), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("max_steps", "nan_steps", "cause"),
    [(3, range(3), "never updated"), (40, range(1, 40), "gradients of step 31"), (3, range(2), None)],
)
@on_ranks(1)
def test_fp16s_scaler_may_skip_some_steps_but_not_all(max_steps, nan_steps, cause):
    def inject_nan(state, _, model):
        if state.global_step in nan_steps:
            model.model.norm.weight.grad[0] = torch.nan

    model = FAMILIES["llama"].build()
    trainer = make_trainer(
        model, [text(9)], args={"max_steps": max_steps}, callbacks=[on(pre_optimizer_step=inject_nan)]
    )
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")  # Accelerate builds one only on a GPU
    with pytest.raises(ValueError, match=cause) if cause else contextlib.nullcontext():
        trainer.train()
    assert all(x.isfinite().all() for x in weights(model).values())
