"""A run ends soon after a signal or its time, however long its model takes."""

import functools
import signal
import time

import numpy as np
import pytest

import jaxcov
from jaxcov.backends import fuzzing, loops
from jaxcov.data.dataset import evenly_spaced
from jaxcov.jobs import generate
from jaxcov.planning import sampling
from jaxcov.search.auto.engine import AutoEngine
from jaxcov.search.fuzz import driver as fuzz_driver
from jaxcov.search.gradient import driver as gradient
from jaxcov.search.gradient.engine import GradientEngine
from jaxcov.search.judging import Judge
from tests.runs.crashing import SEARCHES, assert_same, tiny_case
from tests.tiers import in_tiers

MODEL, X = tiny_case(100)


def record_calls(monkeypatch, owner, name, interrupt_at=None):
    """Returns a list that gets the arguments of each call. It presses Ctrl-C at the call of that number."""
    usual, calls = getattr(owner, name), []

    def recorded(*arguments, **keywords):
        calls.append(arguments)
        if len(calls) == interrupt_at:
            signal.raise_signal(signal.SIGINT)
        return usual(*arguments, **keywords)

    monkeypatch.setattr(owner, name, recorded)
    return calls


def search(out=None, **settings):
    return jaxcov.generate(models=MODEL, data=X, out=out, **settings)


def check_resuming(folder, settings):
    search(folder / "broken", resume=True, **settings)
    search(folder / "unbroken", **settings)
    assert_same(folder / "broken", folder / "unbroken")


def test_a_burst_ends_with_the_step_under_way(monkeypatch):
    compile_loop = loops.HostLoop.compile

    def compile_slow_loop(loop):
        compile_loop(loop)
        if isinstance(loop.engine, GradientEngine) and not isinstance(loop._advance, functools.partial):
            assert loop.engine.period > 4
            loop._advance = functools.partial(advance_slowly, loop, loop._advance)

    def advance_slowly(loop, advance, *arguments):
        assert loop._halt.wait(60)  # so no step ends before the time is up
        return advance(*arguments)

    monkeypatch.setattr(loops.HostLoop, "compile", compile_slow_loop)
    summary = search(method="bim", linf=1, steps=100, seconds=0.3).summary
    assert summary["stopped"] == "seconds" and summary["evaluations"] == summary["seeds"] > 0


def slow_down_fuzzer(monkeypatch, interrupt_at=None):
    """Makes each exchange of a fuzzer's run last as long as a call of the loop may, and records them."""
    run, take_turn, calls = fuzz_driver.FuzzDriver.run, loops.HostLoop._take_turn, []

    def slow_turn(loop, shard):
        calls.append(time.sleep(loops._HOST_CALL_SECONDS))
        if len(calls) == interrupt_at:
            signal.raise_signal(signal.SIGINT)
        return take_turn(loop, shard)

    def slow_run(*arguments):
        monkeypatch.setattr(loops.HostLoop, "_take_turn", slow_turn)
        return run(*arguments)

    monkeypatch.setattr(fuzz_driver.FuzzDriver, "run", slow_run)
    return calls


def test_a_fuzzer_stops_among_its_seeds_and_resumes_there(monkeypatch, tmp_path):
    settings = SEARCHES["fuzz"] | {"evaluations": 200}
    with monkeypatch.context() as patch:
        calls = slow_down_fuzzer(patch, interrupt_at=6)
        run = search(tmp_path / "broken", **settings)
    assert (run.summary["stopped"], len(calls)) == ("interrupted", 6)
    assert 0 < run.summary["seeds"] < len(X) and run.cut_short
    check_resuming(tmp_path, settings)


