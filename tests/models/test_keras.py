"""The reader against Keras itself, and on files that it must refuse."""

import json

import h5py
import keras
import numpy as np
import pytest
from keras import layers as L

import jaxcov
from jaxcov import InputError
from jaxcov.models.activations import ACTIVATIONS


def sequential():
    return keras.Sequential([
        L.Input((15, 13, 3)),
        L.Rescaling(0.5, 0.1),
        L.Conv2D(6, (3, 2), strides=2, padding="same", activation="relu"),
        L.BatchNormalization(scale=False),
        L.ZeroPadding2D(((1, 0), (2, 1))),
        L.Conv2D(4, 3, dilation_rate=2, padding="same", groups=2, use_bias=False),
        L.LeakyReLU(0.1),
        L.AveragePooling2D(3, 2, padding="same"),
        L.SpatialDropout2D(0.3),
        L.MaxPooling2D(2, padding="same"),
        L.Flatten(),
        L.Dropout(0.5),
        L.Dense(5),
        L.Softmax(),
    ])  # fmt: skip


def functional():
    x = L.Input((8, 8, 2))
    a, b = L.Conv2D(4, 3, padding="same")(x), L.ReLU(0.5, negative_slope=0.2)(L.Conv2D(4, 1)(x))
    merged = [kind()([a, b]) for kind in (L.Add, L.Subtract, L.Multiply, L.Maximum, L.Minimum, L.Average)]
    y = L.ELU()(L.Concatenate()([*merged, x]))
    y = L.Multiply()([y, L.GlobalAveragePooling2D(keepdims=True)(y)])
    return keras.Model(x, L.Dense(1, activation="sigmoid")(L.GlobalMaxPooling2D()(y)))


def one_dimensional():
    return keras.Sequential([
        L.Input((24,)),
        L.Reshape((-1, 2)),
        L.Conv1D(3, 3, padding="causal", dilation_rate=2),
        L.MaxPooling1D(2),
        L.ZeroPadding1D(1),
        L.Dense(4),
        L.GlobalAveragePooling1D(),
    ])  # fmt: skip


def every_activation():
    x = L.Input((6,))
    y = L.Dense(6)(x)
    return keras.Model(
        x,
        L.Concatenate()([L.Activation(name)(y) for name in ACTIVATIONS if hasattr(keras.activations, name)]),
    )


def saved(model, path):
    rng = np.random.default_rng(0)
    for weight in model.weights:
        values = rng.normal(size=weight.shape) / 2
        weight.assign(np.abs(values) + 0.5 if "variance" in weight.name else values)
    model.save(path)
    return path


@pytest.mark.parametrize("build", [sequential, functional, one_dimensional, every_activation])
def test_outputs_agree_with_keras(build, tmp_path):
    source = build()
    path = saved(source, tmp_path / "model.h5")
    (tmp_path / "model.json").write_text(source.to_json())
    x = np.float32(np.random.default_rng(1).normal(size=(5, *source.input_shape[1:])) * 2)
    jaxcov.save_model(jaxcov.load_model(path), tmp_path / "model.safetensors")
    for spec in (path, f"{tmp_path / 'model.json'}@{path}", tmp_path / "model.safetensors"):
        np.testing.assert_allclose(jaxcov.load_model(spec)(x), source(x), atol=1e-4, rtol=1e-5)


def test_resnet50_takes_the_weights_of_keras(tmp_path):
    from jaxcov.models.keras.hdf5 import read_keras
    from jaxcov.models.zoo import ZOO

    source = keras.applications.ResNet50(
        weights=None, input_shape=(33, 33, 3), classes=4, classifier_activation=None
    )
    source.save(tmp_path / "resnet.h5")
    graph, x = (
        ZOO["resnet50"].graph((33, 33, 3), 4),
        np.float32(np.random.default_rng(0).normal(size=(2, 33, 33, 3))),
    )
    ours = jaxcov.Model(graph, read_keras(tmp_path / "resnet.h5").params(graph))
    np.testing.assert_allclose(ours.logits(x), source(x), atol=1e-4)


def test_all_unsupported_layers_are_named_at_once(tmp_path):
    model = keras.Sequential([
        L.Input((4, 3)),
        L.SimpleRNN(2, name="memory"),
        L.Lambda(lambda x: x, name="code"),
        L.Dense(2, activation="hard_sigmoid", name="gate"),
    ])  # fmt: skip
    with pytest.raises(
        InputError, match=r"'memory' \(SimpleRNN\).*'code' \(Lambda\).*'gate' \(Dense\).*hard_sigmoid"
    ):
        jaxcov.load_model(saved(model, tmp_path / "model.h5"))


