"""The engine that scores mutants under both loops, and training as an accelerator runs it."""

import jax
import numpy as np
import pytest

import jaxcov
from jaxcov.backends import compiling, segments
from jaxcov.core.errors import InputError
from jaxcov.data.dataset import Dataset
from jaxcov.mutation.engine import MutantEngine
from jaxcov.mutation.operators.change import Change
from jaxcov.mutation.scoring import Expectation, KillMatrix, Scorer, flag_kills
from jaxcov.training import fitting
from tests.mutants.making import changes, runner_of, target_of
from tests.runs.crashing import tiny_case
from tests.sequence_toys import text_classifier, texts
from tests.several_inputs import make_data, make_model, predict
from tests.toys import dense_model

MODEL = dense_model(([[1, -1, 0.5], [0.5, 1, -1]], [0, 0, 0], "tanh"), (np.eye(3), [0, 0, 0], "softmax"))
X = np.random.default_rng(0).normal(size=(70, 2)).astype(np.float32)
Y = np.asarray(MODEL(X).argmax(axis=1))


def test_no_kill_depends_on_the_loop_the_batch_size_or_the_shards(tmp_path):
    model, x = tiny_case(50)
    settings = {"task": "classes", "operators": "gf,nai,afrm", "mutants": 6}
    usual = jaxcov.mutate(model, x, **settings)
    other = jaxcov.mutate(model, x, loop="device", batch_size=7, shards=3, out=tmp_path, **settings)
    assert usual.mutants["errors"].any()
    np.testing.assert_equal(usual.mutants, other.mutants)
    flags = set((tmp_path / "flags.txt").read_text().split())
    assert flags >= {"--loop=device", "--batch_size=7", "--shards=3", "--precision=float32"}


def test_the_device_loop_makes_no_implicit_transfer_even_for_a_tie():
    target = target_of(MODEL, X)
    made = [*changes(target, "gf", 4), Change("", {"d1": {"kernel": np.zeros((3, 3), np.float32)}})]
    runner, matrix = runner_of(target, len(X), loop="device", batch_size=16), KillMatrix.empty(5, len(X))
    with jax.transfer_guard("disallow"):
        scorer = Scorer(runner, Dataset(X), None, None)
        wrong = scorer.find_wrong(list(map(runner.model.place, made)), made.__getitem__, matrix)
    np.testing.assert_array_equal([wrong[4], matrix.close[4]], np.packbits([Y != 0, Y == Y], axis=1))


@pytest.mark.parametrize("recurrent", [False, True])
def test_the_step_exports_for_accelerators(monkeypatch, recurrent):
    for module in (compiling, segments):
        monkeypatch.setattr(module, "backend", lambda: "cuda")
    model, x = (text_classifier(), texts(8)) if recurrent else tiny_case(8)
    target, expected = target_of(model, x), Expectation(np.zeros(8, int), np.ones(8), np.zeros(8))
    made = changes(target, "gf", 3) + changes(target, "state_reset" if recurrent else "afrm", 3)
    runner = runner_of(target, 8, loop="device")
    placements = list(map(runner.model.place, made))
    ((_, _, loop),) = runner.make_loops(placements, made.__getitem__, Dataset(x), flag_kills, expected)
    leaves, structure = jax.tree.flatten((loop.engine, loop.snapshot()))
    step = jax.jit(lambda *leaves: jax.tree.leaves(MutantEngine.step(*structure.unflatten(leaves))))
    assert jax.export.export(step, platforms=["cuda", "tpu"])(*leaves).platforms == ("cuda", "tpu")


@pytest.mark.integration
def test_the_batch_size_belongs_to_the_mutants_only_if_they_are_retrained():
    plain = jaxcov.mutate(MODEL, X, Y, operators="gf", mutants=2, max_error=1, batch_size=8)
    assert jaxcov.mutate(MODEL, X, Y, reuse=plain, batch_size=16).summary["settings"]["batch_size"] == 16
    settings = {"operators": "dm", "mutants": 1, "repeats": 1, "epochs": 1, "fine_tune": True}
    retrained = jaxcov.mutate(MODEL, X, Y, profile=(X, Y), **settings)
    assert retrained.summary["settings"]["batch_size"] == 64
    with pytest.raises(InputError, match="leave out precision="):
        jaxcov.mutate(MODEL, X, Y, reuse=retrained, precision="bfloat16")


@pytest.mark.integration
def test_the_probe_and_retraining_feed_a_model_s_fixed_inputs():
    model, data = make_model(), make_data()
    y, training = predict(model, data), {"epochs": 1, "repeats": 1, "fine_tune": True}
    run = jaxcov.mutate(
        model,
        data,
        y,
        profile=(data, y),
        operators="gf,dm",
        mutants=2,
        reduce="probe",
        max_error=1,
        **training,
    )
    assert run.mutants["accuracy"][-1] == (predict(jaxcov.load_mutant(run, "dm-1"), data) == y).mean()


@pytest.mark.integration
def test_many_steps_in_one_call_learn_what_single_steps_do(monkeypatch):
    def train():
        settings = {"epochs": 2, "batch_size": 8, "schedule": "cosine", "learning_rate": 0.05}
        own = {"operators": "dm", "ratio": 0.5, "mutants": 1, "repeats": 1, "fine_tune": True}
        run = jaxcov.mutate(MODEL, X, Y, profile=(X, Y), **own, **settings)
        return jaxcov.train(MODEL, X, Y, **settings).params, jaxcov.load_mutant(run, "dm-0").params

    single, learn, counts = train(), fitting.Trainer.learn, []
    monkeypatch.setattr(fitting, "count_steps_per_call", lambda _: 4)
    monkeypatch.setattr(
        fitting.Trainer, "learn", lambda *given: counts.append(given[2].count) or learn(*given)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), single, train())
    assert [count for count in counts if count.ndim == 0] == [4, 4, 1] * 2


@pytest.mark.integration
def test_training_in_bfloat16_rounds_its_products_and_keeps_float32_weights():
    full, half = (
        jaxcov.train(MODEL, X, Y, epochs=2, optimizer="sgd", precision=name).params["d0"]["kernel"]
        for name in ("float32", "bfloat16")
    )
    assert half.dtype == np.float32 and 0 < np.abs(full - half).max() < 1e-2
