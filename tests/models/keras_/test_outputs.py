"""Keras models with several outputs."""

import keras
import numpy as np
import pytest
from keras import layers as L

import jaxcov
from jaxcov.core.task_names import CATEGORICAL_LOSS, REGRESSION_LOSS
from tests.models.keras_.editing import saved
from tests.models.rewriting import assert_close

X = np.float32(np.random.default_rng(0).normal(size=(12, 4)))


def two_heads(keys=None):
    x, twice = L.Input((4,)), L.Dense(4, "tanh", name="twice")
    price = L.Dense(1, name="price")(L.Dense(3, name="own")(twice(x)))
    kind = L.Dense(3, "softmax", name="kind")(twice(L.Dense(4, name="first")(x)))
    return keras.Model(x, dict(zip(keys, (price, kind), strict=True)) if keys else [price, kind])


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
@pytest.mark.parametrize("keys", [None, ("z", "a")])
def test_each_output_has_its_own_layers_and_loss(keys, suffix, tmp_path):
    net, names, losses = two_heads(keys), keys or ("price", "kind"), ["mse", "categorical_crossentropy"]
    net.compile("sgd", dict(zip(keys, losses, strict=True)) if keys else losses)
    path = saved(net, tmp_path / f"a{suffix}")
    price, kind = (jaxcov.load_model(path, output=name) for name in names)
    assert (price.loss, set(price.params)) == (REGRESSION_LOSS, {"twice", "own", "price"})
    assert (kind.loss, set(kind.params)) == (CATEGORICAL_LOSS, {"first", "twice", "kind"})
    for model, key in zip((price, kind), keys or (0, 1), strict=True):
        assert_close(model(X), net(X)[key])
    with pytest.raises(jaxcov.InputError, match=r"several outputs.*output="):
        jaxcov.load_model(path)


def test_the_labels_or_the_only_loss_choose(tmp_path):
    path = saved(net := two_heads(), tmp_path / "a.keras")
    assert "kind" in jaxcov.measure(path, X, labels=np.arange(12) % 3, min_accuracy=0)[0].layers
    net.compile("sgd", {"price": "mse"})
    assert jaxcov.load_model(saved(net, tmp_path / "b.keras")).output == "price"


def test_states_are_no_answer_and_other_outputs_need_not_be_readable(tmp_path):
    x = L.Input((2, 2))
    net = keras.Model(x, L.LSTM(3, return_state=True, name="rnn")(x))
    assert jaxcov.load_model(saved(net, tmp_path / "a.keras")).output == "rnn"
    net = keras.Model(x, [L.EinsumDense("abc,cd->abd", (2, 3), name="odd")(x), L.Dense(2, name="plain")(x)])
    path, x = saved(net, tmp_path / "b.keras"), X.reshape(-1, 2, 2)
    assert_close(jaxcov.load_model(path, output="plain")(x), net(x)[1])
    with pytest.raises(jaxcov.InputError, match="EinsumDense"):
        jaxcov.load_model(path, output="odd")


def test_a_nested_model_gives_only_the_layers_of_the_output(tmp_path):
    x, (inner := two_heads()).name = L.Input((4,)), "inner"
    net = keras.Model(x, inner(x))
    model = jaxcov.load_model(saved(net, tmp_path / "a.keras"), output="inner")
    assert list(model.params) == ["inner/twice", "inner/own", "inner/price"]
    assert_close(model(X), net(X)[0])


def test_class_labels_do_not_choose_an_output_that_was_trained_as_a_quantity(tmp_path):
    (net := two_heads()).compile("sgd", ["mse", "categorical_crossentropy"])
    with pytest.raises(jaxcov.InputError, match="the labels fit several"):
        jaxcov.measure(saved(net, tmp_path / "a.keras"), X, labels=np.arange(12) % 2)
