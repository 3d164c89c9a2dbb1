"""Files that must be refused, and the ways in which weights meet an architecture."""

import zipfile

import h5py
import keras
import numpy as np
import pytest
from keras import layers as L

import jaxcov
from jaxcov import InputError
from jaxcov.graph.zoo.feedforward import ZOO
from jaxcov.importers.keras.container import read_keras
from jaxcov.importers.keras.weights import zoo_params
from tests.models.keras_.editing import edited, saved


@pytest.mark.integration
def test_resnet50_takes_the_weights_of_keras(tmp_path):
    source = keras.applications.ResNet50(
        weights=None, input_shape=(33, 33, 3), classes=4, classifier_activation=None
    )
    saved(source, tmp_path / "resnet.h5")
    graph, x = (
        ZOO["resnet50"].graph((33, 33, 3), 4),
        np.float32(np.random.default_rng(0).normal(size=(2, 33, 33, 3))),
    )
    ours = jaxcov.Model(graph, zoo_params(read_keras(tmp_path / "resnet.h5"), graph))
    np.testing.assert_allclose(ours.logits(x), source.predict_on_batch(x), atol=1e-4)


@pytest.mark.parametrize("form", ["model.h5", "model.keras"])
def test_all_unsupported_layers_are_named_at_once(form, tmp_path):
    x = L.Input((4, 3), batch_size=2)
    y = L.SimpleRNN(2, stateful=True, name="memory")(x)
    y = keras.Sequential([L.Lambda(lambda x: x, name="code")], name="inside")(y)
    y = L.Dropout(0.5, name="always")(L.Dense(2, activation="glu", name="gate")(y), training=True)
    message = (
        r"(?s)'memory' \(SimpleRNN\): stateful.*'inside/code' \(Lambda\).*'gate' \(Dense\).*glu"
        r".*'always' \(Dropout\).*training=True.*Cumsum"
    )
    with pytest.raises(InputError, match=message):
        jaxcov.load_model(saved(keras.Model(x, keras.ops.cumsum(y, 1)), tmp_path / form))


@pytest.mark.parametrize(
    "mixing",
    [lambda x: x - keras.ops.mean(x, axis=0, keepdims=True), lambda x: x[::-1, :], keras.ops.transpose],
)
def test_an_operation_across_the_batch_is_refused(mixing, tmp_path):
    x = L.Input((3,))
    with pytest.raises(InputError, match=r"layer '\w+' .*(axis=0|batch)"):
        jaxcov.load_model(saved(keras.Model(x, mixing(L.Dense(3)(x))), tmp_path / "model.keras"))


def test_a_class_of_the_user_is_not_taken_for_its_namesake(tmp_path):
    class Dense(L.Dense):
        def call(self, x):
            return -super().call(x)

    model = keras.Sequential([L.Input((2,)), Dense(2, name="own")])
    with pytest.raises(InputError, match=r"'own'.*the user's own"):
        jaxcov.load_model(saved(model, tmp_path / "model.keras"))


@pytest.fixture
def small(tmp_path):
    layers = [L.Input((6, 6, 1)), L.Conv2D(2, 3, name="conv"), L.BatchNormalization(name="norm")]
    return saved(keras.Sequential([*layers, L.Flatten(), L.Dense(3, name="out")]), tmp_path / "small.h5")


@pytest.mark.parametrize(
    ("layer", "change", "message"),
    [
        (1, {"padding": "full"}, "'conv'.*padding='full'"),
        (1, {"lora_rank": 4}, "'conv'.*lora_rank=4"),
        (1, {"dtype": "mixed_float16"}, "'conv'.*mixed_float16"),
        (1, {"kernel_size": [9, 9]}, "'conv'.*too small"),
        (2, {"axis": 2}, "'norm'.*axis=2"),
        (4, {"units": 4}, r"'out' needs a kernel of shape \(32, 4\), got \(32, 3\)"),
        (4, {"units": 2**31}, "more than .* weights"),
    ],
)
def test_a_setting_that_is_not_understood_is_never_guessed(small, layer, change, message):
    with edited(small) as (_, config):
        config["config"]["layers"][layer]["config"] |= change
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


