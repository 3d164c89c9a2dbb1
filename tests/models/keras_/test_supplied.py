"""Layers and activations whose code the user supplies, judged against Keras itself."""

import sys

import jax.numpy as jnp
import keras
import numpy as np
import pytest
from keras import layers as L

import jaxcov
from jaxcov import InputError
from jaxcov.cli.main import main
from jaxcov.core import plugins
from tests.models.keras_.agreement import assert_close
from tests.models.keras_.editing import saved
from tests.tiers import in_tiers

X = np.float32(np.random.default_rng(0).normal(size=(5, 4, 3)))
TOKENS = np.array([[3, 1, 0, 0], [2, 4, 4, 1], [1, 0, 0, 0]])


@pytest.fixture(autouse=True)
def _no_other_plugins(monkeypatch):
    monkeypatch.setattr(plugins, "_ACTIVE", {})
    monkeypatch.setattr(plugins, "_BY_HASH", {})


class LayerScale(L.Layer):
    def __init__(self, power=1, **keywords):
        super().__init__(**keywords)
        self.power = power

    def build(self, shape):
        self.shift = self.add_weight(shape=(shape[-1],), name="shift", trainable=False)
        self.gain = self.add_weight(shape=(shape[-1],), name="gain")

    def call(self, x):
        return x * self.gain**self.power + self.shift

    def compute_output_shape(self, shape):
        return shape

    def get_config(self):
        return super().get_config() | {"power": self.power}


class Gate(L.Layer):
    def build(self, shape):
        self.squeeze, self.excite = L.Dense(2, name="down"), L.Dense(shape[-1], name="up")
        self.squeeze.build(shape)
        self.excite.build((None, 2))

    def call(self, x):
        return x * self.excite(keras.ops.tanh(self.squeeze(x)))


class MaskedSum(L.Layer):
    def call(self, x, mask=None):
        return keras.ops.sum(x * keras.ops.cast(mask, "float32")[..., None], axis=1)

    def compute_mask(self, x, mask=None):
        return None


def snake(x):
    return x + keras.ops.sin(x) ** 2


def shifted(x, by):
    return x + by


def layer_scale(x, weights, power):
    gain, shift = (each.reshape((1,) * (x.ndim - 1) + (-1,)) for each in weights)
    return x * gain**power + shift


def network(*layers, shape=(4, 3)):
    return keras.Sequential([L.Input(shape), *layers], name="net")


def agrees(net, path, x=X):
    model = jaxcov.load_model(saved(net, path))
    assert_close(model(x), np.asarray(net(x)))
    return model


@pytest.mark.parametrize("form", in_tiers(["a.keras", "a.h5"]))
def test_layers_with_and_without_weights_agree_with_keras(form, tmp_path):
    jaxcov.as_layer(layer_scale)
    jaxcov.as_layer(lambda x: x + jnp.sin(x) ** 2, name="snake")
    jaxcov.as_layer(lambda x, by: x + by, name="shifted")
    jaxcov.as_layer(lambda x, y: x * y[:, ::-1], name="mix_up")
    x = L.Input((4, 3))
    y = LayerScale(2, name="first")(L.Dense(3, snake, name="hidden")(x))
    y = L.Lambda(lambda pair: pair[0] * pair[1][:, ::-1], name="mix-up")([y, x])
    y = keras.Sequential([L.Dense(2), LayerScale(), L.Lambda(shifted, arguments={"by": 0.5})], name="inside")(
        y
    )
    y = L.TimeDistributed(LayerScale(3), name="each")(y)
    net = keras.Model(x, L.Dense(2)(L.Flatten()(y)))
    model = agrees(net, tmp_path / form)
    layers = jaxcov.activations(model, X, layers="^(hidden|first)")
    assert list(layers) == ["hidden", "first"]
    assert "hidden:linear" not in model.graph.neurons(None, None)
    assert {key for key in model.find_tying().frozen if key[0] == "first"} == {
        ("first", "weight0"),
        ("first", "weight1"),
    }


@pytest.mark.integration
def test_a_function_sees_the_channels_where_keras_has_them(tmp_path):
    jaxcov.as_layer(lambda x: x[:, ::-1, 1:] * 2, name="turn")
    first = {"data_format": "channels_first"}
    turn = L.Lambda(lambda x: x[:, ::-1, 1:] * 2, name="turn")
    net = network(L.Conv2D(2, 2, **first), turn, L.Conv2D(2, 1, **first), L.Flatten(), shape=(3, 5, 4))
    model = agrees(net, tmp_path / "a.keras", np.float32(np.random.default_rng(0).normal(size=(2, 3, 5, 4))))
    assert model.graph.shapes["turn"] == (3, 3, 2)


@pytest.mark.integration
def test_the_weights_of_layers_within_a_layer_go_by_name(tmp_path):
    jaxcov.as_layer(lambda x, weights: x * weights["kernel"], name="gate")
    net = network(L.Flatten(), Gate())
    with pytest.raises(
        InputError, match=r"KeyError.*a dictionary of 'excite/vars/0' \(2, 12\), 'excite/vars/1'"
    ):
        jaxcov.load_model(saved(net, tmp_path / "a.keras"))

    @jaxcov.as_layer
    def gate(x, weights):
        hidden = jnp.tanh(x @ weights["squeeze/vars/0"] + weights["squeeze/vars/1"][None])
        return x * (hidden @ weights["excite/vars/0"] + weights["excite/vars/1"][None])

    agrees(net, tmp_path / "b.keras")


