"""A faulty plug-in gets a message that names it."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

import jaxcov
from tests.plugins import own_parts as own
from tests.plugins.own_parts import IMAGES

MODEL = own.make_model()


def branching(*arrays):
    return arrays[-1] if arrays[-1].sum() > 0 else -arrays[-1]


def in_numpy(*arrays):
    return np.sort(np.asarray(arrays[-1]))


def too_short(*arrays):
    return arrays[-1][:1] > 0 if arrays[-1].ndim > 1 else arrays[-1][:2] > 0


def run(role, function):
    part = getattr(jaxcov, f"as_{role}")(function)
    if role == "criterion":
        return jaxcov.measure(MODEL, IMAGES, part)
    if role == "operator":
        return jaxcov.mutate(MODEL, IMAGES, operators=part)
    if role == "constraint":
        return jaxcov.generate("deepxplore", [MODEL, MODEL], IMAGES, constraint=part)
    given = {"mutations": "brightness", "mutations" if role == "mutation" else role: part}
    return jaxcov.generate("deephunter", MODEL, IMAGES, batch_size=20, **given)


COMPILED = ["criterion", "mutation", "oracle", "constraint", "scheduler", "task"]


@pytest.mark.parametrize("role", COMPILED)
@pytest.mark.parametrize("function", [branching, in_numpy])
def test_code_that_cannot_be_traced(role, function):
    with pytest.raises(
        jaxcov.InputError, match=rf"the {role} {function.__name__} failed at test_mistakes.py:\d+.*jax"
    ):
        run(role, function)


@pytest.mark.parametrize("role", [*COMPILED, "operator"])
def test_a_wrong_shape(role):
    with pytest.raises(jaxcov.InputError, match=r"too_short.* must return .* but gave bool of shape"):
        run(role, too_short)


class Forgetful(own.Winners):
    def update(self, state, seen, counts):
        return seen.max(axis=0), counts


@pytest.mark.parametrize(
    ("criteria", "told"),
    [
        ([lambda v: v > 0, lambda v: v > 1], "two different parts are both the criterion lambda"),
        (own.roll, "takes names, functions or subclasses of jaxcov.Criterion, got the mutation roll"),
        (3, "got 3"),
        (jaxcov.Criterion, "lacks init, update, value"),
        (Forgetful, "must keep the form of its state, bool[16], but gave float32[16]"),
        ("bright:u=1", "write bright:t=0.5"),
        ("dim", "or load your own with plugin"),
        ([jaxcov.as_criterion(lambda v, t=t: v > t, name="same") for t in (1, 2)], "two different parts"),
    ],
)
def test_other_mistakes(criteria, told):
    with pytest.raises(jaxcov.InputError, match=re.escape(told)):
        jaxcov.measure(MODEL, IMAGES, criteria)


def test_a_built_in_name_is_not_taken_over():
    with pytest.raises(jaxcov.InputError, match="'noise' is the name of a built-in mutation"):
        jaxcov.as_mutation(own.roll.source, name="noise")


class CountsPadding(own.Winners):
    def update(self, state, seen, counts):
        return super().update(state, seen, counts | True)


class SharesCredit(own.Winners):
    def update(self, state, seen, counts):
        new = (seen == seen.max(axis=1, keepdims=True)) & counts[:, None] & ~state[None]
        return state | new.any(axis=0), new.any(axis=1)


@pytest.mark.parametrize(
    ("part", "told"),
    [
        (CountsPadding, "the criterion counts_padding: rows that do not count add coverage"),
        (SharesCredit, "adds 0 alone, but novel is True in a batch"),
        (jaxcov.as_criterion(lambda v: v > v.mean(axis=0), name="relative"), "rows that do not count change"),
        (
            jaxcov.as_operator(lambda _, w: w + np.random.default_rng().random(), name="wild"),
            "gives other mutants",
        ),
        pytest.param(
            jaxcov.as_oracle(lambda a, b: jnp.sum(b) > 0, name="always"),
            "every seed fails",
            marks=pytest.mark.integration,
        ),
    ],
)
def test_the_shared_checks_find_faults(part, told):
    with pytest.raises(AssertionError, match=told):
        jaxcov.testing.check(part)


@pytest.mark.integration
@pytest.mark.parametrize("part", [own.Winners, own.roll, own.top_rows, own.prune], ids=str)
def test_sound_parts_pass_the_shared_checks(part):
    assert jaxcov.testing.check(part) is None


@pytest.mark.parametrize("role", ["criterion", "mutation", "oracle", "operator"])
def test_wrong_parameters(role):
    def greedy(a, b, c):
        return a

    with pytest.raises(jaxcov.InputError, match=rf"the {role} greedy has the wrong parameters.*as_{role}"):
        run(role, greedy)


@pytest.mark.parametrize("shape", [None, IMAGES.shape[1:]])
def test_a_mutation_that_draws_from_numpy(shape):
    def noisy(key, x):
        return x + np.random.default_rng().normal(size=shape)

    with pytest.raises(jaxcov.InputError, match="noisy draws random numbers without its key"):
        run("mutation", noisy)
