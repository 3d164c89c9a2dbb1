"""Names and settings that are easily mistaken for others. Each agrees with Keras, or is refused."""

import jax
import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops as k

import jaxcov
from jaxcov import InputError
from tests.models.keras_.agreement import assert_close
from tests.models.keras_.editing import edited, saved

pytestmark = pytest.mark.filterwarnings("ignore:.*mask")

X = np.float32(np.random.default_rng(0).normal(size=(4, 3, 2)) * 3)
X[1, 1:], X[2, 0, 0], X[3] = 0, 0, -np.abs(X[3])


def leaky_relu(x):
    return k.maximum(x, 0.01 * x)


class ReLU(L.Layer):
    def call(self, x):
        return 2 * x


class Sequential(keras.Sequential):
    def call(self, x):
        return 2 * super().call(x)


def network(function):
    return keras.Model(x := L.Input(X.shape[1:]), function(x))


def masked(x):
    return L.Dense(2)(L.Masking()(x))


def floats(x):
    return k.cast(x, "float32")


AGREEING = {
    "gelu of keras.ops": L.Activation(k.gelu),
    "gelu of jax": L.Activation(jax.nn.gelu),
    "gelu by name": L.Activation("gelu"),
    "a ceiling of 0": L.ReLU(0.0, negative_slope=0.5),
    "relu with settings": lambda x: keras.activations.relu(x, 0.1, 2.0, 1.0),
    "relu drops a mask": lambda x: L.SimpleRNN(2)(keras.activations.relu(masked(x))),
    "a cast to the same type keeps it": lambda x: L.SimpleRNN(2)(floats(masked(x))),
    "any": lambda x: x * k.any(x, -1, keepdims=True),
    "all": lambda x: floats(k.all(x, -1)),
    "not": lambda x: floats(k.logical_not(x)),
    "and, or": lambda x: floats(k.logical_or(k.logical_and(x, x[:, ::-1]), 0)),
    "a sum of truth values": lambda x: floats(k.equal(x, 0) + k.equal(x, 0)),
    "numbers made of truth values": lambda x: floats(k.cast(floats(k.cast(x, "bool")) * 1.7, "int32")),
}


@pytest.mark.parametrize("name", AGREEING)
def test_it_agrees_with_keras(name, tmp_path):
    net = network(AGREEING[name])
    assert_close(jaxcov.load_model(saved(net, tmp_path / "a.keras"))(X), np.asarray(net(X)))


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (L.Activation(leaky_relu), "'leaky_relu' is not Keras's"),
        (lambda x: L.LSTM(2, recurrent_activation=leaky_relu)(x), "'leaky_relu' is not Keras's"),
        (L.Activation(ReLU()), "'ReLU' is not Keras's"),
        (L.Softmax(axis=0), "axis=0"),
        (L.Softmax(axis=None), "axis=None"),
        (L.UnitNormalization(axis=0), "axis=0"),
        (lambda x: keras.activations.relu(x, 0.1, 2.0, -1.0), "negative threshold"),
        (lambda x: k.clip(x, 1, 0), "above the upper bound"),
        (lambda x: L.SimpleRNN(2)(L.Permute((1, 2))(masked(x))), "mask on JAX"),
        (lambda x: L.SimpleRNN(2)(L.Reshape((3, 2))(masked(x))), "mask on JAX"),
    ],
)
def test_it_is_refused(function, message, suffix, tmp_path):
    with pytest.raises(InputError, match=message):
        jaxcov.load_model(saved(network(function), tmp_path / f"a{suffix}"))


def test_a_subclass_is_not_taken_for_the_model_of_that_name(tmp_path):
    with pytest.raises(InputError, match="'Sequential' is code"):
        jaxcov.load_model(saved(Sequential([L.Input((2,)), L.Dense(2)]), tmp_path / "a.keras"))


def test_an_elu_may_leave_out_its_default(tmp_path):
    with edited(path := saved(net := network(L.ELU()), tmp_path / "a.h5")) as (_, config):
        del config["config"]["layers"][-1]["config"]["alpha"]
    assert_close(jaxcov.load_model(path)(X), np.asarray(net(X)))


@pytest.mark.parametrize(("version", "name"), [("2.2.4", "gelu"), ("2.9.0", "mish"), ("2.15.0", "hard_tanh")])
def test_a_name_that_the_files_keras_lacked_was_the_users(version, name, tmp_path):
    with edited(path := saved(network(L.Activation(name)), tmp_path / "a.h5")) as (_, config):
        config["keras_version"] = version
    with pytest.raises(InputError, match=f"'{name}' is not Keras's"):
        jaxcov.load_model(path)
