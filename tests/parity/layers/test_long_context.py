"""Sparse attention, halos, position biases and cross-attention."""

import peft
import pytest
import torch
from harness import check, make_trainer, on_ranks, pack, repeat, text, train_step, with_lora
from long_context import KOLIBRI, LONG_CONTEXT, SPARSE
from scenarios import CHECKPOINTING, check_scenario, left_padded, make_engine
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.models.kolibri1_1 import modeling_kolibri1_1

from hf_cp_trainer.errors import UnsupportedError
from hf_cp_trainer.layers.attention.tiles import Tiles
from hf_cp_trainer.layers.sparse import indexer
from hf_cp_trainer.layers.sparse.head_scores import FusedScores

QUICK_SCENARIOS = ("packed", "lora")
SCENARIOS = (*QUICK_SCENARIOS, "padded", "left", "accumulate")
DEEPSEEK = SPARSE["deepseek_v32"]
MLLAMA = LONG_CONTEXT["mllama"]


@pytest.mark.parametrize(
    ("cp", "dp", "scenarios"), [(2, 1, QUICK_SCENARIOS), repeat(3, 1, SCENARIOS), repeat(2, 2, SCENARIOS)]
)
@pytest.mark.parametrize("name", LONG_CONTEXT)
@on_ranks()
def test_gradients(name, cp, dp, scenarios):
    for scenario in scenarios:
        check_scenario(name, scenario, dp)


@pytest.mark.parametrize("name", [name if name == "deepseek_v4" else repeat(name) for name in LONG_CONTEXT])
@on_ranks(3)
def test_sequences_shorter_than_a_group_or_a_halo(name):
    for length in (2, 5, 13):
        check(LONG_CONTEXT[name].build, [text(length)])


@on_ranks(2)
def test_a_padding_mask_that_is_made_outside_the_decoder():
    check_scenario("inkling", "left", 1)


@pytest.mark.parametrize("cp", [2, repeat(3)])
@on_ranks()
def test_kolibri(cp):
    """Its rounding to 4 bits is off, because that turns a difference in the last bit into another value."""
    modeling_kolibri1_1.nvfp4_fake_quantize = lambda x: x
    packed, documents = pack([2, 7, 23, 1, 55])
    check(KOLIBRI.build, [packed], documents, args=CHECKPOINTING["transformers"])
    check(KOLIBRI.build, [left_padded(KOLIBRI)])
    with pytest.raises(UnsupportedError, match="padding_side"):
        make_trainer(KOLIBRI.build(), [KOLIBRI.batch(0, 61)]).train()


