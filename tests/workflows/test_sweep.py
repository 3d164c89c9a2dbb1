import csv
import json
import os
import signal

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxcov
from jaxcov.cli.sweep import keywords
from jaxcov.jobs.recorder import Recorder
from jaxcov.jobs.sweep import job, tasks
from jaxcov.jobs.sweep.results import Estimate
from tests.sequence_toys import row_classifier
from tests.tiers import in_tiers
from tests.toys import echo_model, threshold_model

X = np.random.default_rng(0).uniform(size=(24, 4)).astype(np.float32)


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def folders(result):
    return [outcome.folder for point in result.points for outcome in point.outcomes]


@pytest.fixture
def base(tmp_path):
    models = [tmp_path / f"{name}.safetensors" for name in "ab"]
    for level, file in zip((1.9, 2.3), models, strict=True):
        jaxcov.save_model(threshold_model([1, 1, 1, 1], level), file)
    np.savez(tmp_path / "x.npz", x=X)
    return {"model": models, "data": tmp_path / "x.npz", "step": 0.02, "steps": 4, "round_size": 4}


@pytest.fixture
def performed(monkeypatch):
    """The folders of the runs that were begun. No picture is drawn, since that takes longer than a run."""
    begun, perform = [], tasks.perform
    monkeypatch.setattr(tasks, "perform", lambda task: begun.append(task.folder) or perform(task))
    monkeypatch.setattr(Figure, "savefig", lambda self, path, **_: path.touch())
    return begun


def alone(base, **changes):
    settings = base | changes
    return jaxcov.generate("deepxplore", settings.pop("model"), settings.pop("data"), **settings)


def test_an_interval_worked_by_hand():
    # Printed tables give t = 4.303 for 2 degrees of freedom at 95%, and 2.920 at 90%.
    assert Estimate.of([1, 2, 6], 0.95) == pytest.approx((3, 3, 7**0.5, -3.573, 9.573), abs=1e-3)
    assert Estimate.of([1, 2, 6], 0.9).ci_high == pytest.approx(3 + 2.920 * (7 / 3) ** 0.5, abs=1e-3)
    assert Estimate.of([5], 0.95) == (1, 5, None, None, None)


def test_the_tables_hold_what_single_runs_give(base, performed, tmp_path):
    base["lambda1"] = 1  # at which the seed matters
    grid, own = {"step": [0.02, 0.05]}, lambda run: {"rows": run.findings["seed_row"].sum()}
    result = jaxcov.sweep(base | {"seed": 5}, grid, repeats=3, out=tmp_path / "s", metrics=own)
    means, singles = table(tmp_path / "s/results.csv"), table(tmp_path / "s/runs.csv")
    for step in grid["step"]:
        runs = [alone(base, step=step, seed=seed) for seed in (5, 6, 7)]
        truth = np.array([run.summary["findings"] for run in runs])
        assert truth.std() > 0
        (row,) = (row for row in means if (row["step"], row["metric"]) == (str(step), "findings"))
        half = 4.302653 * truth.std(ddof=1) / 3**0.5
        assert [float(row[name]) for name in ("n", "mean", "ci_low", "ci_high")] == pytest.approx(
            [3, truth.mean(), truth.mean() - half, truth.mean() + half], abs=1e-5
        )
        rows = [row for row in singles if (row["step"], row["metric"]) == (str(step), "findings")]
        assert [(int(row["seed"]), int(row["value"])) for row in rows] == list(
            zip((5, 6, 7), truth, strict=True)
        )
        saved = jaxcov.load_run(tmp_path / "s" / rows[0]["folder"])
        np.testing.assert_array_equal(saved.findings["x"], runs[0].findings["x"])
        assert result.at(step=step).estimates["rows"].mean == pytest.approx(
            np.mean([own(r)["rows"] for r in runs])
        )
    assert jaxcov.replay(saved.path).ok


