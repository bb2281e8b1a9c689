"""What `print` says of a model, and that each adapter is described."""

import torch
from zoo import FAMILIES

from hf_cp_trainer.distributed.mesh import Mesh
from hf_cp_trainer.engine.adapters import LIFETIMES
from hf_cp_trainer.engine.engine import Engine
from hf_cp_trainer.engine.step import Job


def described(name):
    job = Job(Mesh.of(None, torch.device("cpu"), 1))
    return str(Engine(job).prepare(FAMILIES[name].build()))


def test_print_lists_the_parts_the_strategy_and_the_adapters_that_the_model_needs():
    video, dense = described("qwen3_5"), described("llama")
    for words in ("model.language_model (Qwen3_5TextModel)", "model.visual (Qwen3_5VisionModel)", "Ulysses"):
        assert words in video
    for adapter in ("recurrent", "shared_towers", "tower_attention", "mrope_by_document"):
        assert f" {adapter} " in video and f" {adapter} " not in dense
    assert " attention " in dense and " mlp_chunks " in dense and "towers:   none" in dense


def test_each_adapter_has_its_own_name_and_one_line():
    adapters = [adapter for table in LIFETIMES.values() for adapter in table]
    assert len({adapter.name for adapter in adapters}) == len(adapters)
    assert all(0 < len(adapter.description) <= 80 and "\n" not in adapter.description for adapter in adapters)
