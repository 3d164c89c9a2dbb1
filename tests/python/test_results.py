"""Results in a notebook, as frames, and in a user's own tests."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxcov
from tests.toys import threshold_model

X = np.linspace(0, 1, 40, dtype=np.float32).reshape(20, 2)
MODEL, Y = threshold_model([1, 1], 1), (X.sum(axis=1) > 1).astype(int)
MARKUP = "<script>alert(1)</script>"


def make_run(*parts, **entries):
    summary = {"method": "bim", "stopped": "finished", "seeds": 9, "coverage": []}
    return jaxcov.Run(summary | {"findings": sum(len(part["x"]) for part in parts)} | entries, None, parts)


def make_part(got, **more):
    rows = np.arange(len(got))
    return {"x": X[rows], "seed_row": rows, "expected": 0 * rows, "got": np.array(got), **more}


def test_a_frame_has_a_row_for_each_finding_and_no_input():
    run = make_run(make_part([[1], [2]]), make_part([[3]]))
    assert run.to_frame().to_dict("list") == {"seed_row": [0, 1, 0], "expected": [0, 0, 0], "got": [1, 2, 3]}
    assert repr(run) == "<Run of bim: 3 findings from 9 seeds, finished>"


def test_each_model_has_a_column_whose_cells_may_be_arrays():
    frame = make_run(make_part(got := np.arange(12).reshape(2, 2, 3))).to_frame()
    np.testing.assert_array_equal(np.stack(frame["got_1"]), got[:, 1])


def test_a_run_without_findings_still_shows():
    for run in (make_run(), make_run(make_part(np.zeros((0, 1))))):
        assert run.to_frame()["seed_row"].tolist() == [] and "0 findings" in run._repr_html_()
        assert run.verdict == "No gate was set"


def test_users_text_stays_text():
    gate = {"flag": "min_coverage", "of": MARKUP, "limit": 0.5, "value": 0.25, "passed": False}
    coverage = {"model": 0, "criterion": MARKUP, "covered": 1, "total": 4, "value": 0.25}
    part = make_part([[1]], **{MARKUP: np.array([MARKUP])})
    page = make_run(part, method=MARKUP, gates=[gate], coverage=[coverage])._repr_html_()
    assert "<script" not in page and page.count("&lt;script&gt;") == 5


@pytest.mark.integration
def test_the_documented_gate_fails_with_its_reason(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/python.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(def test_.*?)```", manual, re.DOTALL)
    assert len(code.splitlines()) == 3
    exec(code, names := {"jaxcov": jaxcov})
    (gate,) = (value for name, value in names.items() if name.startswith("test_"))
    far = np.abs(X.sum(axis=1) - 1) > 0.3
    gate(MODEL, (X[far], Y[far]), tmp_path / "robust")
    near = np.r_[X[far], [[0.499, 0.499]]], np.r_[Y[far], 0]
    with pytest.raises(AssertionError, match="FAILED max_failing_seeds=0: 1 failing seeds of 15 tried"):
        gate(MODEL, near, tmp_path / "fragile")
    run = jaxcov.load_run(tmp_path / "fragile")
    assert set(run.to_frame()["seed_row"]) == {14} and "FAILED" in repr(run) and "<table" in run._repr_html_()


@pytest.mark.integration
def test_the_frames_of_other_jobs_agree_with_their_files(tmp_path):
    measured = jaxcov.measure(
        MODEL, X, "nc_raw:t=9", labels=Y, layers="d0", min_coverage=0.5, out=tmp_path / "m"
    )
    assert (
        measured.verdict == "FAILED min_coverage=0.5: nc_raw:t=9 is 0.00%"
        and "100.00%" in measured._repr_html_()
    )
    assert measured.to_frame().to_numpy().tolist() == [["nc_raw:t=9", 0, 2, 0.0]]
    pd.testing.assert_frame_equal(jaxcov.load_run(tmp_path / "m").to_frame(), measured.to_frame())

    run = jaxcov.mutate(MODEL, X, Y, operators="gf", ratio=1, mutants=3, out=tmp_path / "mutants")
    columns = ["name", "change", "accuracy"]
    listed = pd.read_csv(tmp_path / "mutants/mutants.csv")
    pd.testing.assert_frame_equal(run.to_frame()[columns], listed[columns], check_dtype=False)
    assert "gf-2" in run._repr_html_()

    base = {"model": MODEL, "data": X, "method": "fgsm"}
    sweep = jaxcov.sweep(base, {"size": {MARKUP: {"linf": 0.1}}}, out=tmp_path / "sweep")
    for each_run, file, column in [(False, "results.csv", "mean"), (True, "runs.csv", "value")]:
        np.testing.assert_allclose(
            sweep.to_frame(each_run=each_run)[column], pd.read_csv(sweep.path / file)[column]
        )
    assert "failing_seeds" in sweep._repr_html_() and "<script" not in sweep._repr_html_()
