"""An edit of a weight after `train()` does to the shards what it would do to a full tensor, or is refused."""

import pytest
import torch
from harness import Job, fit, gathered, on_ranks, rank, repeat, text
from zoo import FAMILIES

# Each line is a statement on the weight `w`.
EDITS = """
w.data[5].copy_(w.data[200])
w.data[6] = w.data[201]
w.data[7] += 1
w.data[[8, 202]] = torch.ones(w.shape[1])
w.data[torch.tensor([5, 207])] *= 2
w.data[w.data > 0.1] = 0.25
w.data[-3:][1:, :4].zero_()
w.data[-2:] = w.data[:-2].mean(0)
w.data[[9]].zero_()
w.data[9].double().zero_()
w.data[:, 3].mul_(2)
w.data[:, 4] = 1
w.data[:, 5][100:].neg_()
w.data[12][:4] = 0
w.data[13].view(2, -1)[0].zero_()
w.data.T[:, 14].zero_()
w[15].data.zero_()
w[16].detach().zero_()
torch.nn.init.zeros_(w[17:18])
torch.nn.init.normal_(w[18:19], generator=torch.Generator().manual_seed(0))
torch.narrow(w.data, 0, 120, 20).mul_(3)
torch.chunk(w.data, 4)[3].neg_()
w.data.tensor_split([21, 22])[1].zero_()
w.data.unbind()[23].zero_()
w.data.unfold(0, 2, 2)[12].zero_()
w.data.diagonal().add_(1)
w.data.fill_diagonal_(0.5)
w.data.index_fill_(0, torch.tensor([26]), 0)
w.data.copy_(torch.linspace(-1, 1, w.numel()).view(w.shape))
torch.mul(w.data[6], 2, out=w.data[27])
torch._foreach_mul_([w.data[28], w.data[228]], 2)
early = w.data[29]; w.data.mul_(2); early.add_(1)
first = w.data[30:34]; second = w.data[32:36]; first.add_(1); second.mul_(2)
with torch.no_grad(): w[10] = w[:100].mean(0)
with torch.inference_mode(): w.data.narrow(0, 40, 2).reshape(-1).zero_()
w.data = 0.5 * w.data
w.data += 0.01
backup = w.data; w.data = torch.zeros_like(w.data); w.data = backup
backup = w.detach(); w.data = torch.ones(w.shape); w.data = backup
with torch.inference_mode(): w.data = 0.1 * w.data
""".strip().splitlines()


@pytest.mark.parametrize("cp", [repeat(2), 3])
@on_ranks()
def test_each_edit_reaches_the_shards_and_the_next_forward(cp):
    """Three ranks do not divide the vocabulary, so FSDP2 pads the shards."""
    model = fit(Job(ours=True), FAMILIES["llama"].build(), max_steps=1).model
    plain = FAMILIES["llama"].build()
    plain.load_state_dict({name: gathered(x) for name, x in model.state_dict().items()})
    for edit in EDITS:
        for weight in (model.lm_head.weight, plain.lm_head.weight):
            exec(edit, {"w": weight, "torch": torch})
        assert torch.allclose(gathered(model.lm_head.weight), plain.lm_head.weight, atol=1e-6), edit
    with torch.no_grad():
        torch.testing.assert_close(model(**text(9)).logits, plain(**text(9)).logits)
    fit(Job(ours=True), model, max_steps=1)
    assert not torch.allclose(gathered(model.lm_head.weight), plain.lm_head.weight, atol=1e-6)


@on_ranks(2)
def test_random_edits_agree_and_impossible_ones_are_refused():
    trainer = fit(Job(ours=True), FAMILIES["llama"].build(), max_steps=1)
    weight = trainer.model.lm_head.weight
    torch.manual_seed(rank())
    drawn = weight.data[100:200].normal_()
    torch.testing.assert_close(gathered(drawn), gathered(weight)[100:200])

    before = gathered(weight)
    refusals = {
        "w.data = w.data.double()": "load it again",
        "w.data = torch.zeros(3, 3)": "load it again",
        "w[5].data = torch.zeros(w.shape[1])": r"Use `weight.data\[i\] = value`",
        "w.data[5].unsqueeze_(0)": "Use a view",
    }
    for edit, remedy in refusals.items():
        with pytest.raises(ValueError, match=remedy):
            exec(edit, {"w": weight, "torch": torch})
    assert gathered(weight).equal(before)
