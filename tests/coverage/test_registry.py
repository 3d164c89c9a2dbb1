"""What every criterion must do."""

import functools
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxcov
from jaxcov.backends.compiling import on_device
from jaxcov.core.buffers import join_rows, take_rows
from jaxcov.coverage.passes import read_activations
from jaxcov.coverage.registry import NEURAL as CRITERIA
from jaxcov.coverage.registry import manual_table, parse_criterion, usage
from jaxcov.coverage.tracker import SuiteCoverage
from jaxcov.planning.inputs import load_inputs
from jaxcov.planning.profiling import bound_criteria, fitted
from tests.toys import dense_model

RNG = np.random.default_rng(0)
MODEL = dense_model(
    (RNG.normal(size=(6, 12)), RNG.normal(size=12) - 2, "relu"),
    (RNG.normal(size=(12, 7)) / 3, np.zeros(7), "tanh"),
    (RNG.normal(size=(7, 3)), np.zeros(3), "linear"),
)
TRAIN, TEST = np.float32(RNG.normal(size=(80, 6))), np.float32(RNG.normal(size=(40, 6)) * 1.5)
EVERY = np.ones(len(TEST), bool)
UNORDERED = [name for name, kind in CRITERIA.items() if not kind.ordered]


@functools.cache
def prepared():
    inputs = load_inputs([MODEL], TEST, None, {"task": "classes"})
    criteria = fitted(bound_criteria(CRITERIA, inputs.subjects[0]), jaxcov.profile(MODEL, TRAIN))
    needs = SuiteCoverage(criteria).needs
    stretches = read_activations(inputs.subjects[0], inputs.inferred.domain, inputs.data, needs)
    return on_device(criteria), join_rows(activations for _, activations in stretches)


@jax.jit
def feed(criterion, state, reading, counts):
    return criterion.update(state, criterion.observe(reading), counts)


def covered(criterion, state):
    return criterion.value(state).covered


@pytest.fixture
def case(name):
    criteria, reading = prepared()
    return criteria[name], on_device(criteria[name].init()), reading


@pytest.mark.parametrize("name", CRITERIA)
def test_rows_that_do_not_count_change_nothing(case):
    criterion, empty, reading = case
    counts = np.arange(len(TEST)) % 3 > 0
    spoilt = {key: np.where(counts[:, None], part, np.nan) for key, part in reading.items() if part.ndim > 1}
    (state, new), (same, _) = (feed(criterion, empty, r, counts) for r in (reading, reading | spoilt))
    assert covered(criterion, state) == covered(criterion, same) > 0
    assert new.any() and not new[~counts].any()
    assert covered(criterion, feed(criterion, empty, reading, ~EVERY)[0]) == covered(criterion, empty) == 0
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, empty)


@pytest.mark.parametrize("name", [n for n, kind in CRITERIA.items() if kind.monotone and kind().group == 1])
def test_a_batch_is_a_loop_over_its_rows(case):
    criterion, state, reading = case
    whole, new = feed(criterion, state, reading, EVERY)
    for row, only in enumerate(np.eye(len(TEST), dtype=bool)):
        before, (state, _) = covered(criterion, state), feed(criterion, state, reading, only)
        assert np.sign(covered(criterion, state) - before) == new[row]
    assert criterion.value(state) == criterion.value(whole)
    assert not feed(criterion, whole, reading, EVERY)[1].any()


@pytest.mark.parametrize("name", UNORDERED)
def test_order_and_merging_change_nothing(case):
    criterion, empty, reading = case
    whole, first = covered(criterion, feed(criterion, empty, reading, EVERY)[0]), np.arange(len(TEST)) < 13
    shuffled = take_rows(reading, np.random.default_rng(1).permutation(len(TEST)))
    halves = (feed(criterion, empty, shuffled, counts)[0] for counts in (first, ~first))
    assert covered(criterion, criterion.merge(*halves)) == pytest.approx(whole, rel=1e-5)


@pytest.mark.parametrize("name", CRITERIA)
def test_each_lowers_for_accelerators(case):
    assert jax.export.export(feed, platforms=["cuda", "tpu"])(*case, EVERY).out_avals[-1].shape == EVERY.shape


def test_together_they_give_what_each_gives_alone_and_layers_add_up():
    (criteria, reading), results = prepared(), jaxcov.measure(MODEL, TEST, list(CRITERIA), profile=TRAIN)
    for name, criterion in criteria.items():
        alone = covered(criterion, feed(criterion, on_device(criterion.init()), reading, EVERY)[0])
        result = results[name]
        assert result.covered == pytest.approx(alone, rel=1e-5), name
        if result.layers:
            assert sum(part for part, _ in result.layers.values()) == pytest.approx(result.covered)
            assert sum(total or 0 for _, total in result.layers.values()) == (result.total or 0)


def test_dead_layers_give_finite_results():
    dead = dense_model((np.zeros((6, 4)), -np.ones(4), "relu"), (np.ones((4, 3)), np.arange(3), "softmax"))
    results = jaxcov.measure(dead, TEST, [name for name in CRITERIA if name != "dsc"], profile=TRAIN)
    assert np.isfinite([result.value for result in results]).all()
    assert [results[name].covered for name in ("kmnc", "nbc", "tknp", "cluster")] == [0, 0, 1, 1]


def test_the_help_and_the_manual_list_every_criterion(cli):
    assert manual_table(CRITERIA) in (Path(__file__).parents[2] / "docs/coverage.md").read_text()
    for command in ("coverage", "prioritize", "generate"):
        text = cli(command, "--help")[1]
        assert all(usage(name) in text for name in CRITERIA)
    assert all(type(parse_criterion(usage(name))) is kind for name, kind in CRITERIA.items())


def test_no_two_kinds_of_criterion_share_a_kernel():
    structures = [jax.tree.structure(criterion) for criterion in prepared()[0].values()]
    assert all(structures.count(structure) == 1 for structure in structures)
    top, bottom = (jaxcov.measure(MODEL, TEST, name)[0].covered for name in ("tknc_graded", "bknc_graded"))
    together = jaxcov.measure(MODEL, TEST, ["tknc_graded", "bknc_graded"])
    assert [result.covered for result in together] == [top, bottom] and top != bottom
