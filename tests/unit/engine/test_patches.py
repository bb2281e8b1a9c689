"""What `print` says of a model, and that each patch is described."""

import torch
from zoo import FAMILIES

from hf_cp_trainer import ContextParallelConfig
from hf_cp_trainer.distributed.mesh import Mesh
from hf_cp_trainer.engine.engine import Engine
from hf_cp_trainer.engine.job import Job
from hf_cp_trainer.engine.patches import PATCHES


def described(name):
    job = Job(Mesh.of(None, torch.device("cpu"), 1))
    return str(Engine(job).prepare(FAMILIES[name].build()))


def test_print_lists_the_parts_the_strategy_and_the_patches_that_the_model_needs():
    video, dense = described("qwen3_5"), described("llama")
    for words in ("model.language_model (Qwen3_5TextModel)", "model.visual (Qwen3_5VisionModel)", "Ulysses"):
        assert words in video
    for patch in ("recurrent", "shared_towers", "tower_attention", "mrope_by_document"):
        assert f" {patch} " in video and f" {patch} " not in dense
    assert " attention " in dense and " mlp_chunks " in dense and "towers:   none" in dense


def test_each_patch_has_its_own_name_and_one_line():
    patches = [patch for table in PATCHES for patch in table]
    assert len({patch.name for patch in patches}) == len(patches)
    assert all(0 < len(patch.description) <= 80 and "\n" not in patch.description for patch in patches)


def test_without_fused_kernels_none_is_listed():
    job = Job(Mesh.of(None, torch.device("cpu"), 1), ContextParallelConfig(fused_kernels=False))
    assert " fused_" in described("llama") and " fused_" not in str(Engine(job).prepare(FAMILIES["llama"].build()))