@pytest.mark.integration
def test_a_fuzzer_finds_the_same_if_a_heavy_model_takes_its_batches_in_pieces(monkeypatch):
    settings = SEARCHES["fuzz"] | {"evaluations": 200, "labels": np.zeros(len(X), int), "min_accuracy": 0}
    whole = search(rows="0:98", **settings)
    monkeypatch.setattr(fuzz_driver, "estimate_work", lambda *_: fuzzing._PIECE_WORK // 6)
    runs = record_calls(monkeypatch, fuzz_driver.FuzzDriver, "run")
    parted = search(rows="0:98", **settings)
    assert runs[0][0].engine.piece_size == 5 and whole.summary["findings"]
    np.testing.assert_equal(parted.findings, whole.findings)
    for name in ("coverage", "seeds", "already_failing", "models"):
        assert parted.summary[name] == whole.summary[name]


@pytest.mark.integration
def test_shrinking_gives_way_to_a_signal_and_is_made_up_for_on_resuming(monkeypatch, tmp_path):
    settings = SEARCHES["auto"] | {"evaluations": 1500, "changes": "gradient", "gradient_linf": 20}
    monkeypatch.setattr(generate, "_GRACE_SECONDS", -1)
    take_turn = loops.HostLoop._take_turn

    def interrupt_once_a_failure_waits(loop, shard):
        flags = take_turn(loop, shard)
        if isinstance(loop.engine, AutoEngine) and 1 in np.array(loop.shared.table.stage):
            signal.raise_signal(signal.SIGINT)
            patch.setattr(loops.HostLoop, "_take_turn", take_turn)
        return flags

    with monkeypatch.context() as patch:
        patch.setattr(loops.HostLoop, "_take_turn", interrupt_once_a_failure_waits)
        patch.setattr(loops, "_HOST_CALL_SECONDS", 0)
        run = search(tmp_path / "broken", **settings)
    assert run.summary["stopped"] == "interrupted" and jaxcov.replay(run).ok
    assert set(run.findings["distance"]) == {20}
    check_resuming(tmp_path, settings)
    assert np.median(jaxcov.load_run(tmp_path / "broken").findings["distance"]) < 20


def test_a_fuzzer_whose_time_ends_among_its_seeds_is_cut_short(monkeypatch):
    slow_down_fuzzer(monkeypatch)
    run = search(**SEARCHES["fuzz"], seconds=0.01)
    assert (run.summary["stopped"], run.summary["evaluations"], run.cut_short) == ("seconds", 0, True)


@pytest.mark.parametrize(("seconds", "checked"), in_tiers([(None, 100), (1, 20), (600, 75)]))
def test_a_timed_search_checks_a_heavy_model_on_fewer_rows(monkeypatch, seconds, checked):
    for module in (sampling, gradient):
        monkeypatch.setattr(module, "estimate_work", lambda *_: 2**40)
    calls = record_calls(monkeypatch, Judge, "judge_seeds")
    labels = np.zeros(len(X), int)
    run = search(method="fgsm", labels=labels, min_accuracy=0, seconds=seconds, evaluations=10)
    assert len(calls[0][1]) == checked and run.summary["settings"]["round_size"] < 256


@pytest.mark.integration
def test_a_timed_audit_of_a_heavy_model_says_which_rows_its_coverage_counts(monkeypatch, tmp_path):
    monkeypatch.setattr(sampling, "estimate_work", lambda *_: 2**40)
    quick = {"changes": "gradient", "criterion": "nc:t=0.9", "evaluations": 50, "seconds": 60}
    sample, whole = (jaxcov.measure(MODEL, x, "nc:t=0.9")[0] for x in (X[evenly_spaced(100, 20)], X))
    assert sample.covered < whole.covered
    run = jaxcov.audit(MODEL, X, out=tmp_path, **quick | {"evaluations": 3000})
    for each in (run, jaxcov.load_run(tmp_path / "baseline")):
        assert each.summary["seed_coverage"][0]["covered"] == sample.covered
    assert "20 of the 100 rows" in (tmp_path / "report.html").read_text()
    short = jaxcov.audit(MODEL, X, out=tmp_path / "short", **quick)
    assert not short.summary["families"]["pixel"]["wandered"] and not (short.path / "baseline").exists()
    for settings in ({"survey_rows": 0}, {"min_coverage": 0.1}):
        run = search(method="auto", **quick, **settings)
        assert run.summary["seed_coverage"][0]["covered"] == whole.covered
