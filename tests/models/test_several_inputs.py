"""Models with several inputs and outputs give what their frameworks give."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxcov
from jaxcov.core.errors import InputError
from jaxcov.core.inputs import INTEGER, Input
from jaxcov.graph import ops
from jaxcov.graph.graph import GraphBuilder
from jaxcov.graph.module import feed_further
from tests import several_inputs

RNG = np.random.default_rng(0)
BATCH = {
    "image": RNG.random((4, 6, 6, 3), np.float32),
    "words": RNG.integers(1, 9, (4, 5)),
    "shop": RNG.integers(4, size=4),
}
CHANNELS_FIRST = BATCH | {"image": np.moveaxis(BATCH["image"], -1, 1).copy()}
TYPES = {"image": "float32", "words": "int32", "shop": "int32"}


def check(model, batch, expected):
    assert {each.name: (each.shape, each.dtype) for each in model.inputs} == {
        name: (x.shape[1:], TYPES[name]) for name, x in batch.items()
    }
    np.testing.assert_allclose(model(batch), expected, atol=1e-5)
    assert [model.graph.with_varied_input(name).vocabulary for name in TYPES] == [None, 9, 4]
    np.testing.assert_allclose(
        model.changed(graph=model.graph.with_varied_input("words"))(batch), expected, atol=1e-5
    )


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_keras(tmp_path, suffix):
    keras = pytest.importorskip("keras")
    layers = keras.layers
    shapes = {"image": (6, 6, 3), "words": (None,), "shop": ()}
    x = {name: keras.Input(shape, dtype=TYPES[name], name=name) for name, shape in shapes.items()}
    parts = [
        layers.Flatten()(layers.Conv2D(2, 3)(x["image"])),
        layers.GRU(3)(layers.Embedding(9, 2, mask_zero=True)(x["words"])),
        layers.Embedding(4, 2)(x["shop"]),
    ]
    hidden = layers.Concatenate()(parts)
    outputs = [layers.Dense(3, "softmax", name="kind")(hidden), layers.Dense(1, name="price")(hidden)]
    source = keras.Model(x if suffix == ".keras" else list(x.values()), outputs)
    source.save(path := tmp_path / f"m{suffix}")
    expected = source(BATCH if suffix == ".keras" else list(BATCH.values()))
    check(jaxcov.load_model(path, BATCH, output="kind"), BATCH, expected[0])
    # The length of the words is open, and is taken from the batch.
    np.testing.assert_allclose(jaxcov.load_model(path, output="price")(BATCH), expected[1], atol=1e-5)


@pytest.fixture(scope="module")
def torch_net():
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.out = torch.nn.Conv2d(3, 2, 3), torch.nn.Linear(36, 3)
            self.words, self.shops = torch.nn.Embedding(9, 2), torch.nn.Embedding(4, 2)

        def forward(self, image, words, shop):
            seen = self.conv(image).relu().flatten(1)
            hidden = torch.cat([seen, self.words(words).mean(1), self.shops(shop)], 1)
            return {"scores": self.out(hidden), "seen": seen}

    torch.manual_seed(0)
    net, tensors = Net().eval(), {name: torch.tensor(x) for name, x in CHANNELS_FIRST.items()}
    return net, tensors, {name: y.detach().numpy() for name, y in net(**tensors).items()}


def test_torch(torch_net):
    net, tensors, expected = torch_net
    model = jaxcov.load_model(net, tensors, output="scores")
    check(model, CHANNELS_FIRST, expected["scores"])
    assert list(model.graph.neurons()) == ["conv", "words", "shops", "out"]
    with pytest.raises(InputError, match="takes 'image', 'words', 'shop'; give the example as a dictionary"):
        jaxcov.load_model(net, tensors["image"])


def test_a_module_takes_its_inputs_from_the_data_and_is_checked_on_them(torch_net):
    from jaxcov.planning.inputs import load_inputs

    net, _, expected = torch_net
    inputs = load_inputs(net, BATCH, expected["scores"].argmax(axis=1), {"output": "scores"})
    assert inputs.models[0].original.checked
    x, fixed = inputs.inferred.domain.view(inputs.data.x), inputs.data.take_fixed(slice(None))
    np.testing.assert_allclose(inputs.subjects[0](x, fixed=fixed).output, expected["scores"], atol=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_onnx(tmp_path, torch_net):
    import torch

    net, tensors, expected = torch_net
    names = {"input_names": list(tensors), "output_names": list(expected)}
    axes = {name: {0: "batch"} for name in tensors} | {"words": {0: "batch", 1: "steps"}}
    path = tmp_path / "m.onnx"
    torch.onnx.export(net, tuple(tensors.values()), path, dynamo=False, dynamic_axes=axes, **names)
    model = jaxcov.load_model(path, tensors, output="scores")
    check(model, CHANNELS_FIRST, expected["scores"])
    jaxcov.save_model(model, tmp_path / "m.safetensors")
    check(jaxcov.load_model(tmp_path / "m.safetensors"), CHANNELS_FIRST, expected["scores"])
    # An output needs only the inputs that it reads.
    seen = jaxcov.load_model(path, output="seen")
    for x in (CHANNELS_FIRST["image"], CHANNELS_FIRST):
        np.testing.assert_allclose(seen(x), expected["seen"], atol=1e-5)


def test_a_given_attention_mask_keeps_padding_out_of_the_neurons():
    torch = pytest.importorskip("torch")

    class Attending(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.score = torch.nn.Embedding(9, 4), torch.nn.Linear(4, 1)

        def forward(self, input_ids, attention_mask):
            h = self.table(input_ids)
            weights = (self.score(h)[..., 0] + (1.0 - attention_mask) * -1e9).softmax(1)
            return (h * weights[..., None]).sum(1)

    mask = (np.arange(5) < np.array([[5], [3], [2], [4]])).astype(int)
    batch = {"input_ids": BATCH["words"], "attention_mask": mask}
    model = jaxcov.load_model(Attending(), batch)
    other = batch | {"input_ids": np.where(mask, BATCH["words"], 0)}
    profiles = [jaxcov.profile(model, each).ranges["table"] for each in (batch, other)]
    np.testing.assert_allclose(*profiles, atol=1e-6)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, image, words, shop, train=False):
        parts = [nn.Conv(2, (3, 3))(image).mean((1, 2)), nn.Embed(9, 2)(words).sum(1), nn.Embed(4, 2)(shop)]
        hidden = jnp.concatenate(parts, 1)
        return {"hidden": hidden, "scores": nn.Dense(3)(hidden)}


class TakesDictionary(nnx.Module):
    def __init__(self, rngs):
        self.words, self.shops = nnx.Embed(9, 3, rngs=rngs), nnx.Embed(4, 3, rngs=rngs)

    def __call__(self, batch):
        return batch["image"].mean((1, 2)) * self.words(batch["words"]).sum(1) + self.shops(batch["shop"])


def test_flax():
    variables = jax.jit(Linen().init)(jax.random.key(0), **BATCH)
    model = jaxcov.load_model(Linen(), BATCH, params=variables, output="scores")
    check(model, BATCH, jax.jit(Linen().apply)(variables, **BATCH)["scores"])
    module = TakesDictionary(nnx.Rngs(0))
    check(jaxcov.load_model(module, example=BATCH), BATCH, module(BATCH))


def test_ids_that_are_only_looked_up_stay_integers():
    net = GraphBuilder((1,), [Input("x", (1,)), Input("id", (), INTEGER), Input("count", (), INTEGER)])
    net.add("table", ops.Embedding(2**25, 1), net.source("id"))
    net.add("sum", ops.Merge("add"), net.add("flat", ops.Reshape()), net.source("count"))
    large = np.array([2**24 + 1], np.int32)
    ids, counts = feed_further(net.graph(), {"id": large, "count": large}).values()
    assert (ids.dtype, ids.item(), counts.dtype) == (np.int32, 2**24 + 1, np.float32)


def test_a_call_names_the_input_at_fault():
    model, data = several_inputs.make_model(), several_inputs.make_data(2)
    for x, message in [
        (data["image"], "takes a dictionary with a batch of each of 'image', 'meta', 'shop'"),
        ({"image": data["image"], "shop": data["shop"]}, "no array for the model's input 'meta'"),
        (data | {"meta": np.zeros((2, 4))}, r"'meta' takes rows of shape \(3,\), got \(4,\)"),
        (data | {"shop": np.zeros(3, int)}, "batches of one size"),
    ]:
        with pytest.raises(InputError, match=message):
            model(x)
