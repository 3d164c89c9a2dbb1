"""The public engines take the steps of `generate`, inside the caller's jit, scan and vmap."""

import jax
import numpy as np
import pytest

import jaxcov
from jaxcov.core.buffers import take_rows
from tests.toys import dense_model

RNG = np.random.default_rng(0)
SEEDS = RNG.integers(40, 216, size=(24, 6, 6, 1), dtype=np.uint8)
FIRST, SECOND = RNG.normal(size=(36, 12)), RNG.normal(size=(12, 3))
BIAS = -FIRST.sum(axis=0) / 2
MODEL = dense_model((FIRST, BIAS, "relu"), (SECOND, np.zeros(3), "softmax"), shape=(6, 6, 1))
SMALL = {"batch_size": 8, "shards": 2}
SETTINGS = {
    "bim": {"linf": 12},
    "dlfuzz": {},
    "deephunter": {"evaluations": 600, "batch_size": 20},
    "auto": {"evaluations": 1500, "linf": 2},
}


def predict(x):
    return (np.maximum(x.reshape(len(x), 36) / 255 @ FIRST + BIAS, 0) @ SECOND).argmax(axis=1)


def assert_real(findings):
    assert len(findings["x"]) and findings["x"].dtype == np.uint8
    assert (predict(findings["x"]) != predict(SEEDS[findings["seed_row"]])).all()


def make(method, **settings):
    return jaxcov.make_engine(method, MODEL, SEEDS, predict(SEEDS), **SMALL | SETTINGS[method] | settings)


@pytest.mark.integration
@pytest.mark.parametrize("method", SETTINGS)
def test_searches_run_in_a_scan_under_vmap(method):
    engine, keys = make(method), jax.random.split(jax.random.key(0), 2)

    def search(engine, key):
        def step(state, _):
            state = engine.step(state)
            return state, (engine.count_failures(state), engine.is_done(state), engine.is_full(state))

        return jax.lax.scan(step, engine.init(key), length=150)

    states, (failures, done, full) = jax.jit(jax.vmap(search, (None, 0)))(engine, keys)
    assert done[:, -1].all() and not done[:, 0].any() and not full.any()
    assert (np.diff(failures) >= 0).all()
    found = [engine.findings(take_rows(states, index)) for index in range(2)]
    for index, findings in enumerate(found):
        assert_real(findings)
        assert (
            len(findings["x"]) == failures[index, -1] == engine.counts(take_rows(states, index))["findings"]
        )
    # The first attempts of auto draw nothing, and nor does bim.
    drawn = states.shared.queue.distance if method == "auto" else [each["x"] for each in found]
    assert np.array_equal(*drawn) == (method == "bim")
    assert engine.coverage(take_rows(states, 0))[0].covered > 0
    with pytest.raises(jaxcov.InputError, match="one at a time"):
        engine.findings(states)

    first = engine.init(keys[0])
    assert len(engine.findings(first)["x"]) == 0
    middle = engine.step(engine.step(first))
    assert len(engine.findings(middle)["x"]) >= engine.count_failures(middle)
    last = engine.run(middle)  # which reading has left as it was
    assert engine.is_done(last)
    jax.tree.map(np.testing.assert_array_equal, engine.step(last), last)
    np.testing.assert_array_equal(engine.findings(last)["seed_row"], found[0]["seed_row"])


@pytest.mark.integration
@pytest.mark.parametrize("method", ["bim", "deephunter"])
def test_with_the_random_numbers_of_generate_it_finds_the_same(method):
    engine = make(method)
    state = engine.run(engine.start)
    run = jaxcov.generate(method, MODEL, SEEDS, predict(SEEDS), **SMALL | SETTINGS[method])
    ours, theirs = engine.findings(state), run.findings
    assert ours.keys() == theirs.keys()
    for name in ("x", "seed_row", "got"):
        np.testing.assert_array_equal(ours[name], theirs[name])
    assert engine.counts(state)["evaluations"] == run.summary["evaluations"]
    assert engine.coverage(state)[0].covered == run.summary["coverage"][0]["covered"]


@pytest.mark.integration
def test_a_fuzzer_stops_when_it_is_full_and_loses_nothing():
    engine = make("deephunter", capacity=5)
    state = engine.run(engine.init(jax.random.key(0)))
    assert engine.is_full(state) and not engine.is_done(state)
    assert_real(findings := engine.findings(state))
    assert len(findings["x"]) == engine.counts(state)["findings"] > 5


@pytest.mark.parametrize(
    "settings", [{"seconds": 1}, {"max_failing_seeds": 0}, {"resume": True}, {"capacity": 0}]
)
def test_settings_that_it_cannot_keep_are_refused(settings):
    with pytest.raises(jaxcov.InputError, match=next(iter(settings))):
        make("bim", **settings)


@pytest.mark.integration
def test_a_mutation_of_the_callers_own():
    @jaxcov.as_mutation
    def upturn(key, x):
        return x[::-1]

    engine = make("deephunter", mutations=[upturn])
    assert_real(findings := engine.findings(engine.run(engine.init(jax.random.key(0)))))
    np.testing.assert_array_equal(findings["x"], SEEDS[findings["seed_row"], ::-1])
