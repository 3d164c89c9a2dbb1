import numpy as np
import pytest

import jaxcov
from experiments import deepxplore
from experiments.papers.deepxplore_domains import drawn
from experiments.papers.deepxplore_pollution import caught, pollute, ssim
from experiments.papers.deepxplore_retraining import NO_MAJORITY, majority
from tests.experiments.reading import means


@pytest.mark.integration
def test_smoke(assets, tmp_path):
    assert deepxplore.main(["--scale=smoke", f"--out={tmp_path}"]) == 0
    tables = {name: means(tmp_path / f"{name}.csv") for name in deepxplore.TABLES}
    assert "reproduced" not in (tmp_path / "tables.md").read_text(encoding="utf-8")  # on the digits

    counts = {key[2:]: value for key, value in tables["differences"].items()}
    (folder,) = (tmp_path / "sweeps/differences-mnist/runs").iterdir()
    assert counts["differences", "ours"] == len(jaxcov.load_run(folder).findings["x"]) > 0
    assert counts["as a share", "ours"] == counts["differences", "ours"] / counts["seeds", "ours"]
    assert 0 < counts["evaluations", "baseline"] <= counts["evaluations", "ours"]
    (folder,) = (tmp_path / "sweeps/differences-mnist-unguided/runs").iterdir()
    settings = jaxcov.load_run(folder).summary["settings"]
    assert (settings["lambda2"], settings["evaluations"]) == (0, counts["evaluations", "ours"])

    coverage = tables["coverage"]
    ours, random = (coverage["Digits", kind, "NC at 0", "ours"] for kind in ("DeepXplore's", "random"))
    assert coverage["Digits", "random", "DeepXplore's lead", "ours"] == pytest.approx(ours / random - 1)
    assert 0 < tables["ten_inputs"]["Digits", "MLP 1", "NC at 0.75", "ours"] < random
    assert 0 < tables["lambda2"]["1", "L1", "ours"] <= 4 * 4  # the patch
    assert 0 < tables["full_coverage"]["Digits", "MLP 1", "seeds", "ours"] <= 16

    retrained = tables["retraining"]
    starts = [
        retrained["MLP 1", kind, "accuracy", whose] - retrained["MLP 1", kind, "its change", whose]
        for kind in ("DeepXplore's", "random", "FGSM's")
        for whose in ("ours", "baseline")
    ]
    assert starts == pytest.approx([starts[0]] * 6) and starts[0] > 0.9

    found = {
        key[1:3]: value for key, value in tables["pollution"].items() if key[::3] == ("differences", "ours")
    }
    assert found["1×", "recall"] == found["1×", "precision"] > 0.5  # by chance it would be 0.23
    assert found["2×", "recall"] == pytest.approx(2 * found["2×", "precision"])


def test_a_majority_is_more_than_half():
    assert majority(np.array([[3, 3, 5], [5, 3, 3], [0, 7, 0], [1, 2, 3]])).tolist() == [3, 3, 0, NO_MAJORITY]
    assert majority(np.array([[1, 1, 2, 2], [1, 2, 2, 2]])).tolist() == [NO_MAJORITY, 2]


def test_too_few_inputs_are_refused():
    assert sorted(drawn(5, 5, 0)) == [0, 1, 2, 3, 4]
    with pytest.raises(jaxcov.InputError, match="found only 4"):
        drawn(5, 4, 0)


def test_the_last_rise_is_each_models_own():
    covered = [[1, 4], [3, 4], [3, 5]]
    summary = {
        "seeds": 5,
        "settings": {"round_size": 2},
        "coverage": [{"covered": 3, "value": 1.0}, {"covered": 5, "value": 0.5}],
        "timeline": [{"covered": c, "evaluations": 10 * n, "seconds": n} for n, c in enumerate(covered, 1)],
    }
    assert deepxplore.last_rise(summary, 0) == (1.0, 4, 20, 2)
    assert deepxplore.last_rise(summary, 1) == (0.5, 5, 30, 3)


def test_three_nines_in_ten_become_ones():
    labels = np.arange(200) % 10
    changed = (polluted := pollute(labels, 0)) != labels
    assert labels[changed].tolist() == [9] * 6 and polluted[changed].tolist() == [1] * 6


def test_ssim_follows_its_formula():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(0, 256, (n, 10, 7), np.uint8) for n in (2, 3))

    def window(p, q):
        (vp, covariance), (_, vq) = np.cov(p.ravel(), q.ravel(), bias=True)
        light = (2 * p.mean() * q.mean() + 2.55**2) / (p.mean() ** 2 + q.mean() ** 2 + 2.55**2)
        return light * (2 * covariance + 7.65**2) / (vp + vq + 7.65**2)

    expected = [[(window(p[:7], q[:7]) + window(p[3:], q[3:])) / 2 for q in b] for p in a]
    np.testing.assert_allclose(ssim(a, b), expected, atol=1e-5)
    np.testing.assert_allclose(ssim(a, a).diagonal(), 1, atol=1e-5)


def test_the_rows_most_like_a_clue_are_flagged():
    suspects = np.random.default_rng(0).integers(0, 256, (8, 7, 7), np.uint8)
    polluted = np.isin(np.arange(8), (2, 5))
    assert caught(suspects[[5, 2]], suspects, polluted) == [(1, 1, 2), (1, 0.5, 2)]
    assert caught(suspects[[5, 0]], suspects, polluted)[0] == (0.5, 0.5, 2)
    assert caught(suspects[:0], suspects, polluted) == [(0, 0, 0)] * 2
