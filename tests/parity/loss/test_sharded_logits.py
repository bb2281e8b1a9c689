"""Sharded logits against full ones: seeded chains of random operations, and then particular uses.

In the losses here, `x` is the student's logits, and `t` the teacher's.
"""

import gc
import random
import time
from unittest import mock

import pytest
import torch
from harness import assert_same_tensors, gradients, on_ranks, rank, repeat, text, thresholds, with_lora
from scenarios import make_engine, shard_weights
from torch.nn import functional as F
from zoo import FAMILIES, VOCAB

from hf_cp_trainer import ContextParallelConfig
from hf_cp_trainer.distributed import attendance
from hf_cp_trainer.loss.logits import evaluate
from hf_cp_trainer.loss.logits.graph import Constant
from hf_cp_trainer.loss.logits.head import Head
from hf_cp_trainer.loss.logits.tensor import ShardedLogits

BATCH_SIZE = 2
LENGTH = 23
BATCH = {"input_ids": text(LENGTH, rows=BATCH_SIZE)["input_ids"]}


def axis(x):
    """Return where the vocabulary axis is, which the chains move around."""
    return list(x.shape).index(VOCAB)


def per_token(x, width=1):
    """Return the shape of `x`, with `width` in the place of the vocabulary."""
    return [width if size == VOCAB else size for size in x.shape]


def classes(x, width=1):
    """Return `width` random entries of the vocabulary for each token."""
    return torch.randint(VOCAB, per_token(x, width))


def last(x):
    """Move the vocabulary to the last axis."""
    return x.movedim(axis(x), -1)


def matrix(x):
    """Return `x` as `[tokens, vocabulary]`."""
    return last(x).reshape(-1, VOCAB)


def labels(x):
    """Return a random label for each token, of which every third is ignored."""
    drawn = torch.randint(VOCAB, (len(matrix(x)),))
    return drawn.masked_fill(torch.arange(len(drawn)) % 3 == 1, -100)


def in_place(x, change):
    """Return a copy of `x` that `change` has changed in place."""
    x = x * 1
    change(x)
    return x


