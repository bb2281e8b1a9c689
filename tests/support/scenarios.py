"""Kinds of batch, of checkpointing and of engine that several test files share."""

import torch
from harness import check, pack, text, with_lora, world_size
from long_context import LONG_CONTEXT
from torch.distributed.device_mesh import init_device_mesh
from zoo import FAMILIES

from hf_cp_trainer.distributed.mesh import Mesh
from hf_cp_trainer.engine.engine import Engine
from hf_cp_trainer.engine.job import Job
from hf_cp_trainer.plan.layout import Layout

CHECKPOINTING = {
    "transformers": {"activation_checkpointing": True},
    "reentrant": {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}},
    "offload": {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"offload": True}},
    "fsdp": {"fsdp": True, "fsdp_config": {"version": 2, "activation_checkpointing": True}},
}
TOKEN_KEYS = ("input_ids", "labels", "token_type_ids", "mm_token_type_ids")


def flatten(batch):
    real = batch["attention_mask"].bool()
    row = {key: x[real][None] if key in TOKEN_KEYS else x for key, x in batch.items()}
    row["position_ids"] = (row.pop("attention_mask").cumsum(1) - 1)[real][None]
    by_row = ("pixel_values", "pixel_attention_mask") if "pixel_attention_mask" in row else ()
    return row | {key: row[key].flatten(0, 1)[None] for key in by_row}


def left_padded(family):
    return {key: torch.stack([x[0], x[1].roll(11)]) for key, x in family.batch(0, 61, False).items()}


def check_scenario(name, scenario, dp=1, **kwargs):
    family = (FAMILIES | LONG_CONTEXT)[name]
    batches = [
        family.batch(seed, 61 + 9 * seed, scenario != "left") for seed in range(dp * (1 + (scenario == "accumulate")))
    ]
    build, apart = family.build, None
    if scenario in ("accumulate", "lora"):
        kwargs["args"] = {"activation_checkpointing": True} | kwargs.get("args", {})
    if scenario == "lora":
        build = lambda attention: with_lora(family.build(attention))  # noqa: E731
    elif scenario == "left":
        batches = [left_padded(family)] * dp
    elif scenario == "packed" and family.media:
        batches, apart = [flatten(batch) for batch in batches], batches
    elif scenario == "packed":
        row, apart = pack([2, 7, 23, 1, 55])
        batches = [row] * dp
    check(build, batches, apart, dp=dp, **kwargs)


class Contiguous(Layout):
    """Rank r holds the r-th part of each sequence. It is all that a new layout needs."""

    def deal_chunks(self):
        return torch.arange(self.cp_size)[:, None]


def make_engine(dp=1, **options):
    mesh = None
    if world_size() > 1:
        mesh = init_device_mesh("cpu", (dp, world_size() // dp), mesh_dim_names=("dp", "cp"))
    return Engine(Job(Mesh.of(mesh, torch.device("cpu"), world_size()), **options))


def shard_weights(engine, model, head_is_called=True):
    sharded = engine.prepare(model)
    with sharded.sharding_weights(head_is_called):
        for module in (*sharded.parts.layers, model):
            torch.distributed.fsdp.fully_shard(module)


def random_batch(draw, longest):
    """One document, a few, many short ones, or padded sequences. Lengths differ up to tenfold."""
    length, seed = int(longest * 0.1 ** draw.random() ** 2), draw.randrange(1000)
    shape = draw.choice(["dense", "packed", "short", "padded"])
    if shape == "dense":
        return text(length, seed)
    if shape == "padded":
        rows = draw.randint(2, 4)
        batch = text(length // rows, seed, rows)
        lengths = torch.tensor([length // rows, *(draw.randint(2, length // rows) for _ in range(rows - 1))])
        mask = torch.arange(length // rows) < lengths[:, None]
        return batch | {"attention_mask": mask.long(), "labels": batch["labels"].masked_fill(~mask, -100)}
    sizes = []
    while sum(sizes) < length:
        sizes.append(min(length - sum(sizes), draw.randint(2, length // (2 if shape == "packed" else 6) + 2)))
    return pack(sizes)[0]
