"""Writes weights back to every kind of Keras layer and to the published models, and repairs a text model."""

import os

import keras
import numpy as np
import pytest

import jaxcov
from tests.models.keras_.architectures import SMALL, randomised
from tests.models.keras_.recording import examples
from tests.models.onnx_graphs import one_by_one
from tests.models.rewriting import assert_close, rewritten
from tests.sequence_toys import text_classifier, texts

pytestmark = pytest.mark.skipif(not os.environ.get("JAXCOV_SLOW"), reason="set JAXCOV_SLOW=1")

PUBLISHED = [
    *(f"deephunter/{name}.h5" for name in ("lenet1", "lenet5", "resnet")),
    *("deepstellar/model.h5", "testrnn/mnist_lstm.h5", "lenet4@deepxplore/mnist/Model2.h5"),
    *("nncase_caffe/mnist_lstm.onnx", "onnx_zoo/mnist.onnx", "rten/mnist.onnx"),
]


@pytest.mark.parametrize("name", SMALL)
def test_every_keras_layer(tmp_path, name):
    (net := randomised(SMALL[name]())).save(old := tmp_path / "old.keras")
    wanted, frozen = rewritten(old, x := examples(net), new := tmp_path / "new.keras")
    assert_close(keras.models.load_model(new).predict_on_batch(x), wanted, 1e-3)
    assert frozen == []


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_models(assets, tmp_path, name):
    architecture, at, file = name.rpartition("@")
    old, new = (f"{architecture}{at}{path}" for path in (assets / "models" / file, tmp_path / file))
    x = np.random.default_rng(0).random((3, *jaxcov.load_model(old).graph.source_shape), np.float32)
    wanted, frozen = rewritten(old, x, tmp_path / file, 0.03)
    assert_close(one_by_one(new, x) if new.endswith(".onnx") else jaxcov.load_model(new)(x), wanted)
    assert frozen == []


def test_texts_of_another_length_are_learnt_from_and_known_through_their_padding():
    model, (x, known) = text_classifier(), (texts(30), texts(40, 10, seed=1))
    known[0] = np.pad(x[0], (0, 2))
    y, labels = (np.asarray(model(rows)).argmax(axis=1) for rows in (x, known))
    settings = {"method": "random", "criterion": "nbc", "rounds": 1, "evaluations": 300, "min_accuracy": 0}
    result = jaxcov.repair(model, x, y, profile=(known, labels), batch_size=2, epochs=1, **settings)
    new = {tuple(np.trim_zeros(row)) for row in x}
    assert result.steps == sum(tuple(np.trim_zeros(row)) not in new for row in known) < 40
    assert result.after.accuracy == (np.asarray(result.model(x)).argmax(axis=1) == y).mean()
    assert (result.path, result.model.checksum() == model.checksum()) == (None, False)