@pytest.mark.integration
def test_numbers_that_change_no_shape_compile_nothing(base, performed, tmp_path):
    compiled = []

    def listen(event, seconds, **_):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    jaxcov.sweep(base, out=tmp_path / "s")
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        other = {"other": {"step": 0.3, "linf": 0.6, "lambda2": 2, "steps": 9, "criterion": "nc:t=0.7"}}
        assert not jaxcov.sweep(base, {"all": other}, repeats=2, out=tmp_path / "s").failed
        assert len(performed) == 3 and not compiled
        jax.jit(lambda x: x + 1)(X)
        assert compiled  # so the count can tell
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_a_rerun_does_only_what_is_new(base, performed, tmp_path):
    first = folders(jaxcov.sweep(base, {"step": [0.02, 0.05]}, out=tmp_path / "s"))
    (tmp_path / "s").rename(out := tmp_path / "moved")
    grown = folders(jaxcov.sweep(base, {"steps": ["4"], "step": [0.01, "2e-2", 0.05]}, repeats=2, out=out))
    kept = [out / "runs" / folder.name for folder in first]
    assert [grown[2], grown[4]] == kept and performed[2:] == [f for f in grown if f not in kept]


@pytest.mark.parametrize("change", in_tiers(["flag", "model", "data", "labels", "memory"]))
def test_a_rerun_on_anything_else_mixes_in_no_old_run(base, performed, tmp_path, capsys, change):
    if change == "memory":
        base |= {"model": [jaxcov.load_model(file) for file in base["model"]], "data": X.copy()}
    before = folders(jaxcov.sweep(base, out=tmp_path / "s"))
    assert folders(jaxcov.sweep(base, out=tmp_path / "s")) == before == performed
    if change == "flag":
        base["steps"] = 2
    elif change == "model":
        base["model"][1].unlink()
        jaxcov.save_model(threshold_model([1, 1, 1, 1], 2.0), base["model"][1])
    elif change == "memory":
        base["data"][0, 0] = 0.5
    else:
        np.savez(base["data"], **({"x": X[::-1]} if change == "data" else {"x": X, "y": X.sum(axis=1) > 2}))
    result = jaxcov.sweep(base, out=tmp_path / "s", verbose=True)
    assert folders(result) == performed[1:] != before
    assert result.at().estimates["evaluations"].mean == alone(base).summary["evaluations"]
    assert "1 earlier run with other flags, models or data" in capsys.readouterr().out


@pytest.mark.parametrize("changed", [{"x": X[::-1]}, {"x": X, "y": X.sum(axis=1) > 2}])
def test_data_that_changes_during_a_sweep_fails_its_run(base, performed, tmp_path, monkeypatch, changed):
    with monkeypatch.context() as patch:
        patch.setattr(job._Progress, "print_opening", lambda *_: np.savez(base["data"], **changed))
        assert "has changed" in jaxcov.sweep(base, out=tmp_path / "s").at().errors[0]
    np.savez(base["data"], x=X)
    (outcome,) = jaxcov.sweep(base, out=tmp_path / "s").at().outcomes
    np.testing.assert_array_equal(outcome.run.findings["x"], alone(base).findings["x"])


@pytest.mark.parametrize(
    ("grid", "settings", "message"),
    [
        ({"stpe": [1]}, {}, "did you mean 'step'"),
        ({"step": [1, -1]}, {}, "at step=-1: step= takes a number above 0"),
        ({"step": "12"}, {}, "takes a list"),
        ({"step": []}, {}, "takes a list"),
        ({"criterion": ["nc", "nc:t=7"]}, {}, "t takes a number from 0 to 1"),
        ({"constraint": ["tabular", "ocl"]}, {}, "unknown constraint='ocl'"),
        ({"data": [X, "absent.npz"]}, {}, "no such file"),
        ({"step": [1], "size": {"big": {"step": 2}}}, {}, "both set step="),
        ({"out": ["elsewhere"]}, {}, "out= cannot be set"),
        ({"step": range(10**12)}, {}, "1,000,000,000,000 runs"),
        ({"step": range(1, 5002)}, {"repeats": 2}, "10,000 at most"),
        ({}, {"repeat": 2}, "did you mean 'repeats'"),
        ({}, {"workers": 2}, "cluster='local'"),
    ],
)
def test_mistakes_are_refused_before_any_work(base, tmp_path, grid, settings, message):
    with pytest.raises(jaxcov.InputError, match=message):
        jaxcov.sweep(base, grid, out=tmp_path / "s", **settings)
    assert not (tmp_path / "s").exists()