# Each keeps the vocabulary axis. A chain applies the same ones to the teacher's logits.
VIEWS = [
    lambda x: last(x)[..., :-1, :] if last(x).shape[-2] > 2 else x,
    lambda x: last(x)[..., 1:, :].contiguous() if last(x).shape[-2] > 2 else x,
    lambda x: last(x).contiguous().view(-1, x.size(axis(x))),
    lambda x: last(x).flatten(0, -2),
    lambda x: x.transpose(-1, -2),
    lambda x: x.permute(*torch.randperm(x.ndim).tolist()),
    lambda x: x.unsqueeze(0),
    lambda x: last(x)[(torch.arange(last(x).shape[:-1].numel()) % 3 != 1).view(last(x).shape[:-1])],
    lambda x: matrix(x)[torch.randint(len(matrix(x)), (9,))],
    lambda x: last(x)[0] if x.ndim > 2 else x[None],
    lambda x: list(last(x))[-1] if x.ndim > 2 else x.mT,
    lambda x: last(x).chunk(2, dim=-2)[0],
    lambda x: torch.cat(last(x).split(2, -2)[::-1], -2),
    lambda x: torch.stack([x, x], dim=-1),
    lambda x: last(x).roll(-1, dims=-2).flip(0),
    lambda x: F.pad(last(x), (0, 0, 0, 2), value=0.5),
    lambda x: torch.masked_select(
        matrix(x), (torch.arange(len(matrix(x))) % 2 == 0)[:, None].expand_as(matrix(x))
    ).view(-1, VOCAB),
]
MAPS = [
    lambda x, t: x.double().float() / 0.7,
    lambda x, t: 1 - 2 * torch.tanh(x / 2),
    lambda x, t: x.log_softmax(axis(x)),
    lambda x, t: F.softmax(x, dim=axis(x), dtype=torch.float32) * 50,
    lambda x, t: x * torch.rand(per_token(x)),
    lambda x, t: last(x).add(torch.randn(VOCAB)).movedim(-1, axis(x)),
    lambda x, t: x - x.max(axis(x), keepdim=True).values.detach(),
    lambda x, t: x - x.logsumexp(axis(x), True),
    lambda x, t: x + 0.3 * t,
    lambda x, t: torch.where(x > t, x, 0.5 * x),
    lambda x, t: x.masked_fill(torch.rand(per_token(x)) < 0.2, 0.1).clamp(min=-9),
    lambda x, t: x + torch.randn(x.shape),
    lambda x, t: x + torch.zeros_like(x).scatter_(axis(x), classes(x), 1.0),
    lambda x, t: in_place(x, lambda y: y.div_(1.5)),
    lambda x, t: in_place(x, lambda y: last(y)[..., :1, :].mul_(2)),
    lambda x, t: in_place(x, lambda y: last(y).__setitem__((..., [3, 7]), -4.0)),
]
REDUCTIONS = [
    lambda x, t: F.cross_entropy(matrix(x), labels(x)),
    lambda x, t: F.cross_entropy(matrix(x), labels(x), torch.rand(VOCAB), label_smoothing=0.2),
    lambda x, t: torch.nn.CrossEntropyLoss(reduction="none")(matrix(x).T[None], labels(x)[None]),
    lambda x, t: F.cross_entropy(matrix(x), labels(x).clamp(min=0), ignore_index=0, reduction="sum"),
    lambda x, t: F.cross_entropy(matrix(x), matrix(t).softmax(-1)),
    lambda x, t: F.nll_loss(matrix(x).log_softmax(-1), labels(x)),
    lambda x, t: x.log_softmax(axis(x)).gather(axis(x), classes(x)),
    lambda x, t: torch.take_along_dim(x, classes(x, 3), axis(x)),
    lambda x, t: matrix(x)[torch.arange(len(matrix(x))), labels(x).clamp(min=0)],
    lambda x, t: last(x)[..., 5] + last(x)[..., [1, 9]].sum(-1) + last(x)[..., :50].mean(-1),
    # Without a temperature it is zero for log-probabilities, and its gradient is only rounding.
    lambda x, t: torch.logsumexp(x / 0.7, dim=axis(x)).square(),
    lambda x, t: -(x.softmax(axis(x)) * x.log_softmax(axis(x))).sum(axis(x)),
    lambda x, t: torch.distributions.Categorical(logits=last(x), validate_args=False).entropy(),
    lambda x, t: x.topk(3, dim=axis(x)).values,
    lambda x, t: (
        x.gather(axis(x), t.topk(4, axis(x)).indices) * (x + torch.randn(x.shape)).argmax(axis(x), True) / VOCAB
    ),
    lambda x, t: F.kl_div(x.log_softmax(axis(x)), t.softmax(axis(x)), reduction="batchmean"),
    lambda x, t: F.kl_div(t.log_softmax(axis(x)), x.log_softmax(axis(x)), reduction="none", log_target=True).sum(
        axis(x)
    ),
    lambda x, t: F.mse_loss(x, t) + x.mean() + x.square().sum() / x.numel(),
    lambda x, t: last(x).softmax(-1) @ torch.randn(VOCAB),
]


def random_chain(seed, x, teacher):
    """Apply up to four random views and maps, and then a reduction. Return its result, and a loss made from that."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(rng.randint(1, 4)):
        if rng.random() < 0.5:
            view = rng.choice(VIEWS)
            state = torch.get_rng_state()
            x = view(x)
            torch.set_rng_state(state)
            teacher = view(teacher)
        else:
            x = rng.choice(MAPS)(x, teacher)
    result = REDUCTIONS[seed % len(REDUCTIONS)](x, teacher)
    return result, (result * torch.rand(result.shape)).sum()


def build(name="gemma2", lora=False, **config):
    model = FAMILIES[name].build(num_hidden_layers=2, **config)
    return with_lora(model, target_modules=["q_proj", "lm_head"]) if lora else model


def engine_for(model, **options):
    """Shard the model's weights, and return an engine with such small chunks that there are several."""
    engine = make_engine(fsdp=True, config=ContextParallelConfig(loss_chunk_tokens=5, **options))
    shard_weights(engine, model, head_is_called=False)
    return engine


