"""The launch configs."""

import pytest
import torch
from files import CONFIGS


@pytest.mark.parametrize("file", sorted(CONFIGS.glob("*.yaml")), ids=lambda file: file.stem)
def test_each_configs_mesh_fills_its_processes(file):
    from accelerate.commands.config.config_args import load_config_from_file

    config = load_config_from_file(str(file))
    sizes = [size for name, size in config.parallelism_config.items() if name.endswith("_size")]
    assert torch.tensor(sizes).prod() == config.num_processes
