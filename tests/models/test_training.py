import dataclasses

import numpy as np
import pytest
import safetensors.numpy

import jaxcov
from jaxcov import InputError
from jaxcov.graph import ops
from jaxcov.graph.graph import GraphBuilder
from jaxcov.graph.module import initial_params
from tests import independent
from tests.toys import dense_model


def test_a_trained_file_classifies_held_out_digits(digit_models, digits):
    x = digits.x[..., None] / 255
    for path in digit_models:
        logits = independent.forward(path, x)
        assert (logits.argmax(axis=1) == digits.y).mean() > 0.9
        np.testing.assert_allclose(jaxcov.load_model(path).logits(x), logits, atol=1e-4)


@pytest.mark.integration
def test_the_seed_decides_the_weights():
    x = np.float32(np.random.default_rng(0).normal(size=(40, 5)))
    first, again, other = (
        jaxcov.train("drebin2", x, x[:, 0] > 0, epochs=2, seed=seed)(x) for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again)
    assert not np.allclose(first, other)


def test_one_step_of_descent_worked_by_hand():
    # The loss (2w - 6)² has the slope -20 at w = 0.5, and -10 for the bias.
    start = dense_model(([[0.5]], [0], "linear"))
    trained = jaxcov.train(start, np.float32([[2]]), [6.0], epochs=1, optimizer="sgd", learning_rate=0.01)
    np.testing.assert_allclose(
        [trained.params["d0"]["kernel"][0, 0], trained.params["d0"]["bias"][0]], [0.7, 0.1], 1e-6
    )


def test_batch_statistics_are_learnt_and_dropout_ends_with_training():
    net = GraphBuilder((2,))
    for name, op in {"norm": ops.BatchNorm(), "drop": ops.Dropout(0.1), "out": ops.Dense(2)}.items():
        net.add(name, op)
    x = np.float32(np.random.default_rng(0).normal([50, -3], [4, 0.5], (512, 2)))
    model = jaxcov.train(
        jaxcov.Model(net.graph(), initial_params(net.graph(), 0)),
        x,
        x[:, 0] > 50,
        epochs=20,
        learning_rate=0.05,
    )
    np.testing.assert_allclose(model.params["norm"]["moving_mean"], [50, -3], atol=0.5)
    np.testing.assert_allclose(model.params["norm"]["moving_variance"], [16, 0.25], rtol=0.2)
    assert (model(x).argmax(axis=1) == (x[:, 0] > 50)).mean() > 0.95
    assert np.array_equal(model(x), model(x))


def test_divergence_is_an_error_and_saves_nothing(tmp_path):
    x = np.float32(np.random.default_rng(0).normal(size=(64, 1)) * 1e6)
    with pytest.raises(InputError, match=r"not finite.*learning_rate="):
        jaxcov.train(
            dense_model(([[1]], [0], "linear")), x, -x, optimizer="sgd", out=tmp_path / "m.safetensors"
        )
    assert not list(tmp_path.iterdir())


def test_a_saved_model_keeps_its_preprocessing_and_features(tmp_path):
    model = dense_model(([[1, 2], [3, 4]], [5, 6], "tanh")).with_preprocessing(divide=2, mean=(1, 2), std=3)
    model, path = dataclasses.replace(model, features=("url::é", "b")), tmp_path / "model.safetensors"
    jaxcov.save_model(model, path)
    back = jaxcov.load_model(path)
    assert (back.graph, back.preprocessing, back.features) == (
        model.graph,
        model.preprocessing,
        model.features,
    )
    assert np.array_equal(back.logits([[1, 1]]), [[9, 12]])
    assert jaxcov.load_model(path, std=4).preprocessing == dataclasses.replace(model.preprocessing, std=(4,))
    assert dataclasses.replace(back, params=model.params).source is None

    before = path.read_bytes()
    with pytest.raises(InputError, match="never overwritten"):
        jaxcov.train("pdf1", "digits", out=path)
    assert path.read_bytes() == before
    path.write_bytes(before[:-3])
    with pytest.raises(InputError, match="cut short"):
        jaxcov.load_model(path)
    safetensors.numpy.save_file({"w": np.zeros(2)}, path)
    with pytest.raises(InputError, match="no architecture"):
        jaxcov.load_model(path)


def test_published_preprocessing_gives_way_to_any_flag():
    assert jaxcov.load_model("dave_dropout").preprocessing.bgr
    assert not jaxcov.load_model("dave_dropout", divide=255).preprocessing.bgr


@pytest.mark.integration
def test_a_trained_model_keeps_its_scaling_and_task(digit_models, digits, tmp_path):
    as_bytes, as_integers = (
        jaxcov.measure(digit_models[0], x, "nc_raw:t=3") for x in (digits.x, digits.x.astype(int))
    )
    assert as_bytes == as_integers == jaxcov.measure(digit_models[0], digits.x / 255, "nc_raw:t=3")
    x, start = np.eye(3) * 2.5, dense_model((np.eye(3), np.zeros(3), "linear"))
    jaxcov.train(start, x, np.eye(3), task="regression", epochs=1, out=tmp_path / "m.safetensors")
    run = jaxcov.generate("deepxplore", [tmp_path / "m.safetensors"] * 2, x)
    assert run.summary["settings"]["task"] == "regression"
    assert jaxcov.train(start, x, [[1, -2, 3]] * 3, epochs=1).task == "regression"


def test_a_bad_destination_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="is not a folder"):
        jaxcov.train("lenet1", "no such data", out=tmp_path / "file/m.safetensors")
