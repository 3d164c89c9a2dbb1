"""What an imported model means to the rest of the library, and what the file's version changes."""

import json

import keras
import numpy as np
import pytest
from keras import layers as L

import jaxcov
from jaxcov import InputError
from jaxcov.graph.module import GraphModule
from tests.models.keras_.editing import edited, saved

pytestmark = pytest.mark.filterwarnings("ignore:.*mask")


def written_by(version, model, path):
    with edited(saved(model, path)) as (file, config):
        file["model_weights"].attrs["keras_version"] = config["keras_version"] = version
    return jaxcov.load_model(path)


@pytest.mark.parametrize(("version", "expected"), [("2.2.4", [0.7, 1.0]), ("3.0.0", [2 / 3, 11 / 12])])
def test_hard_sigmoid_follows_the_version(version, expected, tmp_path):
    source = keras.Sequential([L.Input((2,)), L.Activation("hard_sigmoid")])
    np.testing.assert_allclose(written_by(version, source, tmp_path / "a.h5")([[1, 2.5]])[0], expected, 1e-6)


@pytest.mark.parametrize("version", ["2.15.0", "3.15.0"])
def test_padding_changes_no_neuron(version, tmp_path):
    source = keras.Sequential([
        L.Input((None,), dtype="int32"),
        L.Embedding(9, 3, mask_zero=True),
        L.Bidirectional(L.GRU(2, return_sequences=True)),
        L.TimeDistributed(L.Dense(3, activation="tanh")),
        L.LSTM(2, return_sequences=True),
        L.GlobalAveragePooling1D(),
    ])  # fmt: skip
    model, values = written_by(version, source, tmp_path / "a.h5"), []
    for x in ([[3, 1, 4]], [[0, 3, 1, 0, 4, 0]]):
        sized = model.sized((len(x[0]),))
        trace = GraphModule(sized.graph).apply({"params": sized.params}, np.float32(x))
        values.append(trace._replace(layers={n: trace.layers[n] for n in sized.graph.neurons()}).neurons())
    assert values[0].shape == (1, 3 + 4 + 3 + 2 + 2)
    np.testing.assert_allclose(*values, atol=1e-6)


def test_each_layer_is_counted_once_under_its_own_name(tmp_path):
    x, twice = L.Input((5, 2)), L.Dense(4, name="twice")
    y = keras.Sequential([L.SeparableConv1D(4, 2, name="conv"), L.Dropout(0.1)], name="base")(x)
    y = L.Bidirectional(L.LSTM(3), name="both")(twice(twice(y)))
    graph = jaxcov.load_model(saved(keras.Model(x, y), tmp_path / "a.keras")).graph
    assert graph.neurons() == {"base/conv": 4, "twice": 4, "twice#2": 4, "both": 6}
    assert graph.size == sum(np.prod(weight.shape) for weight in keras.Model(x, y).weights)


def test_sizes_may_be_left_open(tmp_path):
    layers = [L.Conv2D(2, 3, strides=2, padding="same"), L.MaxPooling2D(3), L.GlobalAveragePooling2D()]
    source = keras.Sequential([L.Input((None, None, 3)), *layers])
    model = jaxcov.load_model(path := saved(source, tmp_path / "a.keras"))
    path.unlink()
    for shape in ((7, 8), (12, 9)):
        x = np.float32(np.random.default_rng(0).normal(size=(2, *shape, 3)))
        np.testing.assert_allclose(model(x), source(x), atol=1e-5)
    with pytest.raises(InputError, match=r"a\.keras.*too small"):
        model(np.zeros((1, 2, 2, 3)))


def test_training_moves_shared_weights_together_and_no_constants(tmp_path):
    x, twice = L.Input((3,)), L.Dense(3, name="twice")
    y = twice(twice(L.Normalization(name="norm")(x) * np.float32([1, 2, 3])))
    before = jaxcov.load_model(saved(keras.Model(x, y), tmp_path / "a.keras"))
    rows = np.float32(np.random.default_rng(0).normal(size=(16, 3)))
    after = jaxcov.train(before, rows, rows.argmax(axis=1), epochs=1, batch_size=8)
    assert set(after.params) == set(before.params) and len(before.params) == 3
    for layer, weights in before.params.items():
        for name, weight in weights.items():
            assert np.array_equal(after.params[layer][name], weight) == (layer != "twice")


def test_a_version_that_matters_is_never_guessed(tmp_path):
    x = L.Input((3, 2))
    source = keras.Model(x, L.SimpleRNN(2)(L.Multiply()([L.Masking()(x), L.Dense(2)(x)])))
    source.save_weights(weights := tmp_path / "a.weights.h5")
    config, spec = json.loads(source.to_json()), f"{tmp_path / 'a.json'}@{weights}"
    config["config"]["layers"][-1]["inbound_nodes"][0]["kwargs"] = {"mask": None}  # as before 3.16
    (tmp_path / "a.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"a\.json.*depends on the version"):
        jaxcov.load_model(spec)
    (tmp_path / "a.json").write_text(json.dumps(config | {"keras_version": keras.version()}))
    np.testing.assert_allclose(jaxcov.load_model(spec)(x := np.eye(3, 2)[None]), source(x), atol=1e-5)