def compare(result_and_loss, gathers=(), seeds=(0,), make=build, **changed_thresholds):
    """Assert that sharded logits give the same results and gradients as full ones.

    Args:
        result_and_loss: Given a seed, the logits and the teacher's, returns a result to compare, and a loss.
        gathers: The operations that should have gathered the logits in this process so far.
        seeds: One for each comparison.
        make: Builds the student.
    """
    model = make()
    plain = make()
    teacher = build("qwen3").requires_grad_(False)
    engine = engine_for(model, **thresholds(logit_block_values=3 * VOCAB, **changed_thresholds))

    def run(student, seed):
        student.zero_grad()
        with engine.step(model, teacher) if student is model else torch.enable_grad():
            result, loss = result_and_loss(seed, student(**BATCH).logits, teacher(**BATCH).logits)
            loss.backward()
        return result, gradients(student)

    for seed in seeds:
        want, want_gradients = run(plain, seed)
        got, got_gradients = run(model, seed)
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, msg=lambda message, seed=seed: f"{seed}: {message}")
        if any(x.any() for x in want_gradients.values()):
            assert_same_tensors(got_gradients, want_gradients)
        assert evaluate._ANNOUNCED == set(gathers), seed


def compare_loss(loss_of, **options):
    """Do as `compare` does, for a `loss_of(x, t)` whose value is also the result."""

    def result_and_loss(seed, x, t):
        loss = loss_of(x, t)
        return loss, loss

    compare(result_and_loss, **options)


@pytest.mark.parametrize(
    ("cp", "lora", "seeds"),
    [
        (3, False, range(15)),
        (2, True, range(30, 45)),
        repeat(3, False, range(15, 30)),
        repeat(2, True, range(45, 60)),
        repeat(2, False, range(60, 480)),
        repeat(2, False, range(480, 900)),
    ],
)
@on_ranks()
def test_chains_of_operations_give_the_values_and_gradients_of_full_logits(cp, lora, seeds):
    compare(random_chain, seeds=seeds, make=lambda: build(lora=lora))


@pytest.mark.full
@pytest.mark.parametrize(("cp", "lora", "seeds"), [(3, False, range(900, 920)), repeat(2, True, range(920, 1100))])
@on_ranks()
def test_chains_give_the_same_when_the_tokens_are_rebalanced(cp, lora, seeds):
    compare(random_chain, seeds=seeds, make=lambda: build(lora=lora), head_imbalance=0, head_imbalance_tokens=0)


def several_chains(seed, x, teacher):
    results, losses = zip(*(random_chain(3 * seed + number, x, teacher) for number in range(3)), strict=True)
    return results, sum(losses)


@pytest.mark.full
@pytest.mark.parametrize(
    ("cp", "lora", "rebalances", "seeds"), [(3, False, False, range(20)), (2, True, True, range(20, 50))]
)
@on_ranks()
def test_several_chains_on_the_same_logits(cp, lora, rebalances, seeds):
    """Each seed runs twice, so that one run has a wrong forecast and the other a right one."""
    changes = {"head_imbalance": 0, "head_imbalance_tokens": 0} if rebalances else {}
    compare(several_chains, seeds=sorted([*seeds, *seeds]), make=lambda: build(lora=lora), **changes)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().mean()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2 * ctx.saved_tensors[0] / ctx.saved_tensors[0].numel()


def changed_through_a_view(x, t):
    x = x * 1
    x[:, 1:].mul_(torch.linspace(1, 2, LENGTH - 1)[:, None])
    x[0] = torch.linspace(0, 1, VOCAB)
    return x.logsumexp(-1).sum()


def with_a_gradient_hook(x, t):
    x.register_hook(lambda grad: 3 * grad)
    return x.logsumexp(-1).sum()


# By the name of the operation that needs the full logits.
GATHERING_LOSSES = {
    "sort": lambda x, t: x.sort(-1).values[..., -3:].sum(),
    "mean": lambda x, t: x.mean(1).square().sum(),
    "einsum": lambda x, t: torch.einsum("btv,btv->", x, t),
    "Square": lambda x, t: Square.apply(x[:, :-1]),
    "mul": changed_through_a_view,
    "register_hook": with_a_gradient_hook,
}


@on_ranks(2)
def test_any_other_operation_gathers_and_says_so_once():
    messages = []
    names = []
    with mock.patch.object(evaluate, "warn_once", messages.append):
        for name, loss_of in GATHERING_LOSSES.items():
            names.append(name)
            compare_loss(loss_of, gathers=names, seeds=(0, 1))
            assert len(messages) == len(names) and f"`{name}`" in messages[-1]
    assert f"{BATCH_SIZE * LENGTH * VOCAB * 4:,} bytes" in messages[0]


