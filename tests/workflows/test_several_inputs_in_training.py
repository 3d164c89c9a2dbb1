"""Training, repairing and guarding a model with several inputs. The labels need all of them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import traverse_util

import jaxcov
from jaxcov import InputError, Model
from jaxcov.core.inputs import Input
from jaxcov.graph import ops
from jaxcov.graph.graph import GraphBuilder
from jaxcov.graph.module import initial_params
from jaxcov.importers.writing.destination import Destination, pin_spec
from jaxcov.jobs.repair.rows import split_rows
from jaxcov.planning.inputs import load_inputs
from tests import several_inputs

pytestmark = pytest.mark.integration

REPAIR = {
    "vary": "image",
    "method": "fgsm",
    "linf": 30,
    "rounds": 3,
    "learning_rate": 0.01,
    "min_accuracy": 0,
}


def make_rows(count, seed):
    """The class is the best of a patch's brightness, a measurement and a shop's pull."""
    rng = np.random.default_rng(seed)
    level, meta, shop = rng.normal(size=count), rng.normal(size=(count, 2)), rng.integers(3, size=count)
    image = np.clip(128 + 50 * level[:, None, None, None] + rng.normal(0, 20, (count, 4, 4, 1)), 0, 255)
    x = {"meta": meta.astype(np.float32), "image": image.astype(np.uint8), "shop": shop.astype(np.int32)}
    return x, np.stack([level, meta[:, 0], 2.0 * shop - 2.5], axis=1).argmax(axis=1)


(TRAIN, TRAIN_Y), (TEST, TEST_Y) = make_rows(600, 0), make_rows(150, 1)
FED = TEST | {"image": (TEST["image"] / 255).astype(np.float32)}


def accuracy(scores):
    return (np.asarray(scores).argmax(axis=1) == TEST_Y).mean()


@pytest.fixture
def keras_file(tmp_path):
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    layers = keras.layers
    x = {name: keras.Input(a.shape[1:], dtype=str(a.dtype), name=name) for name, a in FED.items()}
    parts = [
        layers.Dense(4, name="frozen", trainable=False)(x["meta"]),
        layers.Flatten()(x["image"]),
        layers.Embedding(3, 2)(x["shop"]),
    ]
    hidden = layers.Dense(16, "tanh")(layers.Concatenate()(parts))
    keras.Model(x, layers.Dense(3, "softmax")(hidden)).save(tmp_path / "shop.keras")
    return tmp_path / "shop.keras"


@pytest.fixture
def torch_module():
    torch = pytest.importorskip("torch")

    class Shop(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen, self.shops = torch.nn.Linear(2, 4).requires_grad_(False), torch.nn.Embedding(3, 2)
            self.conv, self.out = torch.nn.Conv2d(1, 2, 3), torch.nn.Linear(14, 3)

        def forward(self, meta, image, shop):
            return self.out(torch.cat([self.frozen(meta), self.conv(image).flatten(1), self.shops(shop)], 1))

    torch.manual_seed(0)
    return Shop().eval()


@pytest.mark.parametrize("source", ["keras_file", "torch_module"])
def test_training_learns_from_every_input_and_keeps_what_is_frozen(source, request, tmp_path):
    spec, out = request.getfixturevalue(source), tmp_path / "trained.safetensors"
    before = load_inputs(spec, TRAIN, TRAIN_Y, {}).models[0]
    jaxcov.train(spec, TRAIN, TRAIN_Y, epochs=30, learning_rate=0.02, out=out)
    trained = jaxcov.load_model(out)
    assert accuracy(trained(FED)) > 0.88  # which no two of the inputs allow
    np.testing.assert_equal(trained.params["frozen"], before.params["frozen"])
    assert jaxcov.measure(out, TEST, labels=TEST_Y, vary="meta").accuracy == accuracy(trained(FED))


def test_a_trained_preprocessing_does_not_move_to_another_input():
    data, model = several_inputs.make_data(), several_inputs.make_model()
    trained = jaxcov.train(model, data, data["shop"] % 3, epochs=1, vary="meta", std=2)
    assert load_inputs(trained, data, None, {"vary": "meta"}).subjects[0].std == 2
    with pytest.raises(InputError, match="preprocessing of 'meta', which would now go to 'image'"):
        load_inputs(trained, data, None, {"vary": "image"})


def test_the_zoo_refuses_several_inputs():
    with pytest.raises(
        InputError, match="lenet1 takes one input, but the data holds 'meta', 'image', 'shop'"
    ):
        jaxcov.train("lenet1", TRAIN, TRAIN_Y)


def check_repair(result, scores):
    """`scores` are the source framework's, from the written file."""
    np.testing.assert_allclose(result.model(FED), scores, atol=1e-4)
    assert result.findings and result.after.accuracy == accuracy(scores) > max(result.before.accuracy, 0.7)
    assert result.frozen == ("frozen/kernel", "frozen/bias")


