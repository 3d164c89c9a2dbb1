import pytest

import jaxcov
from experiments import deepstellar
from experiments.papers.recurrent_pairs import gain, ratio
from experiments.papers.recurrent_subjects import STELLAR
from jaxcov.jobs.sweep.results import Outcome, Result
from tests.experiments.reading import means


@pytest.mark.integration
def test_smoke(assets, tmp_path):
    assert deepstellar.main(["--scale=smoke", f"--out={tmp_path}"]) == 0
    detection, grids, fuzzing, margins = (means(tmp_path / f"{name}.csv") for name in deepstellar.TABLES)

    (folder,) = (tmp_path / f"sweeps/detect {STELLAR}/runs").iterdir()
    candidates = jaxcov.load_run(folder).summary["candidates"]
    assert grids == {
        (c["measure"].upper(), str(c["k"]), str(c["m"]), "FGSM", "ours"): c["held_out"] for c in candidates
    }
    ((chosen, auroc),) = [(key[2], value) for key, value in detection.items() if key[3] == "AUROC"]
    measure, grid = chosen.split(" ", 1)
    assert grid == "(3, 40)"
    assert (
        auroc == grids[measure, "3", "40", "FGSM", "ours"] > 0.85 > grids[measure, "3", "2", "FGSM", "ours"]
    )

    counts = {key[2:]: value for key, value in fuzzing.items()}
    assert counts["mutants", "ours"] == counts["mutants", "baseline"] == 512
    assert all(0 < counts["BTCov", whose] < counts["BSCov", whose] < 1 for whose in ("ours", "baseline"))
    assert list(margins.values()) == [counts["failures", "ours"] / counts["failures", "baseline"]]


def point(*values):
    return Result({}, [Outcome(seed, None, None, None, {"n": n}) for seed, n in enumerate(values)], {})


def test_points_are_compared_repeat_by_repeat():
    assert gain(point(6, 20), point(2, 16), "n")[:3] == (2, 4, 0)
    assert ratio(point(6, 20), point(2, 4), "n")[:3] == (2, 4, pytest.approx(2**0.5))
    assert ratio(point(6, 20), point(2, 0), "n") is None