@pytest.fixture
def small(tmp_path):
    layers = [L.Input((6, 6, 1)), L.Conv2D(2, 3, name="conv"), L.BatchNormalization(name="norm")]
    return saved(keras.Sequential([*layers, L.Flatten(), L.Dense(3, name="out")]), tmp_path / "small.h5")


@pytest.mark.parametrize(
    ("layer", "change", "message"),
    [
        (1, {"data_format": "channels_first"}, "'conv'.*channels_first"),
        (1, {"lora_rank": 4}, "'conv'.*lora_rank=4"),
        (1, {"dtype": "mixed_float16"}, "'conv'.*mixed_float16"),
        (1, {"kernel_size": [9, 9]}, "'conv'.*too small"),
        (2, {"axis": 1}, "'norm'.*axis=1"),
        (4, {"units": 4}, r"'out' needs a kernel of shape \(32, 4\), got \(32, 3\)"),
        (4, {"units": 2**31}, "more than .* weights"),
    ],
)
def test_a_setting_that_is_not_understood_is_never_guessed(small, layer, change, message):
    with h5py.File(small, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        config["config"]["layers"][layer]["config"] |= change
        file.attrs["model_config"] = json.dumps(config)
    with pytest.raises(InputError, match=message):
        jaxcov.load_model(small)


def test_links_out_of_the_file_are_refused(small, tmp_path):
    with h5py.File(small, "r+") as file:
        file.create_dataset("outside", (4,), "f4", external=[(tmp_path / "other.bin", 0, 16)])
    with pytest.raises(InputError, match="stored in another file"):
        jaxcov.load_model(small)
    with h5py.File(small, "r+") as file:
        file["link"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "/")
    with pytest.raises(InputError, match="'link' is a link"):
        jaxcov.load_model(small)


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.99])
def test_a_truncated_file_is_named(small, share):
    whole = small.read_bytes()
    small.write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(InputError, match=r"small\.h5 cannot be read"):
        jaxcov.load_model(small)


def test_weights_alone_need_an_architecture_that_fits(small):
    with h5py.File(small, "r+") as file:
        del file.attrs["model_config"]
    with pytest.raises(InputError, match=r"weights only.*ARCH@small\.h5"):
        jaxcov.load_model(small)
    with pytest.raises(InputError, match=r"lenet5 does not fit.*3 layers.*has 5"):
        jaxcov.load_model(f"lenet5@{small}")
    with pytest.raises(InputError, match="unknown architecture 'lenet9'"):
        jaxcov.load_model(f"lenet9@{small}")


def test_zoo_weights_are_matched_in_order_and_size_a_table_model(tmp_path):
    hidden = [L.Dense(50, activation="relu") for _ in range(2)]
    source = keras.Sequential([L.Input((7,)), *hidden, L.Dense(3, activation="softmax")])
    (tmp_path / "me@home").mkdir()
    path, x = (
        saved(source, tmp_path / "me@home/net.h5"),
        np.float32(np.random.default_rng(0).normal(size=(4, 7))),
    )
    for spec in (f"Drebin2@{path}", str(path)):
        np.testing.assert_allclose(jaxcov.load_model(spec)(x), source(x), atol=1e-5)


def test_a_zoo_name_may_not_contradict_the_file(tmp_path):
    layers = [L.Input((7,)), L.Dense(50, activation="tanh"), L.Dense(50, activation="relu"), L.Dense(2)]
    with pytest.raises(InputError, match="its own architecture, which differs in tanh"):
        jaxcov.load_model(f"drebin2@{saved(keras.Sequential(layers), tmp_path / 'net.h5')}")


def test_a_model_that_rescales_grey_levels_is_not_divided_twice(tmp_path):
    path = saved(keras.Sequential([L.Input((2, 2, 1)), L.Rescaling(1 / 255)]), tmp_path / "net.h5")
    assert jaxcov.measure(path, np.full((1, 2, 2), 200, np.uint8), "nc_raw:t=0.7")[0].covered == 1


def test_replay_notices_a_changed_architecture_file(small, tmp_path):
    with h5py.File(small) as file:
        (tmp_path / "net.json").write_text(text := file.attrs["model_config"])
    models = [f"{tmp_path / 'net.json'}@{small}"] * 2
    run = jaxcov.generate("deepxplore", models, np.zeros((1, 6, 6), np.uint8), steps=1, out=tmp_path / "run")
    assert run.findings["x"].shape == (0, 6, 6)
    (tmp_path / "net.json").write_text(text + "\n")
    with pytest.raises(InputError, match=r"the architecture of .* is not what the run used"):
        jaxcov.replay(run)
