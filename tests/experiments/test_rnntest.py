import numpy as np
import pytest

import jaxcov
from experiments import rnntest
from experiments.papers.driver import estimate
from experiments.papers.rnntest_retraining import augmented
from jaxcov.jobs.sweep.results import Result
from tests.experiments.reading import means


@pytest.mark.integration
def test_smoke(assets, tmp_path, monkeypatch):
    argv = ["--scale=smoke", f"--out={tmp_path}"]
    assert rnntest.main(argv) == 0
    found = {key[-2:]: value for key, value in means(tmp_path / "objectives.csv").items()}
    assert 48 < found["evaluations", "ours"] <= found["evaluations", "baseline"] <= 2 * 48
    assert found["rise in perplexity", "ours"] > 0
    assert ("WER", "ours") not in found

    after = means(tmp_path / "retraining.csv")
    tests, control = (after[row, "test perplexity", "ours"] for row in ("tests", "their seeds (control)"))
    assert 0 < after["tests", "tests", "ours"] <= 48
    assert 1 < tests != control < 200  # the vocabulary's size
    assert after["tests", "change against the control", "ours"] == pytest.approx(tests / control - 1)
    for folder in (tmp_path / "sweeps/retraining/runs").iterdir():
        assert jaxcov.load_run(folder).summary["settings"]["split"] == "train"

    page = (tmp_path / "tables.md").read_bytes()
    monkeypatch.setattr(jaxcov, "train", None)  # a rerun trains nothing
    assert rnntest.main(argv) == 0
    assert (tmp_path / "tables.md").read_bytes() == page


def test_a_test_takes_the_place_of_its_seeds_copy():
    x, y = np.int32([[1, 2], [3, 4], [5, 6]]), np.int32([[2, 3], [4, 5], [6, 7]])
    found = {"seed_row": np.array([1]), "x": np.int32([[3, 9]])}
    run, training = jaxcov.Run({"seeds": 2, "findings": 1}, None, [found]), jaxcov.Dataset(x, y)
    tests, control = augmented(training, run), augmented(training, run, control=True)
    assert tests.x.tolist() == [*x.tolist(), [1, 2], [3, 9]]
    assert control.x.tolist() == [*x.tolist(), [1, 2], [3, 4]]
    assert tests.y.tolist() == control.y.tolist() == [*y.tolist(), [2, 3], [4, 5]]


@pytest.mark.parametrize(("evaluations", "steps"), [(10, 1), (20, 1), (21, 2), (150, 14)])
def test_the_baseline_may_spend_as_many_evaluations(evaluations, steps):
    point = Result({}, [], {"evaluations": estimate([evaluations]), "seeds": estimate([10])})
    assert rnntest.equal_steps(point) == steps