@on_ranks(2)
def test_logits_that_cannot_fit_are_named_on_every_rank():
    free = 2**40 if rank() == 0 else 1000
    with mock.patch.object(evaluate, "free_bytes", return_value=free):
        with pytest.raises(ValueError, match="`sort` needs the full logits"):
            compare_loss(GATHERING_LOSSES["sort"])


@on_ranks(3)
def test_ranks_without_a_token_and_a_teacher_whose_tokens_are_on_other_ranks():
    def loss_of(x, t):
        nothing = F.cross_entropy(x[0], torch.full((LENGTH,), -100), reduction="sum") + x[:, :0].sum()
        return nothing + x[:, -1].logsumexp(-1).sum() + F.mse_loss(x[:, :12], t[:, 11:])

    compare_loss(loss_of)


@on_ranks(2)
def test_a_learned_temperature_outside_the_model_gets_its_full_gradient():
    def gradient_and_loss(seed, x, t):
        temperature = torch.tensor(2.0, requires_grad=True)
        loss = (x / temperature).logsumexp(-1).sum()
        return torch.autograd.grad(loss, temperature, retain_graph=True)[0], loss

    compare(gradient_and_loss)


@pytest.mark.parametrize("spelling", ["call", "linear", "matmul"])
@on_ranks(2)
def test_a_head_that_the_loss_applies_itself(spelling):
    def loss_of(model):
        hidden = model.model(**BATCH).last_hidden_state[:, :-1] * 0.5
        weight = model.lm_head.weight
        heads = {"call": model.lm_head, "linear": lambda x: F.linear(x, weight), "matmul": lambda x: x @ weight.T}
        return heads[spelling](hidden).logsumexp(-1).sum() + hidden.mean(1).square().sum()

    model = build("llama", tie_word_embeddings=True)
    plain = build("llama", tie_word_embeddings=True)
    loss_of(plain).backward()
    with engine_for(model).step(model):
        loss_of(model).backward()
    assert_same_tensors(gradients(model), gradients(plain))
    assert not evaluate._ANNOUNCED


@on_ranks(2)
def test_logits_are_those_of_the_call_whenever_they_are_read():
    """They are read after the adapters have been switched back on, and after the optimizer's step."""
    results = []
    for is_sharded in (False, True):
        model = build("llama", lora=True)
        engine = engine_for(model) if is_sharded else None
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
        with engine.step(model) if engine else torch.enable_grad():
            with torch.no_grad(), model.disable_adapter():
                base = model(**BATCH).logits
            logits = model(**BATCH).logits
        F.mse_loss(logits, base).backward()
        optimizer.step()
        results.append((logits.amax(-1), base.amax(-1), model(**BATCH).logits.amax(-1)))
    torch.testing.assert_close(*results)
    before_update, _, after_update = results[0]
    assert not torch.allclose(before_update, after_update)


@on_ranks(2)
def test_the_heads_dropout_draws_one_mask_for_all_uses():
    model = with_lora(build("llama"), target_modules=["lm_head"], lora_dropout=0.5, lora_alpha=40)
    with engine_for(model).step(model):
        logits, again = (model(**BATCH).logits for _ in range(2))
        torch.testing.assert_close(logits.amax(-1)[:, 3:], logits[:, 3:].max(-1).values)
        assert not torch.allclose(logits.amax(-1), again.amax(-1))


@on_ranks(2)
def test_a_use_on_one_rank_or_of_other_tokens_is_named():
    model = build()
    attendance.PATIENCE = 0.5
    with engine_for(model).step(model):
        logits = model(**BATCH).logits
        time.sleep(rank())  # a rank may be late in a loss
        logits.argmax(-1)
    if rank() == 0:
        assert f"{logits}" == f"ShardedLogits(size={(BATCH_SIZE, LENGTH, VOCAB)}, dtype=torch.float32)"
        with pytest.raises(ValueError, match="every rank of a CP group must"):
            logits.argmax(-1)
    torch.distributed.barrier()
    attendance.PATIENCE = 60
    with pytest.raises(ValueError, match="different tokens"):
        logits[:, rank()].argmax(-1)


