"""DeepHunter's and DeepKernel's drivers at the smallest scale."""

import pytest

from experiments import deephunter, deepkernel
from tests.experiments import reading

pytestmark = pytest.mark.integration


def means(path, measure, whose="ours"):
    return [mean for key, mean in reading.means(path).items() if key[-2:] == (measure, whose)]


def test_deephunter(assets, tmp_path):
    assert deephunter.main([f"--out={tmp_path}", "--scale=smoke"]) == 0
    assert all(
        0 < seeds <= 50
        for whose in ("ours", "baseline")
        for seeds in means(tmp_path / "fuzzing.csv", "failing seeds", whose)
    )
    (low,), (high,) = (means(tmp_path / "neurons.csv", f"NC at t = {t}") for t in (0, 0.75))
    assert low > high > 0
    alone, with_attack = means(tmp_path / "adversarial.csv", "kmnc:k=1000")
    assert alone < with_attack
    assert (tmp_path / "tables.md").read_text().count("\n## ") == len(list(tmp_path.glob("*.tex"))) == 4


def test_deepkernel(assets, tmp_path, capsys):
    assert deepkernel.main([f"--out={tmp_path}", "--scale=smoke"]) == 0
    assert means(tmp_path / "reduction.csv", "made") == [40, 40]
    assert means(tmp_path / "reduction.csv", "removed")[1] >= 0.8
    assert len(means(tmp_path / "effectiveness.csv", "mean error in score", "baseline")) == 3
    assert deepkernel.main([f"--out={tmp_path}", "--tables=speed"]) == 2
    assert "unknown table 'speed'" in capsys.readouterr().err
