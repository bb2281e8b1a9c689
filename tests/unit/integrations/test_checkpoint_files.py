import torch
from safetensors.torch import save_file

from hf_cp_trainer.integrations.trainer.checkpoints import make_room
from hf_cp_trainer.weights.checkpoint_files import load_weights


def test_a_scripts_own_weights_are_neither_loaded_nor_deleted(tmp_path):
    folder, model = tmp_path / "checkpoint-2", torch.nn.Linear(2, 2, bias=False)
    (folder / "ema").mkdir(parents=True)
    (folder / "trainer_state.json").write_text("{}")
    names = ["model.safetensors", "ema/model.safetensors", "model_ema.safetensors"]
    for value, name in enumerate(names):
        save_file({"weight": torch.full((2, 2), float(value))}, folder / name)
    load_weights(folder, model)
    assert not model.weight.any()
    make_room(folder)
    assert [(folder / name).exists() for name in names] == [False, True, True]