def test_a_keras_model_is_repaired(keras_file, tmp_path):
    import keras

    with pytest.raises(InputError, match="may change any of 'image', 'meta'"):
        jaxcov.repair(keras_file, TEST, TEST_Y, profile=(TRAIN, TRAIN_Y))
    out = tmp_path / "repaired.keras"
    result = jaxcov.repair(keras_file, TEST, TEST_Y, profile=(TRAIN, TRAIN_Y), out=out, **REPAIR)
    check_repair(result, keras.saving.load_model(out)(FED))


def test_a_torch_module_is_repaired(torch_module, tmp_path):
    import safetensors.torch
    import torch

    out = tmp_path / "repaired.safetensors"
    result = jaxcov.repair(torch_module, TEST, TEST_Y, profile=(TRAIN, TRAIN_Y), out=out, **REPAIR)
    torch_module.load_state_dict(safetensors.torch.load_file(out))
    meta, image, shop = map(torch.tensor, FED.values())
    check_repair(result, torch_module(meta, image.movedim(3, 1), shop).detach().numpy())


@pytest.mark.filterwarnings("ignore")
def test_an_onnx_file_takes_new_weights_whichever_input_is_varied(torch_module, tmp_path):
    import onnxruntime
    import torch

    x = FED | {"image": np.moveaxis(FED["image"], 3, 1)}
    source, out = tmp_path / "shop.onnx", tmp_path / "new.onnx"
    names = {"input_names": list(x), "dynamic_axes": {name: {0: "batch"} for name in x}}
    torch.onnx.export(torch_module, tuple(map(torch.tensor, x.values())), source, dynamo=False, **names)
    (model,) = load_inputs(source, TEST, TEST_Y, {"vary": "image"}).models
    params = jax.tree.map(lambda weight: weight + 0.1, model.params)
    Destination(source, model, out).write(params, x)
    (scores,) = onnxruntime.InferenceSession(out).run(None, x)
    np.testing.assert_allclose(model.changed(params=params)(x), scores, atol=1e-4)


def test_a_flax_module_takes_new_weights_whichever_input_is_varied(tmp_path):
    class Shop(nn.Module):
        @nn.compact
        def __call__(self, meta, image, shop):
            return nn.Dense(3)(jnp.hstack([meta, image.reshape(len(image), -1), nn.Embed(3, 2)(shop)]))

    spec, out = pin_spec((Shop(), Shop().init(jax.random.key(0), **FED))), tmp_path / "new.safetensors"
    (model,) = load_inputs([spec], TEST, TEST_Y, {"vary": "image"}).models
    params = jax.tree.map(lambda weight: weight + 0.1, model.params)
    Destination(spec, model, out).write(params, FED)
    variables = traverse_util.unflatten_dict(safetensors.numpy.load_file(out), sep="/")
    np.testing.assert_allclose(model.changed(params=params)(FED), Shop().apply(variables, **FED), atol=1e-4)


def test_a_row_is_a_copy_only_if_all_its_inputs_are():
    data = several_inputs.make_data()
    other = data | {"shop": np.r_[data["shop"][:4], (data["shop"][4:] + 1) % several_inputs.SHOPS]}
    inputs = load_inputs(several_inputs.make_model(), data, None, {"vary": "image"})
    assert split_rows(inputs, other, 0, {"vary": "image"}).usable.tolist() == list(range(4, 24))


def test_a_detector_sees_each_finding_with_the_fixed_inputs_of_its_seed(tmp_path):
    net = GraphBuilder((4, 4), (Input("image", (4, 4)), Input("meta", (2,))))
    last = net.add("rnn", ops.Recurrent("gru", 6))
    net.add("all", ops.Concatenate(), last, net.source("meta"))
    net.add("scores", ops.Dense(3), activation="softmax")
    train, test = ({"image": x["image"][..., 0], "meta": x["meta"]} for x in (TRAIN, TEST))
    model = Model(graph := net.graph(), initial_params(graph, 0))
    model = jaxcov.train(model, train, TRAIN_Y, learning_rate=0.03)
    settings = {"profile": (train, TRAIN_Y), "vary": "image", "k": 2, "m": 5}
    result = jaxcov.detect(model, test, TEST_Y, linf=40, rows="10:", out=tmp_path / "run", **settings)
    attack = jaxcov.load_run(tmp_path / "run/attack")
    with np.load(jaxcov.export(attack, tmp_path / "found") / "findings.npz") as file:
        found = {name: file[name] for name in test}
    answers = result.detector.score(model, found, vary="image").answers
    assert result.adversarial == len(answers) and (answers == attack.findings["got"][:, 0]).all()
    with pytest.raises(InputError, match="other inputs come from its seed"):
        jaxcov.detect(model, test, TEST_Y, adversarial=attack, **settings)