@pytest.mark.integration
def test_it_asks_whether_a_layer_hands_a_mask_on(tmp_path):
    def masked_sum(x, mask):
        return jnp.where(mask[..., None], x, 0).sum(axis=1)

    net = network(L.Embedding(5, 2, mask_zero=True), MaskedSum(), L.Dense(2), shape=(4,))
    jaxcov.as_layer(masked_sum)
    with pytest.raises(InputError, match="keeps_mask"):
        jaxcov.load_model(saved(net, tmp_path / "a.keras"))
    jaxcov.as_layer(masked_sum, keeps_mask=False)
    agrees(net, tmp_path / "b.keras", TOKENS)
    jaxcov.as_layer(lambda x: x + 1, name="more", keeps_mask=True)
    more = L.Lambda(lambda x: x + 1, mask=lambda x, mask: mask, name="more")
    net = network(L.Embedding(5, 2, mask_zero=True), more, L.GlobalAveragePooling1D(), shape=(4,))
    agrees(net, tmp_path / "c.keras", TOKENS)


def test_a_refusal_tells_each_cause_once_and_how_to_supply_the_code(tmp_path):
    layers = [L.Lambda(lambda x: x, name=f"step{n}") for n in range(5)]
    with pytest.raises(InputError) as caught:
        jaxcov.load_model(saved(network(*layers, L.Dense(2, snake, name="last")), tmp_path / "a.h5"))
    heading, lambdas, dense, advice, _ = str(caught.value).splitlines()
    assert heading.endswith("6 layers are not supported:")
    assert lambdas.startswith("  'step0', 'step1', 'step2' and 2 more (5 Lambda): its function is code")
    assert dense == "  'last' (Dense): activation='snake' is not supported"
    assert "@jaxcov.as_layer(name='step0')" in advice


@pytest.mark.integration
def test_a_function_serves_neither_a_known_layer_nor_every_lambda(tmp_path):
    jaxcov.as_layer(lambda x: 0 * x, name="dense")
    jaxcov.as_layer(lambda x: 2 * x, name="lambda")
    agrees(network(L.Dense(2, name="dense"), L.Lambda(lambda x: 2 * x, name="lambda")), tmp_path / "a.keras")
    with pytest.raises(InputError, match="'lambda_1'"):
        jaxcov.load_model(saved(network(L.Lambda(lambda x: 3 * x, name="lambda_1")), tmp_path / "b.keras"))


@pytest.mark.integration
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x, "2 weights, so the layer layerscale needs a parameter named weights"),
        (lambda x, weights: np.tanh(x), r"\(LayerScale\): the layer layerscale fails.*write it in jax.numpy"),
        (lambda x, weights: (x, x), "must return one array"),
        (lambda x, weights, rate: x, "missing 1 required positional argument: 'rate'"),
    ],
)
def test_a_mistake_in_a_function_is_named(function, message, tmp_path):
    jaxcov.as_layer(function, name="LayerScale")
    with pytest.raises(InputError, match=message):
        jaxcov.load_model(saved(network(LayerScale()), tmp_path / "a.keras"))


@pytest.mark.integration
def test_a_model_in_memory_checks_the_function():
    net = network(L.Lambda(lambda x: keras.ops.clip(x, -6, 6), name="limit"))
    jaxcov.as_layer(lambda x: jnp.minimum(x, 6), name="limit")
    with pytest.raises(InputError, match="check the layer limit against the Keras code"):
        jaxcov.load_model(net)
    jaxcov.as_layer(lambda x: jnp.clip(x, -6, 6), name="limit")
    assert_close(jaxcov.load_model(net)(9 * X), np.asarray(net(9 * X)))


@pytest.mark.integration
def test_a_run_records_the_function_and_a_replay_asks_for_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    net = network(L.Dense(8, snake), L.Dense(3), shape=(6,))
    saved(net, tmp_path / "net.keras")
    np.save("x.npy", np.float32(np.random.default_rng(0).normal(size=(20, 6))))
    code = (
        "import jax.numpy as jnp, jaxcov\n@jaxcov.as_layer\ndef snake(x):\n    return x + jnp.sin(x) ** {}\n"
    )
    for name, power in (("right_snake", 2), ("other_snake", 4)):
        (tmp_path / f"{name}.py").write_text(code.format(power))
    flags = ["--model=net.keras", "--plugin=right_snake.py"]
    assert main(["inspect", *flags]) == 0
    assert (
        main(["generate", *flags, "--method=bim", "--data=x.npy", "--task=classes", "--linf=1", "--out=run"])
        == 0
    )
    run = jaxcov.load_run("run")
    assert [(each["role"], each["name"]) for each in run.summary["plugins"]] == [("layer", "snake")]
    assert len(run.findings["x"])
    assert (np.asarray(net(run.findings["x"])).argmax(axis=1) != run.findings["expected"]).all()
    for extra, status, message in (
        ([], 2, "the run used the layer snake"),
        (["--plugin=other_snake.py"], 2, "is not what the run used"),
        (["--plugin=right_snake.py"], 0, "each still fails"),
    ):
        plugins._ACTIVE.clear()
        plugins._BY_HASH.clear()
        assert main(["replay", "run", *extra]) == status
        assert message in "".join(capsys.readouterr())
