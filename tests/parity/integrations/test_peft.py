"""PEFT's adapters give one process's gradients, or are refused."""

import peft
import pytest
import torch
from harness import (
    Job,
    assert_same_step,
    assert_same_tensors,
    check,
    make_trainer,
    on_ranks,
    plain_step,
    rank,
    text,
    train_step,
    with_lora,
)
from zoo import FAMILIES

LLAMA = FAMILIES["llama"]


@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (False, {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
        (True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (True, {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}),
        (False, {"use_dora": True}),
    ],
)
@on_ranks(2)
def test_lora_options(tied, options):
    def build(attention):
        return with_lora(LLAMA.build(attention, tie_word_embeddings=tied), **options)

    check(build, [LLAMA.batch(0, 61)], args={"activation_checkpointing": True})


@on_ranks(2)
def test_bf16_lora_with_tied_embeddings():
    """The limits are three times the error that bf16 has on one process."""
    batch = LLAMA.batch(0, 61)

    def build(dtype):
        return with_lora(LLAMA.build(tie_word_embeddings=True).to(dtype))

    want = plain_step(build(torch.float32), [batch])
    with torch.autocast("cpu", torch.bfloat16):
        rounded = plain_step(build(torch.bfloat16), [batch])
    noise = max((rounded[1][name] - x).norm() / x.norm() for name, x in want[1].items())
    loss, grads = train_step(build(torch.bfloat16), [batch], args={"bf16": True})
    assert loss == pytest.approx(want[0], rel=5e-3)
    assert_same_tensors(grads, want[1], 3 * noise)


@on_ranks(2)
def test_adapters_seeded_differently_start_as_the_first_ranks():
    got = train_step(with_lora(LLAMA.build(), seed=rank()), [text(40)])
    assert_same_step(got, plain_step(with_lora(LLAMA.build(), seed=0), [text(40)]))


@on_ranks(2)
def test_prompt_and_prefix_tuning_are_refused():
    for kind in (peft.PromptTuningConfig, peft.PrefixTuningConfig):
        with pytest.raises(ValueError, match="Use LoRA"):
            train_step(peft.get_peft_model(LLAMA.build(), kind(task_type="CAUSAL_LM", num_virtual_tokens=3)), [text(9)])


@pytest.mark.parametrize("tied", [False, True])
@on_ranks(2)
def test_trainable_tokens(tied):
    def build(attention):
        model = LLAMA.build(attention, tie_word_embeddings=tied)
        return with_lora(model, trainable_token_indices=list(range(100, 160)))

    check(build, [LLAMA.batch(0, 61)])


@pytest.mark.parametrize("bf16", [False, True])
@on_ranks(2)
def test_adapters_that_are_disabled_for_the_very_first_call_stay_trainable(bf16):
    class Own(Job(ours=True).kind()):
        def compute_loss(self, model, inputs, **_):
            if self.state.global_step == 0:
                with torch.no_grad(), model.disable_adapter():
                    model(**inputs)
            return model(**inputs).loss

    def step(**kwargs):
        model = with_lora(LLAMA.build().to(torch.bfloat16 if bf16 else None), target_modules=["q_proj", "lm_head"])
        return train_step(model, [text(30)], args={"bf16": bf16, "max_steps": 2}, **kwargs)

    assert_same_step(step(kind=Own), step())


@on_ranks(2)
def test_4_bit_weights_that_mixed_precision_would_cast_are_refused():
    model = FAMILIES["llama"].build()
    model.model.layers[0].mlp.up_proj.quant_storage = torch.float32
    with pytest.raises(ValueError, match=r"bnb_4bit_quant_storage=torch\.bfloat16"):
        make_trainer(model, [text(9)], args={"bf16": True}).train()
