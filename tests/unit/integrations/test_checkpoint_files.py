"""Reading and replacing a checkpoint's files."""

import pytest
import torch
from safetensors.torch import save_file

from hf_cp_trainer.integrations.trainer.checkpoint_folder import clear_for_saving
from hf_cp_trainer.weights.checkpoint_files import load_weights


def test_a_scripts_own_weights_are_neither_loaded_nor_deleted(tmp_path):
    folder = tmp_path / "checkpoint-2"
    model = torch.nn.Linear(2, 2, bias=False)
    (folder / "ema").mkdir(parents=True)
    (folder / "trainer_state.json").write_text("{}")
    names = ["model.safetensors", "ema/model.safetensors", "model_ema.safetensors"]
    for value, name in enumerate(names):
        save_file({"weight": torch.full((2, 2), float(value))}, folder / name)
    load_weights(folder, model)
    assert not model.weight.any()
    clear_for_saving(folder)
    assert [(folder / name).exists() for name in names] == [False, True, True]


def test_weights_of_another_shape_are_refused_in_one_line(tmp_path):
    save_file({"weight": torch.zeros(2, 3)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"is not this model's: there is a size mismatch for weight.*\Z"):
        load_weights(tmp_path, torch.nn.Linear(2, 2, bias=False))
