"""Optimizers that do not update each element on its own."""

import pytest
import torch
from harness import Job, both_ways, fit, on_ranks, outcome
from zoo import FAMILIES

LLAMA = FAMILIES["llama"]


def train_and_resume_adafactor(job, folder, kind):
    def train(steps, resume):
        model = LLAMA.build()
        optimizers = (torch.optim.Adafactor(model.parameters(), 1e-3) if kind == "torch" else None, None)
        settings = {"optim": "adafactor", "learning_rate": 1e-3, "save_strategy": "steps", "save_steps": 2}
        return fit(
            job,
            model,
            resume=resume,
            optimizers=optimizers,
            output_dir=folder / str(job.ours),
            max_steps=steps,
            **settings,
        )

    train(2, None)
    return outcome(train(4, True))


@pytest.mark.parametrize("kind", ["transformers", "torch"])
def test_adafactor_gives_one_processs_update_and_resumes(tmp_path, kind):
    both_ways(train_and_resume_adafactor, cp=3, folder=tmp_path, kind=kind)


@on_ranks(2)
def test_bitsandbytes_optimizers_are_refused():
    model = LLAMA.build()
    optimizer = type("AdamW8bit", (torch.optim.AdamW,), {"__module__": "bitsandbytes.optim.adamw"})(model.parameters())
    with pytest.raises(ValueError, match="8-bit"):
        fit(Job(ours=True), model, optimizers=(optimizer, None))