@on_ranks(2)
def test_shard_logits_false_gives_ordinary_tensors():
    model = build()
    with engine_for(model, shard_logits=False).step(model):
        logits = model(**BATCH).logits
    assert not isinstance(logits, ShardedLogits)
    torch.testing.assert_close(logits, build()(**BATCH).logits)


CHANGES = [
    "x[..., 100:].fill_(-5)",
    "x.data[..., 100:] = -5",
    "x[:, 2:, :100].div_(2)",
    "x[..., 7:100:2] /= 2",
    "x.data.clamp_(-0.1, 0.1)",
    "seen = x.detach()[..., :50]; x.mul_(3); x = x + seen.amax(-1, True) ** 2",
]


@on_ranks(2)
def test_changes_in_place_pass_between_the_logits_and_their_slices():
    def loss_after(change, x):
        variables = {"x": x * 2}
        exec(change, variables)
        return variables["x"].logsumexp(-1).sum()

    def result_and_loss(number, x, t):
        loss = loss_after(CHANGES[number], x)
        return loss, loss

    compare(result_and_loss, seeds=range(len(CHANGES)))
    compare_loss(lambda x, t: loss_after("x[..., 3] += 20", x), gathers=["setitem"])
    with pytest.raises(ValueError, match="changed in place"):
        compare(lambda _, x, t: (x[..., 3].add_(20), x.logsumexp(-1).sum()))


@on_ranks(2)
def test_a_hook_on_the_gradient_runs_or_is_refused():
    def too_late(x, t):
        loss = x.logsumexp(-1).sum()
        x.register_hook(lambda grad: 3 * grad)
        return loss

    compare_loss(lambda x, t: with_a_gradient_hook(x[:, :-1], t), gathers=["register_hook"])
    with pytest.raises(ValueError, match="in use already"):
        compare_loss(too_late)


@on_ranks(2)
def test_a_hook_on_the_head_sees_the_full_batch_during_the_call():
    model = build("llama")
    seen = []
    model.lm_head.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[:2]))
    with engine_for(model).step(model):
        model(**BATCH)
        assert seen == [(BATCH_SIZE, LENGTH)]


@on_ranks(2)
def test_chunks_share_one_copy_of_the_head_and_a_kept_loss_holds_none():
    def count_alive(kind):
        gc.collect()
        return sum(type(x) is kind for x in gc.get_objects())

    model = build("llama")
    with engine_for(model).step(model):
        hidden = model.model(**BATCH).last_hidden_state
        loss = sum((x @ model.lm_head.weight.T).logsumexp(-1).sum() for x in hidden.split(6, 1))
        loss = loss + model(**BATCH).logits.logsumexp(-1).sum()
        assert count_alive(Constant) == count_alive(Head) == 1
        loss.backward()
    assert count_alive(Constant) == count_alive(Head) == 0


@on_ranks(2)
def test_a_mixture_of_stacked_logits_and_a_compiled_loss():
    def jensen_shannon(x, t):
        x = x.log_softmax(-1)
        t = t.log_softmax(-1)
        mixture = torch.logsumexp(torch.stack([x - 1, t - 0.5]), dim=0)
        return F.kl_div(mixture, x, reduction="none", log_target=True).sum()

    compare_loss(jensen_shannon)
    compare_loss(torch.compile(jensen_shannon, backend="eager"))


@on_ranks(2)
def test_a_teacher_in_inference_mode_and_an_update_inside_the_step():
    results = []
    for is_sharded in (False, True):
        model = build("llama")
        teacher = build("qwen3")
        with engine_for(model).step(model, teacher) if is_sharded else torch.enable_grad():
            optimizer = torch.optim.SGD(model.parameters(), 1.0)
            with torch.inference_mode():
                teacher_logits = teacher(**BATCH).logits
            logits = model(**BATCH).logits
            F.mse_loss(logits, teacher_logits.clone()).backward()
            optimizer.step()
            results.append((logits.amax(-1), gradients(model)))
    torch.testing.assert_close(*results)


@on_ranks(2)
def test_a_hook_on_gathered_hidden_states_is_refused():
    model = build("llama")
    with engine_for(model).step(model), pytest.raises(ValueError, match="does not pass a hook"):
        output = model(**BATCH, labels=BATCH["input_ids"], output_hidden_states=True)
        output.hidden_states[1].register_hook(lambda grad: grad / 10)
        output.loss.backward()