def test_a_folder_in_other_use_is_refused(base, performed, tmp_path):
    def again(run):
        with pytest.raises(jaxcov.InputError, match="another sweep is writing"):
            jaxcov.sweep(base, out=tmp_path / "s")
        return {"tried": 1}

    assert "tried" in jaxcov.sweep(base, out=tmp_path / "s", metrics=again).at().estimates
    with pytest.raises(jaxcov.InputError, match="holds no sweep"):
        jaxcov.sweep(base, out=tmp_path)


@pytest.mark.integration
@pytest.mark.parametrize("during", ["add", "finish"])
def test_ctrl_c_stops_the_whole_sweep(base, performed, tmp_path, monkeypatch, during):
    grid, usual, pressed = {"step": [0.01, 0.02, 0.05]}, getattr(Recorder, during), []

    def pressing(*arguments):
        if len(performed) == 2 and not pressed:
            pressed.append(os.kill(os.getpid(), signal.SIGINT))
        return usual(*arguments)

    monkeypatch.setattr(Recorder, during, pressing)
    with pytest.raises(KeyboardInterrupt):
        jaxcov.sweep(base, grid, out=tmp_path / "s")
    states = list({row["step"]: row["status"] for row in table(tmp_path / "s/runs.csv")}.values())
    assert states == ["finished", "unfinished" if during == "add" else "finished", "unfinished"]
    result = jaxcov.sweep(base, grid, out=tmp_path / "s")
    assert len(performed) == 2 + states.count("unfinished")
    np.testing.assert_array_equal(
        result.at(step=0.02).outcomes[0].run.findings["x"], alone(base).findings["x"]
    )


def test_a_run_whose_checkpoint_is_of_no_use_starts_again(base, performed, tmp_path):
    (outcome,) = jaxcov.sweep(base, out=tmp_path / "s").at().outcomes
    (outcome.folder / "summary.json").write_text(json.dumps(outcome.run.summary | {"stopped": "running"}))
    (outcome.folder / "checkpoint.npz").write_bytes(b"PK")
    (again,) = jaxcov.sweep(base, out=tmp_path / "s").at().outcomes
    np.testing.assert_array_equal(again.run.findings["x"], alone(base).findings["x"])


def test_coverage_by_hand_with_an_unfinished_folder_and_awkward_labels(tmp_path, monkeypatch):
    base = {"model": echo_model(4), "data": np.float32([[0.1, 0.3, 0.6, 0.9]]), "layers": "d0"}
    names = {"=1+1": 0.2, r"$\nope{$": 0.5, "_x\r@y": 0.8, "-0.5": 0.0}
    grid = {"@mean": {name: {"criterion": f"nc_raw:t={t}"} for name, t in names.items()}, "mean": [0, None]}
    with monkeypatch.context() as patch:
        patch.setattr(job, "write_plot", lambda *_: None)
        first = jaxcov.sweep(base, grid, command="coverage", out=tmp_path)
    (folders(first)[0] / "summary.json").unlink()
    assert not jaxcov.sweep(base, grid, command="coverage", out=tmp_path).failed
    rows = [row for row in table(tmp_path / "results.csv") if row["metric"] == "coverage"]
    assert [row["grid_mean"] for row in rows] == ["0", "default"] * 4
    assert {row["'@mean"]: float(row["mean"]) for row in rows} == {
        "'=1+1": 0.75,
        r"$\nope{$": 0.5,
        "_x @y": 0.25,
        "-0.5": 1.0,
    }
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(jaxcov.InputError, match="no random choice"):
        jaxcov.sweep(base, command="coverage", repeats=2, out=tmp_path)


@pytest.mark.integration
def test_prioritize_and_mutate(performed, tmp_path):
    model, y = echo_model(4), np.r_[1 - X[:3, :2].argmax(axis=1), X[3:, :2].argmax(axis=1)]
    base = {"model": model, "data": X, "labels": y}
    ranked = jaxcov.sweep(base, {"strategy": ["random", "gini"]}, command="prioritize", out=tmp_path / "p")
    assert (
        ranked.at(strategy="gini").estimates["apfd"].mean
        == jaxcov.prioritize(model, X, labels=y).apfd["gini"]
    )
    with pytest.raises(jaxcov.InputError, match="unknown strategy="):
        jaxcov.sweep(base, {"strategy": ["gini", "jini"]}, command="prioritize", out=tmp_path / "p")
    settings = {"operators": "gf", "mutants": 3, "max_error": 1}
    scored = jaxcov.sweep(base | settings, command="mutate", repeats=2, out=tmp_path / "m").at().outcomes[1]
    assert scored.values["aer"] == jaxcov.mutate(model, X, y, seed=1, **settings).summary["aer"]
    assert [name for name in scored.values if name.startswith("models")] == ["models.0.accuracy"]
    reused = jaxcov.sweep(base | {"reuse": scored.folder}, command="mutate", out=tmp_path / "r")
    assert reused.at().estimates["aer"].mean == scored.values["aer"]


