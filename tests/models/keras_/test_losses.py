"""The loss that a Keras file records."""

import json

import h5py
import keras
import pytest
from keras import layers as L

import jaxcov
from jaxcov.core.task_names import BINARY_LOSS, CATEGORICAL_LOSS, REGRESSION_LOSS


def mean_squared_error(truth, output):
    return keras.losses.binary_crossentropy(truth, output)


class BinaryCrossentropy(keras.losses.MeanSquaredError):
    pass


def compiled(loss):
    model = keras.Sequential([L.Input((3,)), L.Dense(2, name="out")])
    model.compile("sgd", loss)
    return model


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
@pytest.mark.parametrize(
    ("loss", "kind"),
    [
        ("sparse_categorical_crossentropy", CATEGORICAL_LOSS),
        (keras.losses.CategoricalCrossentropy(from_logits=True), CATEGORICAL_LOSS),
        (keras.losses.binary_crossentropy, BINARY_LOSS),
        ("BCE", BINARY_LOSS),
        ([keras.losses.Huber()], REGRESSION_LOSS),
        (("mae",), REGRESSION_LOSS),
        ({"out": "mse"}, REGRESSION_LOSS),
        ("cosine_similarity", None),
        (None, None),
    ],
)
def test_the_stored_loss_is_read(loss, kind, suffix, tmp_path):
    compiled(loss).save(path := tmp_path / f"a{suffix}")
    assert jaxcov.load_model(path).loss == kind


@pytest.mark.parametrize("loss", [mean_squared_error, BinaryCrossentropy()])
def test_a_users_own_loss_tells_nothing_whatever_its_name(loss, tmp_path):
    compiled(loss).save(path := tmp_path / "a.keras")
    assert jaxcov.load_model(path).loss is None


def test_a_json_architecture_brings_its_loss(tmp_path):
    (model := compiled("mse")).save_weights(weights := tmp_path / "a.weights.h5")
    (tmp_path / "a.json").write_text(model.to_json())
    assert jaxcov.load_model(f"{tmp_path / 'a.json'}@{weights}").loss == REGRESSION_LOSS


@pytest.mark.parametrize(
    ("record", "kind"),
    [
        (
            json.dumps({"loss": {"module": "builtins", "class_name": "function", "config": "bce"}}),
            BINARY_LOSS,
        ),
        ("{damaged", None),
    ],
)
def test_older_and_damaged_records(record, kind, tmp_path):
    compiled("mse").save(path := tmp_path / "a.h5")
    with h5py.File(path, "r+") as file:
        file.attrs["training_config"] = record
    assert jaxcov.load_model(path).loss == kind
