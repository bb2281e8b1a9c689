"""The bins of a report, its table and its picture."""

import pytest
import torch

from hf_cp_trainer.evaluation.needle import Cell
from hf_cp_trainer.evaluation.positions import PositionLosses
from hf_cp_trainer.evaluation.results import Report, Result
from hf_cp_trainer.evaluation.table import as_text


def result(name, limit, losses):
    sums = PositionLosses()
    for position, loss in losses:
        sums.add(torch.tensor([position]), torch.tensor([loss], dtype=torch.float64), torch.tensor([1]))
    return Result(name, limit, None, sums, [Cell(length, 0.5, 4, 3, 24, 0.25) for length in (16, 64)])


REPORT = Report([result("a$_x^$", 16, [(1, 1), (15, 2), (15, 6), (40, 7)]), result("_b", 32, [(16, 5)])], max_bins=4)


def test_models_share_their_bins_and_the_mean_is_over_tokens():
    values = REPORT.to_json()
    assert (values["loss"], values["tokens"], values["needle"]["accuracy"]) == (4, 4, 0.75)
    assert [tuple(each.values()) for each in values["bins"]] == [(0, 16, 3, 3), (32, 41, 1, 7)]
    assert [tuple(each.values()) for each in values["compare"]["bins"]] == [(16, 32, 1, 5)]


def test_the_table_has_both_models():
    lines = [" ".join(line.split()) for line in as_text(REPORT).splitlines()]
    assert {"0 - 15 3 3.0000 0 -", "16 - 31 0 - 1 5.0000", "All 4 4.0000 1 5.0000", "64 3/4 0.25"} <= set(lines)


def test_the_picture_has_the_names_as_text_and_the_limits(tmp_path):
    plot = pytest.importorskip("hf_cp_trainer.evaluation.plot", exc_type=ImportError)
    plot.save(REPORT, tmp_path / "a.svg")
    drawn = (tmp_path / "a.svg").read_text()
    for text in (">a$_x^$, up to 16 tokens", ">_b, up to 32 tokens", ">limit 16<", ">limit 32<", "dashed: limit 32<"):
        assert text in drawn


@pytest.mark.parametrize(("name", "message"), [("a", "ends in"), ("no/a.png", "no folder"), ("b.png", "is a folder")])
def test_a_bad_file_is_refused(tmp_path, name, message):
    plot = pytest.importorskip("hf_cp_trainer.evaluation.plot", exc_type=ImportError)
    (tmp_path / "b.png").mkdir()
    with pytest.raises(ValueError, match=message):
        plot.check_file(tmp_path / name)