class LargestTensor(TorchDispatchMode):
    """Records the number of elements in the largest tensor that any operation makes, apart from views."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        made = [x for x in tree_leaves(result) if type(x) is torch.Tensor and not (func.is_view or x.is_meta)]
        self.elements = max([self.elements, *(x.numel() for x in made)])
        return result


@pytest.mark.parametrize(
    "name", ["deepseek_v32", *map(repeat, ("inkling2", "qwen4", "deepseek_v4", "minimax_m3", "zaya"))]
)
@on_ranks(2)
def test_no_tensor_grows_faster_than_the_sequence(name):
    def largest(length):
        with LargestTensor() as mode:
            train_step(LONG_CONTEXT[name].build(), [text(length)], args=CHECKPOINTING["transformers"])
        return mode.elements

    assert largest(4096) <= 4.1 * largest(1024)


@pytest.mark.parametrize("way", ["transformers", repeat("reentrant"), repeat("fsdp")])
@on_ranks(2)
def test_a_recomputed_layer_does_not_run_its_indexer_again(way):
    choose_keys = indexer._choose_keys
    layers = []

    def recording(module, context, *args):
        if not context.probing:
            layers.append(module.layer_idx)
        return choose_keys(module, context, *args)

    indexer._choose_keys = recording
    check(DEEPSEEK.build, [text(61)], args=CHECKPOINTING[way], options={"keep_attention": False})
    assert layers == [0, 1]


@pytest.mark.parametrize("name", ["deepseek_v32", *map(repeat, ("qwen4", "deepseek_v4", "inkling2"))])
@on_ranks(2)
def test_a_checkpoint_frees_the_queries_and_the_gathered_keys(name):
    attend = Tiles.attend
    storages = []
    alive = []  # after the forward pass

    def recording(self, operands):
        storages.extend(StorageWeakRef(x.untyped_storage()) for x in (operands.q, operands.k))
        return attend(self, operands)

    Tiles.attend = recording
    model = LONG_CONTEXT[name].build()
    model.register_forward_hook(lambda *_: alive.extend(not storage.expired() for storage in storages))
    train_step(model, [text(61)], args=CHECKPOINTING["transformers"])
    assert alive and not any(alive)


@pytest.mark.parametrize("name", ["deepseek_v32", repeat("inkling2")])
@on_ranks(2)
def test_attention_dropout_is_the_same_when_recomputed(name):
    def step(**kwargs):
        return train_step(LONG_CONTEXT[name].build(attention_dropout=0.3), [text(61)], **kwargs)

    loss, gradients = step()
    recomputed = step(args=CHECKPOINTING["transformers"], options={"keep_attention": False})
    torch.testing.assert_close(recomputed, (loss, gradients))
    loss_without_dropout, _ = train_step(LONG_CONTEXT[name].build(), [text(61)])
    assert abs(loss_without_dropout - loss) > 1e-4


@on_ranks(2)
def test_dora_folds_into_the_latent_keys():
    check(lambda attention: with_lora(DEEPSEEK.build(attention), use_dora=True), [text(61)])


@on_ranks(2)
def test_an_adapter_that_is_zero_for_now_and_not_linear_is_not_folded():
    config = peft.BeftConfig(target_modules=["kv_b_proj"])
    check(lambda attention: peft.get_peft_model(DEEPSEEK.build(attention), config), [text(40)])


@pytest.mark.parametrize("saved", ["compressor", repeat("indexer")])
@on_ranks(2)
def test_modules_to_save(saved):
    options = {"target_modules": ["q_a_proj"], "modules_to_save": [saved]}
    check(lambda attention: with_lora(SPARSE["deepseek_v4"].build(attention), **options), [text(40)])


@pytest.mark.parametrize("name", ["deepseek_v32", "zaya"])
@on_ranks(2)
def test_ranks_with_unequal_numbers_of_pieces_gather_equally_often(name):
    packed, documents = pack([2, 3, 4, 35])
    by_size = {"version": 2, "auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": 1000}
    check(LONG_CONTEXT[name].build, [packed], documents, args={"fsdp": True, "fsdp_config": by_size})


@on_ranks(2)
def test_every_indexer_that_sums_over_its_heads_is_fused():
    """The kernel itself needs a GPU, so a plain function stands for it."""
    trials = []

    def plain_kernel(q, k, weights):
        return torch.einsum("qhk,qh->qk", torch.einsum("qhd,kd->qhk", q, k).relu(), weights)

    def fused_scores(context, arguments):
        if not context.probing:
            trials.append(FusedScores(plain_kernel, torch.float32))
            return trials[-1]

    indexer._fused_scores = fused_scores
    for name, family in (SPARSE | {"kolibri": KOLIBRI}).items():
        trials.clear()
        check(family.build, [text(61)])
        assert trials and all((x.num_summed > 1) == (name != "minimax_m3") for x in trials), name


@on_ranks(2)
def test_a_unit_that_other_code_made_inside_an_indexer_is_refused():
    model = DEEPSEEK.build()
    for module in (model.model.layers[0].self_attn.indexer.wk, model):
        torch.distributed.fsdp.fully_shard(module)
    with pytest.raises(UnsupportedError, match=r"indexer\.wk` an FSDP2 unit"):
        make_engine().prepare(model)


@on_ranks(2)
def test_an_expansion_that_is_not_linear_is_refused():
    model = DEEPSEEK.build()
    model.model.layers[1].self_attn.kv_b_proj.register_forward_hook(lambda module, args, out: out.abs())
    with pytest.raises(UnsupportedError, match="`kv_b_proj` is not linear"):
        make_trainer(model, [text(61)]).train()


@on_ranks(4)
def test_a_replica_without_images_enters_the_cross_attention_layers():
    def projector_only(attention):
        model = MLLAMA.build(attention).requires_grad_(False)
        model.model.multi_modal_projector.requires_grad_()
        return model

    for build in (MLLAMA.build, projector_only):
        check(build, [MLLAMA.batch(0, 61), MLLAMA.batch(1, 70, media=False)], dp=2)


@on_ranks(2)
def test_cross_attention_refuses_packed_images():
    batch = {key: x[:1] for key, x in MLLAMA.batch(0, 61).items() if key != "attention_mask"}
    with pytest.raises(UnsupportedError, match=r"Pad the \w+ that have images"):
        make_trainer(MLLAMA.build(), [batch | {"position_ids": pack([30, 31])[0]["position_ids"]}]).train()
