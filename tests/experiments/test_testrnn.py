import pytest

import jaxcov
from experiments import testrnn
from experiments.papers.recurrent_subjects import TESTRNN
from tests.experiments.reading import means


@pytest.mark.integration
def test_smoke(assets, tmp_path):
    assert testrnn.main(["--scale=smoke", f"--out={tmp_path}"]) == 0
    generation, gains, log = (
        {key[-2:]: value for key, value in means(tmp_path / f"{name}.csv").items()} for name in testrnn.TABLES
    )
    for folder in (tmp_path / "sweeps" / TESTRNN / "runs").iterdir():
        run = jaxcov.load_run(folder).summary
        whose = {"targeted": "ours", "random": "baseline"}[run["settings"]["generation"]]
        assert run["evaluations"] == 252
        assert [generation[name, whose] for name in ("BC", "SC", "TC")] == [
            c["value"] for c in run["coverage"]
        ]
        assert generation["adversary rate", whose] == (run["findings"] + run["duplicates"]) / 252
    for name in ("BC", "SC", "TC", "adversary rate"):
        assert gains[name, "ours"] == pytest.approx(generation[name, "ours"] - generation[name, "baseline"])

    # CC and GC have a condition for each of 28 steps, and SQ one for each of 2 × 2⁵ words.
    for name, conditions in {"CC": 28, "GC": 28, "SQ": 64}.items():
        met = log[name, "ours"] * conditions
        assert 0 < met == pytest.approx(round(met))
    assert log["adversary rate", "ours"] > 0  # none would be, with the radius in the wrong units