@pytest.mark.parametrize("form", ["net.h5", "net.keras"])
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.99])
def test_a_truncated_file_is_named(form, share, tmp_path):
    whole = (path := saved(keras.Sequential([L.Input((2,)), L.Dense(2)]), tmp_path / form)).read_bytes()
    path.write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(InputError, match=f"{form} cannot be read"):
        jaxcov.load_model(path)


def test_a_file_that_swells_is_refused(small, tmp_path):
    with h5py.File(small, "r+") as file:
        file.create_dataset("hollow", (2**28,), "f4")
    with zipfile.ZipFile(tmp_path / "bomb.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model.weights.h5", bytes(10**8))
    for path in (small, tmp_path / "bomb.keras"):
        with pytest.raises(InputError, match="more than 100 times its size"):
            jaxcov.load_model(path)


@pytest.mark.parametrize("depth", [33, 5000])
def test_deep_nesting_is_refused(small, depth):
    with h5py.File(small, "r+") as file:
        opening = '{"class_name": "Sequential", "config": {"layers": ['
        file.attrs["model_config"] = opening * depth + file.attrs["model_config"] + "]}}" * depth
    with pytest.raises(InputError, match="nested more than 32 deep"):
        jaxcov.load_model(small)


@pytest.mark.parametrize(
    ("attribute", "value", "message"), [("backend", "theano", "Theano"), ("keras_version", "1.2.2", "1.2.2")]
)
def test_files_of_another_meaning_are_refused(small, attribute, value, message):
    with edited(small) as (file, config):
        file["model_weights"].attrs[attribute] = config[attribute] = value
    with pytest.raises(InputError, match=message):
        jaxcov.load_model(small)


def test_lists_may_be_split_over_attributes(small):
    x = np.float32(np.random.default_rng(0).normal(size=(2, 6, 6, 1)))
    expected = jaxcov.load_model(small)(x)
    with h5py.File(small, "r+") as file:
        for group, key in (("model_weights", "layer_names"), ("model_weights/norm", "weight_names")):
            names = (attributes := file[group].attrs).pop(key)
            attributes[f"{key}0"], attributes[f"{key}1"] = list(names[:2]), list(names[2:])
    np.testing.assert_array_equal(jaxcov.load_model(small)(x), expected)


def test_a_nested_model_whose_arrays_are_misnamed_is_matched_in_order(tmp_path):
    layers = [L.Dense(3, trainable=False), L.BatchNormalization(), L.Dense(3), L.Dense(3, trainable=False)]
    source = keras.Sequential([L.Input((3,)), keras.Sequential(layers, name="base")])
    with h5py.File(path := saved(source, tmp_path / "net.h5"), "r+") as file:
        names = (group := file["model_weights/base"]).attrs["weight_names"]
        group.attrs["weight_names"] = new = [f"{name.split('/')[-1]}_{n}:0" for n, name in enumerate(names)]
        for pair in zip(names, new, strict=True):
            group.move(*pair)
    np.testing.assert_allclose(jaxcov.load_model(path)(x := np.eye(3)), source(x), atol=1e-5)


@pytest.mark.parametrize("form", ["net.h5", "net.keras"])
def test_a_layer_may_be_shared_between_models(form, tmp_path):
    shared = L.Dense(3, activation="tanh")
    source = keras.Sequential([L.Input((3,)), shared, keras.Sequential([shared, L.Dense(3)]), L.Dense(3)])
    model = jaxcov.load_model(saved(source, tmp_path / form))
    np.testing.assert_allclose(model(x := np.eye(3)), source(x), atol=1e-5)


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
    source.save_weights(tmp_path / "net.weights.h5")
    for spec in (f"Drebin2@{path}", str(path), f"drebin2@{tmp_path / 'net.weights.h5'}"):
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
    run = jaxcov.generate(
        "deepxplore", models, np.zeros((1, 6, 6), np.uint8), task="classes", steps=1, out=tmp_path / "run"
    )
    assert run.findings["x"].shape == (0, 6, 6)
    (tmp_path / "net.json").write_text(text + "\n")
    with pytest.raises(InputError, match=r"the architecture of .* is not what the run used"):
        jaxcov.replay(run)
