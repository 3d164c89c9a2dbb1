"""Mutants that are trained, their control, and resuming a run of them."""

import contextlib
import csv
import os
import signal

import jax
import numpy as np
import pytest

import jaxcov
from jaxcov.core.errors import InputError
from jaxcov.graph import ops
from jaxcov.graph.graph import GraphBuilder
from jaxcov.mutation import retraining, running
from jaxcov.store.resuming import RunDirectory
from tests.runs.mutate.cases import blobs, plain_errors
from tests.sequence_toys import text_classifier, texts
from tests.toys import random_params


@pytest.fixture(scope="module")
def small():
    net = GraphBuilder((4,))
    net.add("fixed", ops.Standardise((4,)))
    net.add("=1+1", ops.Dense(4), activation="relu")
    net.add("out", ops.Dense(3), activation="softmax")
    params = random_params(net.graph(), np.random.default_rng(0))
    params["fixed"] = {"mean": np.full(4, 0.5, np.float32), "variance": np.full(4, 2, np.float32)}
    return jaxcov.train(jaxcov.Model(net.graph(), params), *blobs(300, 0), epochs=10, learning_rate=0.03)


RETRAIN = {"profile": blobs(130, 0), "epochs": 8, "learning_rate": 0.03, "mutants": 2, "repeats": 3}


def test_retrained_mutants_are_held_to_a_control_and_can_be_trained_again(small, tmp_path):
    (x, y), out = blobs(150, 1), tmp_path / "run"
    run = jaxcov.mutate(small, x, y, operators="gf,source", ratio=0.2, out=out, **RETRAIN)
    table, control = run.mutants, jaxcov.load_mutant(out, "control")
    right = control.logits(x).argmax(axis=1) == y
    assert right.mean() == run.summary["control_accuracies"][0] > 0.8
    np.testing.assert_equal(control.params["fixed"], small.params["fixed"])
    assert table["run_accuracies"].shape == (1 + 5 * 2 + 1 + 2 + 1, 3)
    np.testing.assert_allclose(table["run_accuracies"][1:, 0], table["accuracy"][2:])
    for name in ("dr-0", "dm-1", "np-0", "las-1"):
        row = table["name"].tolist().index(name)
        np.testing.assert_array_equal(plain_errors(out, name, x, y, right), table["errors"][row])
    with (out / "mutants.csv").open() as file:
        assert not any(cell.startswith(("=", "+", "@")) for row in csv.reader(file) for cell in row)
    again = jaxcov.mutate(small, x[:60], y[:60], reuse=out)
    np.testing.assert_array_equal(
        *(np.unpackbits(t["killed_by"][t["kept"]], axis=1)[:, :60] for t in (again.mutants, table))
    )


@pytest.mark.integration
def test_the_statistical_kill_tells_a_fault_from_noise(small):
    def killed(operator, ratio):
        settings = RETRAIN | {"operators": operator, "ratio": ratio, "forms": "local", "max_error": 1}
        return jaxcov.mutate(small, *blobs(150, 1), **settings).summary["statistical"]["killed"]

    assert (killed("le", 1), killed("df", 0.2)) == (2, 0)


@pytest.mark.integration
def test_training_together_equals_training_alone_from_the_same_weights(small, monkeypatch):
    settings = RETRAIN | {"operators": "dr,dm,las", "ratio": 0.5, "repeats": 1}
    run = jaxcov.mutate(small, *blobs(150, 1), **settings)
    names = run.mutants["name"][::2]
    together = [jaxcov.load_mutant(run, name).params for name in names]
    monkeypatch.setattr(retraining, "count_trainings_together", lambda *_: 1)
    for name, params in zip(names, together, strict=True):
        jax.tree.map(
            lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4),
            params,
            jaxcov.load_mutant(run, name).params,
        )
    # With steps too small to matter, each ends where it began.
    still = jaxcov.mutate(small, *blobs(150, 1), **settings | {"learning_rate": 1e-12, "min_accuracy": 0})
    first = [
        jaxcov.load_mutant(still, name).params["out"]["kernel"]
        for name in ["control", *still.mutants["name"]]
    ]
    assert np.ptp(first, axis=0).max() < 1e-6 < np.abs(first[0] - small.params["out"]["kernel"]).max()
    tuned = jaxcov.mutate(small, *blobs(150, 1), **settings | {"learning_rate": 1e-12, "fine_tune": True})
    assert tuned.summary["control_accuracies"] == [tuned.summary["models"][0]["accuracy"]]


@pytest.mark.integration
def test_texts_of_other_lengths_than_the_training_texts(tmp_path):
    model, x, train = text_classifier(), texts(40, 6), (texts(60, 9, seed=1), np.arange(60) % 2)
    settings = {"operators": "gf,le", "mutants": 2, "epochs": 1, "repeats": 1, "min_accuracy": 0}
    run = jaxcov.mutate(
        model, x, np.arange(40) % 2, profile=train, reduce="probe", max_error=1, out=tmp_path, **settings
    )
    accuracy = jaxcov.measure(
        jaxcov.load_mutant(tmp_path, "le-1"), x, labels=np.arange(40) % 2, min_accuracy=0
    ).accuracy
    assert accuracy == pytest.approx(run.mutants["accuracy"][-1])


@pytest.mark.integration
def test_an_interrupted_run_carries_on_and_repeats_no_finished_work(small, tmp_path, monkeypatch):
    def run(out, **more):
        settings = RETRAIN | {"operators": "gf,le,las", "ratio": 0.2, "repeats": 2, "mutants": 3}
        return jaxcov.mutate(small, *blobs(150, 1), out=tmp_path / out, **settings | more)

    unbroken, keep, states = run("unbroken"), RunDirectory.keep, [(0, 0)]

    def press_on_progress(site, state, *, now):
        ((matrix, trained),) = state()[0]["scores"]
        if (done := (len(trained), int(matrix.done.sum()))) != states[-1] and not now:
            assert done > states[-1]
            states.append(done)
            os.kill(os.getpid(), signal.SIGINT)
        keep(site, state, now=now)

    monkeypatch.setattr(RunDirectory, "keep", press_on_progress)
    monkeypatch.setattr(running, "_GROUP_SIZES", (1, 4))
    for _ in range(30):
        with contextlib.suppress(KeyboardInterrupt):
            resumed = run("broken", resume=True)
            break
        with pytest.raises(InputError, match="has not ended"):
            jaxcov.load_mutant(tmp_path / "broken", "gf-0")
    assert {(1, 0), (6, 0)} < set(states) and any(0 < scored < 9 for _, scored in states)
    np.testing.assert_equal(resumed.mutants, unbroken.mutants)
    assert run("broken", resume=True).summary == resumed.summary and not list(
        tmp_path.glob("*/checkpoint.npz")
    )
    with pytest.raises(InputError, match="was made with mutants=3"):
        run("broken", resume=True, mutants=4)
