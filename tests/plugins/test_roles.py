"""Each role's plug-ins, judged in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcov
from jaxcov.search import hashing
from tests.plugins import own_parts as own
from tests.plugins.own_parts import IMAGES
from tests.toys import dense_model

MODEL = own.make_model()
SMALL = {"evaluations": 400, "batch_size": 40, "shards": 1}
HIDDEN = {"layers": "d0"}


def search(method, tmp_path, models=MODEL, data=IMAGES, **settings):
    """Returns the findings and their seeds, once the run has replayed and has a report."""
    run = jaxcov.generate(method, models, data, out=tmp_path / "run", **SMALL | settings)
    assert run.summary["findings"] and jaxcov.replay(run.path).ok
    return run, data[run.findings["seed_row"]], run.findings["x"]


def is_rolled(seed, x):
    return any((np.roll(seed, shift, axis=1) == x).all() for shift in range(-4, 5))


def test_criteria_count_what_their_formulas_say():
    def beyond(values, low, high):
        return jnp.stack([values < low, values > high], axis=2)

    def pairs(values):
        return values[:, :-1] > values[:, 1:] + 2

    a, training = own.hidden(IMAGES[:9]), own.hidden(IMAGES[9:])
    criteria = [own.bright, "bright:t=2", own.Winners, own.Winners(k=2), beyond, pairs]
    results = jaxcov.measure(MODEL, IMAGES[:9], criteria, profile=IMAGES[9:], **HIDDEN)
    assert {each.criterion: (each.covered, each.total) for each in results} == {
        "bright": ((a > 0.5).any(axis=0).sum(), 12),
        "bright:t=2": ((a > 2).any(axis=0).sum(), 12),
        "winners": (len(np.unique(a.argmax(axis=1))), 12),
        "winners:k=2": (len(np.unique(a.argsort(axis=1)[:, -2:])), 12),
        "beyond": ((a.min(0) < training.min(0)).sum() + (a.max(0) > training.max(0)).sum(), 24),
        "pairs": ((a[:, :-1] > a[:, 1:] + 2).any(axis=0).sum(), 11),
    }


def test_a_criterion_a_mutation_and_an_oracle_in_one_fuzzer(tmp_path):
    run, seeds, x = search(
        "deephunter", tmp_path, criterion=own.bright, mutations=[own.roll], oracle=own.drifts
    )
    assert run.summary["evaluations"] == 400 and all(map(is_rolled, seeds, x))
    assert (np.abs(own.outputs(x) - own.outputs(seeds)).max(axis=1) > 0.2).all()
    assert (
        own.logits(x).argmax(axis=1) == own.logits(seeds).argmax(axis=1)
    ).any()  # unlike the usual oracle's
    assert set(run.findings["mutation"]) == {"roll"} and set(run.findings["kind"]) == {"drifts"}
    assert [each["name"] for each in run.summary["plugins"]] == ["bright", "roll", "drifts"]
    assert "The oracle drifts" in jaxcov.report(run, baseline="none").read_text(encoding="utf-8")
    # A successor is held to its own outputs for the seeds, which here hardly move.
    assert jaxcov.replay(run, models=[own.make_model(own.KERNELS[1] / 100)]).failing == []


def test_a_repeatable_mutation_stays_within_the_rule_beside_a_built_in_one(tmp_path):
    run, seeds, x = search(
        "deephunter", tmp_path, mutations=[own.Speckle(30.0), "brightness"], scheduler=own.rare
    )
    assert np.abs(x.astype(int) - seeds).max() < 0.2 * 255
    assert {name.partition(":")[0] for name in run.findings["mutation"]} == {"speckle", "brightness"}


def test_a_mutation_of_a_table_keeps_the_other_columns_exactly(tmp_path):
    rng = np.random.default_rng(0)
    table = np.c_[rng.normal(size=(40, 2)), 1e9 + rng.random(40)]
    model = dense_model(([[1, -1], [-1, 1], [0, 0]], np.zeros(2), "softmax"))

    def exchange(key, x):
        return x[jnp.array([1, 0, 2])]

    _, seeds, x = search("deephunter", tmp_path, model, table, mutations=exchange, task="classes")
    assert (x[:, 2] == seeds[:, 2]).all() and ((x[:, 0] > x[:, 1]) != (seeds[:, 0] > seeds[:, 1])).all()
    inside = (
        (seeds[:, ::-1][:, 1:] > table[:, :2].min(0)) & (seeds[:, ::-1][:, 1:] < table[:, :2].max(0))
    ).all(1)
    np.testing.assert_allclose(x[inside, :2], seeds[inside, 1::-1], atol=1e-6)


@pytest.mark.integration
def test_an_audit_with_a_mutation_and_an_oracle(tmp_path):
    run = jaxcov.audit(MODEL, IMAGES, mutations=[own.roll], oracle=own.Wakes, out=tmp_path / "run", **SMALL)
    seeds, x, custom = IMAGES[run.findings["seed_row"]], run.findings["x"], run.findings["family"] == "custom"
    assert custom.any() and all(map(is_rolled, seeds[custom], x[custom]))
    assert (own.hidden(x)[:, 0] - own.hidden(seeds)[:, 0] > 0.5).all() and jaxcov.replay(run).ok
    assert "roll" in (run.path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "constraint", [own.top_rows, pytest.param(own.Darken, marks=pytest.mark.integration)]
)
def test_constraints(constraint, tmp_path):
    last = own.KERNELS[1] + np.random.default_rng(1).normal(size=(12, 4)) / 5
    _, seeds, x = search(
        "deepxplore", tmp_path, [MODEL, own.make_model(last)], constraint=constraint, step=60, linf=255
    )
    assert (x <= seeds).all() if constraint is own.Darken else (x[:, 2:] == seeds[:, 2:]).all()
    assert (own.logits(x).argmax(axis=1) != own.logits(x, last).argmax(axis=1)).all()


@pytest.mark.integration
def test_a_scheduler_chooses_the_parents(tmp_path):
    run, _, _ = search("deephunter", tmp_path, scheduler=own.Oldest, mutations="rotation")
    assert set(run.findings["seed_row"]) == {0}


def test_operators_make_mutants_that_load_again(tmp_path):
    run = jaxcov.mutate(MODEL, IMAGES, operators=[own.prune, own.ShiftBias], mutants=2, out=tmp_path / "run")
    names = ["prune-0", "prune-1", "shift_bias-0", "shift_bias-1"]
    assert run.mutants["name"].tolist() == names
    for name, errors in zip(names, run.mutants["errors"], strict=True):
        w = jaxcov.load_mutant(tmp_path / "run", name).params
        scores = (
            np.maximum(IMAGES.reshape(-1, 64) / 255 @ w["d0"]["kernel"], 0) @ w["d1"]["kernel"]
            + w["d1"]["bias"]
        )
        assert errors.sum() == (scores.argmax(axis=1) != own.logits(IMAGES).argmax(axis=1)).sum()
    assert w["d1"]["bias"].tolist() == [0, 1, 0, 0]


def test_a_task_decides_what_fails(tmp_path):
    _, seeds, x = search("bim", tmp_path, task=own.top2, linf=40)
    assert (own.logits(x).argsort(axis=1)[:, -2:] != own.logits(seeds).argmax(axis=1)[:, None]).all()


@pytest.mark.integration
def test_a_task_class_in_auto(tmp_path):
    _, seeds, x = search(
        "auto", tmp_path, own.make_model(head="linear"), task=own.Falls, linf=8, changes="gradient"
    )
    assert ((own.logits(seeds) - own.logits(x)).max(axis=1) > 0.5).all()


@pytest.mark.integration
def test_methods(tmp_path):
    run, seeds, x = search(own.rolling, tmp_path / "a", level=1.5)
    assert all(map(is_rolled, seeds, x)) and run.summary["evaluations"] == 400
    assert (run.summary["method"], run.summary["settings"]["level"]) == ("rolling", 1.5)
    assert run.summary["coverage"][0]["criterion"] == "bright:t=1.5"
    _, seeds, x = search(own.Steps, tmp_path / "b")
    assert np.abs(x.astype(int) - seeds).max() <= 16
    assert (own.logits(x).argmax(axis=1) != own.logits(seeds).argmax(axis=1)).all()


def test_the_keys_of_mutations_draw_well():
    def draw(key):
        first, second = jax.random.split(key)
        return jnp.stack([jax.random.normal(each) for each in (first, second, jax.random.fold_in(key, 0))])

    keys = hashing.bits(np.uint32(1), (20_000,))
    values = np.asarray(jax.vmap(lambda key: hashing.call_with_key(draw, key))(keys))
    np.testing.assert_allclose(np.cov(values.T), np.eye(3), atol=0.04)
    counts = jax.vmap(lambda key: hashing.call_with_key(lambda own: jax.random.poisson(own, 3.0), key))(keys)
    assert abs(values.mean()) < 0.02 and abs(counts.mean() - 3) < 0.05