@pytest.mark.integration
def test_detect(performed, tmp_path):
    model, x = row_classifier(classes=3), np.random.default_rng(0).random((40, 8, 8), np.float32)
    settings = {"profile": x, "k": 2, "m": 3, "references": 3, "linf": 0.3}
    base = {"model": model, "data": x, **settings}
    point = jaxcov.sweep(base, command="detect", repeats=2, out=tmp_path).at()
    truth = [jaxcov.detect(model, x, seed=seed, **settings).auroc for seed in (0, 1)]
    assert [outcome.values["auroc"] for outcome in point.outcomes] == truth and truth[0] != truth[1]
    assert not jaxcov.sweep(base, command="detect", repeats=2, out=tmp_path).failed and len(performed) == 2


@pytest.mark.integration
def test_the_command_with_a_runs_flags_and_failing_points(base, performed, cli, tmp_path, monkeypatch):
    def add(self, *arguments, usual=Recorder.add):
        if self.plan.settings["steps"] == 3 and self.plan.settings["step"] == 0.5:
            raise OSError("none left")
        return usual(self, *arguments)

    monkeypatch.setattr(Recorder, "add", add)
    scaled = [jaxcov.load_model(file, divide=by) for file, by in zip(base["model"], (1, 1.1), strict=True)]
    alone(base, model=scaled, out=tmp_path / "first")
    status, out, errors = cli(
        "sweep",
        f"--base={tmp_path / 'first/flags.txt'}",
        "--grid=steps=3,4",
        "--grid=way=long: --step=0.5 --criterion=nc:t=0.5 --criterion=nc_raw",
        "--grid=way=--step=0.02",
        f"--out={tmp_path / 's'}",
    )
    assert status == 1 and errors == "jaxcov: 1 run failed at steps=3, way=long: OSError: none left\n"
    failed = table(tmp_path / "s/results.csv")[0]
    assert (failed["n"], failed["failed"], failed["error"]) == ("0", "1", "OSError: none left")
    long, same, first = (
        json.loads((folder / "summary.json").read_text()) for folder in (*performed[2:], tmp_path / "first")
    )
    assert long["settings"]["criterion"] == ["nc:t=0.5", "nc_raw"]
    assert all(same[key] == first[key] for key in ("settings", "models", "findings", "evaluations"))
    assert "4/4 steps=4, way=--step=0.02, seed 0" in out


def test_a_combination_that_cannot_run_is_a_failed_point(base, performed, tmp_path):
    grid = {"threshold": [None, 0.5], "criterion": [None, "nc:t=0.2"]}
    result = jaxcov.sweep(base, grid, out=tmp_path / "s")
    assert [point.labels for point in result.failed] == [{"threshold": "0.5", "criterion": "nc:t=0.2"}]
    assert len(performed) == 3


def test_how_the_command_reads_a_grid(cli, tmp_path, monkeypatch):
    grids = []
    monkeypatch.setattr("jaxcov.cli.sweep.sweep", lambda base, grid, **_: grids.append(grid) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cli("sweep", '--grid=patch_size="4,6",8,', "--grid=guided=true,false", '--grid=mean="1,2,3"')
    assert grids[0] == {
        "patch_size": {
            "4,6": {"patch_size": "4,6"},
            "8": {"patch_size": "8"},
            "default": {"patch_size": None},
        },
        "guided": {"true": {"guided": True}, "false": {"guided": False}},
        "mean": {"1,2,3": {"mean": ["1", "2", "3"]}},
    }
    assert keywords("mutate", "--repeats=3", "--model=a") == {"model": ["a"], "repeats": "3"}
    for entry, message in (
        ("stpe=1", "stpe"),
        ("step", "FLAG=A,B,C"),
        ("step=1,1", "twice"),
        ("a=--x='", "quot"),
    ):
        status, _, errors = cli("sweep", f"--grid={entry}")
        assert status == 2 and message in errors
