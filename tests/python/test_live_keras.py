"""A Keras model in memory serves wherever its file would."""

import sys
import types

import keras
import numpy as np
import pytest

import jaxcov

X = np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32)


@pytest.fixture(scope="module")
def net():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(6, "relu", name="hidden"), keras.layers.Dense(3, "softmax")]
    return keras.Sequential([keras.Input((4,)), *layers], name="net")


def test_it_answers_as_keras_does(net):
    model = jaxcov.load_model(net)
    np.testing.assert_allclose(model(X), net(X), atol=1e-6)
    assert model.name == "net"


def test_an_example_fixes_an_open_size():
    net = keras.Sequential([keras.Input((None, 2)), keras.layers.GRU(3), keras.layers.Dense(2)])
    x = X.reshape(8, 10, 2)
    np.testing.assert_allclose(jaxcov.load_model(net, x)(x), net(x), atol=1e-5)


def test_refusals_name_the_model_and_no_file():
    with pytest.raises(jaxcov.InputError, match="empty has no weights yet"):
        jaxcov.load_model(keras.Sequential([keras.layers.Dense(2)], name="empty"))

    class Odd(keras.layers.Layer):
        def call(self, x):
            return x + 1

    with pytest.raises(jaxcov.InputError, match=r"(?s)^strange: .*Odd"):
        jaxcov.load_model(keras.Sequential([keras.Input((4,)), Odd()], name="strange"))


@pytest.mark.integration
def test_jobs_take_it_and_their_runs_replay_without_it(net, tmp_path):
    y, kernel, bias = np.argmax(net(X), axis=1), *net.layers[0].get_weights()
    (covered,) = jaxcov.measure(net, X[:2], "nc_raw:t=0")
    assert covered.layers["hidden"] == ((X[:2] @ kernel + bias > 0).any(axis=0).sum(), 6)
    run = jaxcov.audit(net, X, y, evaluations=400, linf=1, out=tmp_path / "run")
    assert (np.argmax(net(run.findings["x"]), axis=1) != y[run.findings["seed_row"]]).all()
    assert jaxcov.replay(tmp_path / "run").ok and jaxcov.replay(run, models=[net]).ok
    assert jaxcov.mutate(net, X, y, operators="gf", mutants=2).summary["mutants"] == 2
    quick = {"method": "fgsm", "linf": 1, "rounds": 1, "epochs": 1}
    repaired = jaxcov.repair(
        net, X[:10], y[:10], profile=(X[10:], y[10:]), out=tmp_path / "m.safetensors", **quick
    )
    np.testing.assert_allclose(jaxcov.load_model(repaired.path)(X), repaired.model(X), atol=1e-6)


def test_a_function_may_return_one(net, monkeypatch):
    monkeypatch.setitem(sys.modules, "nets", types.SimpleNamespace(build=lambda: net, made=net))
    for spec in ("nets:build", "nets:made"):
        np.testing.assert_allclose(jaxcov.load_model(spec)(X), net(X), atol=1e-6)
