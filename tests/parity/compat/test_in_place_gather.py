"""Large weights are gathered straight into their own memory, with one process's gradients."""

import pytest
import transformers
from harness import make_trainer, on_ranks, repeat, run, text, thresholds, train_step
from long_context import LONG_CONTEXT
from scenarios import CHECKPOINTING, check_scenario
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from zoo import FAMILIES

IN_PLACE = thresholds(in_place_gather_values=1000)


@pytest.mark.parametrize(
    ("ranks", "name", "scenario"),
    [(3, "qwen3_moe", "accumulate"), repeat(2, "nemotron_h", "lora"), repeat(2, "llava", "padded")],
)
def test_gradients(ranks, name, scenario):
    run(ranks, check_scenario, name, scenario, options=IN_PLACE)


@on_ranks(2)
def test_they_skip_the_buffer_and_at_most_two_layers_are_in_memory():
    gather = _fsdp_param_group.foreach_all_gather
    buffered = []
    gathered = {}  # each layer's largest weight
    in_memory = []

    def recording(parameters, *args):
        buffered.extend(parameter._module_info.module for parameter in parameters)
        return gather(parameters, *args)

    def note(module, _):
        gathered[module] = module.weight
        in_memory.append(sum(x.untyped_storage().nbytes() > 0 for x in gathered.values()))

    _fsdp_param_group.foreach_all_gather = recording
    model = FAMILIES["qwen3_5"].build()
    for layer in model.get_decoder().layers:
        layer.mlp.up_proj.register_forward_pre_hook(note)
    train_step(model, [text(61)], args=CHECKPOINTING["transformers"], options=IN_PLACE)
    assert len(gathered) > 2 and max(in_memory) == 2
    assert buffered and gathered.keys().isdisjoint(buffered)
    assert not any(x.untyped_storage().nbytes() for x in gathered.values())


@on_ranks(2)
def test_layers_that_a_batch_skips_do_not_pile_up():
    config = LONG_CONTEXT["mllama"].build().config
    config.text_config.update({"num_hidden_layers": 7, "cross_attention_layers": [1, 3, 5]})
    model = transformers.MllamaForConditionalGeneration(config)
    held = []

    def note(decoder):
        groups = [layer._get_fsdp_state()._fsdp_param_group for layer in decoder.layers[1::2]]
        outputs = [x for group in groups for parameter in group.fsdp_params for x in parameter.all_gather_outputs]
        held.append((len(outputs) > 0, sum(x.untyped_storage().nbytes() for x in outputs)))

    trainer = make_trainer(model, [text(61)], options=IN_PLACE)
    trainer.train()
    note(model.get_decoder())
    trainer.evaluate([0])
    note(model.get_decoder())
    assert held == [(True, 0), (True, 0)]
