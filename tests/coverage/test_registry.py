"""What every criterion must do."""

import functools
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxcov
from jaxcov.coverage.registry import NEURAL as CRITERIA
from jaxcov.coverage.registry import manual_table, parse_criterion, usage
from jaxcov.planning.inputs import load_inputs
from jaxcov.planning.profiling import bind_criteria, fit_criteria
from jaxcov.testing.criteria import CHECKS, make_trials
from tests.toys import dense_model

RNG = np.random.default_rng(0)
MODEL = dense_model(
    (RNG.normal(size=(6, 12)), RNG.normal(size=12) - 2, "relu"),
    (RNG.normal(size=(12, 7)) / 3, np.zeros(7), "tanh"),
    (RNG.normal(size=(7, 3)), np.zeros(3), "linear"),
)
TRAIN, TEST = np.float32(RNG.normal(size=(80, 6))), np.float32(RNG.normal(size=(40, 6)) * 1.5)


@functools.cache
def prepared():
    inputs = load_inputs([MODEL], TEST, None, {"task": "classes"})
    return make_trials(
        inputs, fit_criteria(bind_criteria(CRITERIA, inputs.subjects[0]), jaxcov.profile(MODEL, TRAIN))
    )


@pytest.mark.parametrize("name", CRITERIA)
@pytest.mark.parametrize("check", CHECKS)
def test_the_shared_properties(check, name):
    assert check(prepared()[name]) is None


def test_together_they_give_what_each_gives_alone_and_layers_add_up():
    results = jaxcov.measure(MODEL, TEST, list(CRITERIA), profile=TRAIN)
    for name, trial in prepared().items():
        alone = trial.score(trial.update(trial.start(), trial.every)[0])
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
    structures = [jax.tree.structure(trial.criterion) for trial in prepared().values()]
    assert all(structures.count(structure) == 1 for structure in structures)
    top, bottom = (jaxcov.measure(MODEL, TEST, name)[0].covered for name in ("tknc_graded", "bknc_graded"))
    together = jaxcov.measure(MODEL, TEST, ["tknc_graded", "bknc_graded"])
    assert [result.covered for result in together] == [top, bottom] and top != bottom
