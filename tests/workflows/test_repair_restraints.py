"""Training keeps to what the model's own framework would: frozen weights stay, and constraints hold."""

import pickle
import threading

import flax.linen as linen
import jax
import keras
import numpy as np
import pytest
import safetensors.torch
import torch
from flax import nnx
from keras import constraints as C
from keras import layers as L
from torch import nn
from torch.nn.utils import parametrize, prune

import jaxcov
from jaxcov.core.errors import InputError
from tests.models.keras_.architectures import randomised
from tests.models.keras_.conftest import _no_random_initial_weights  # noqa: F401
from tests.models.rewriting import assert_close, rewritten
from tests.tiers import in_tiers

X = np.float32(np.random.default_rng(0).normal(size=(80, 3)))
Y = (X[:, 0] > 0).astype(int)
TOKENS = np.random.default_rng(0).integers(0, 6, (4, 3))
QUICK = {"method": "bim", "linf": 4, "rounds": 1, "learning_rate": 0.1, "batch_size": 16, "min_accuracy": 0}


def repaired(model, **settings):
    y = np.asarray(jaxcov.load_model(model, X)(X)).argmax(axis=1)
    return jaxcov.repair(model, X[:20], y[:20], profile=(X[20:], y[20:]), **QUICK | settings)


def frozen_in(spec):
    model = jaxcov.load_model(spec)
    return model.find_tying().list_frozen(model.graph)


def saved(path, *layers, shape=(3,)):
    (net := randomised(keras.Sequential([L.Input(shape), *layers]))).compile("sgd", "categorical_hinge")
    net.save(path)
    return net


@pytest.mark.integration
@pytest.mark.parametrize("out", [None, "new.keras"])
def test_repair_of_a_loaded_keras_model(out, tmp_path):
    base = keras.Sequential([L.Dense(4, name="a"), L.BatchNormalization(name="b")], name="base")
    base.trainable = False
    last = L.Dense(2, kernel_constraint=C.NonNeg(), bias_constraint=C.MaxNorm(0.1), name="c")
    net = saved(tmp_path / "net.keras", base, last)
    model = jaxcov.load_model(tmp_path / "net.keras")
    result = repaired(model, out=out and tmp_path / out)
    assert result.frozen == ("base/a/kernel", "base/a/bias", "base/b/gamma", "base/b/beta")
    for layer in ("base/a", "base/b"):
        np.testing.assert_equal(result.model.params[layer], model.params[layer])
    kernel, bias = result.model.params["c"]["kernel"], result.model.params["c"]["bias"]
    assert kernel.min() == 0 < kernel.max() and np.linalg.norm(bias) < 0.1001
    if out:
        wanted = [*net.get_weights()[:-2], kernel, bias]
        np.testing.assert_equal(keras.models.load_model(result.path).get_weights(), wanted)


def test_train_keeps_frozen_statistics_and_hands_the_tying_on(tmp_path):
    layers = [L.BatchNormalization(name="a", trainable=False), L.BatchNormalization(name="b")]
    saved(tmp_path / "net.h5", *layers, L.Dense(2, kernel_constraint=C.UnitNorm(), name="c"))
    before = jaxcov.load_model(tmp_path / "net.h5")
    after = jaxcov.train(before, X, Y, epochs=1, out=tmp_path / "new.safetensors")
    np.testing.assert_equal(after.params["a"], before.params["a"])
    assert not np.array_equal(after.params["b"]["moving_mean"], before.params["b"]["moving_mean"])
    np.testing.assert_allclose(np.linalg.norm(after.params["c"]["kernel"], axis=0), 1, 1e-5)
    assert jaxcov.load_model(tmp_path / "new.safetensors").find_tying() == before.find_tying()


def test_constraints_give_what_keras_gives(tmp_path):
    low, rows = C.MinMaxNorm(3, 4, rate=0.5, axis=[0, 1]), C.MaxNorm(0.2, axis=-1)
    layers = [
        L.Embedding(6, 4, embeddings_constraint=C.UnitNorm(axis=1)),
        L.DepthwiseConv1D(2, depth_multiplier=2, depthwise_constraint=rows),
        L.SeparableConv1D(3, 1, depthwise_constraint=C.NonNeg(), pointwise_constraint=low),
        L.Conv1DTranspose(2, 2, kernel_constraint=rows, bias_constraint="non_neg"),
        L.PReLU(alpha_constraint=C.MaxNorm(0.1, axis=None)),
        L.LayerNormalization(gamma_constraint=C.UnitNorm(), beta_constraint=C.NonNeg()),
        L.TimeDistributed(L.Dense(2, kernel_constraint=C.MaxNorm(0.1))),
        L.Bidirectional(
            L.GRU(2, return_sequences=True, recurrent_constraint=rows, bias_constraint=low),
            backward_layer=L.LSTM(2, return_sequences=True, go_backwards=True, kernel_constraint=rows),
        ),
        L.RNN(L.SimpleRNNCell(2, recurrent_constraint=C.UnitNorm())),
    ]
    net = saved(tmp_path / "net.keras", *layers)
    model = jaxcov.load_model(tmp_path / "net.keras")
    for weight in net.weights:
        weight.assign(weight.constraint(weight) if weight.constraint else weight)
    net.save(tmp_path / "kept.keras")
    wanted = jaxcov.load_model(tmp_path / "kept.keras").params
    jax.tree.map(assert_close, jax.jit(model.find_tying().project)(model.params), wanted)


class NonNeg(C.Constraint):
    pass


def test_a_constraint_of_the_users_own_is_refused_unless_its_layer_is_frozen(tmp_path):
    saved(tmp_path / "a.keras", L.Dense(2, kernel_constraint=NonNeg(), name="d"))
    with pytest.raises(InputError, match="cannot keep the constraint NonNeg on d/kernel"):
        repaired(tmp_path / "a.keras")
    saved(tmp_path / "b.keras", L.Dense(2, kernel_constraint=NonNeg(), trainable=False), L.Dense(2))
    model = jaxcov.load_model(tmp_path / "b.keras")
    model.find_tying().check_trainable(model.graph, "b")


def test_which_keras_weights_are_frozen(tmp_path):
    base = keras.Sequential([L.Dense(2, name="a"), L.Dense(2, name="b")], name="base")
    base.trainable, base.layers[1].trainable = False, True
    cell = L.RNN(L.SimpleRNNCell(2, use_bias=False, trainable=False), name="c")
    net = saved(tmp_path / "a.keras", base, cell, shape=(2, 3))
    assert frozen_in(tmp_path / "a.keras") == [
        "base/a/kernel",
        "base/a/bias",
        "c/kernel",
        "c/recurrent_kernel",
    ]
    net.trainable = False
    net.save(tmp_path / "b.keras")
    assert frozen_in(tmp_path / "b.keras") == []


def test_a_frozen_variable_changes_the_order_of_an_h5_file(tmp_path):
    net = saved(tmp_path / "a.keras", L.BatchNormalization(name="n"))
    net.layers[0].gamma.trainable = False
    net.save(tmp_path / "a.h5")
    assert_close(jaxcov.load_model(tmp_path / "a.h5")(X), net(X))
    assert frozen_in(tmp_path / "a.h5") == ["n/gamma"]


def test_a_zoo_architecture_takes_the_files_own_tying(tmp_path):
    saved(tmp_path / "a.h5", L.Dense(200, "relu", trainable=False), L.Dense(200, "relu"), L.Dense(2))
    first = next(iter(jaxcov.load_model(spec := f"pdf1@{tmp_path / 'a.h5'}").params))
    assert frozen_in(spec) == [f"{first}/kernel", f"{first}/bias"]


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


@pytest.mark.integration
@pytest.mark.parametrize("out", [None, "new.safetensors"])
def test_repair_moves_only_the_free_bias_of_a_module(out, tmp_path):
    net = mlp()
    net[0].requires_grad_(False)
    net[2].weight.requires_grad_(False)
    result = repaired(net, out=out and tmp_path / out)
    moved = np.asarray(result.model(X)) - net(torch.from_numpy(X)).detach().numpy()
    assert np.allclose(moved, moved[0], atol=1e-5) and np.abs(moved).max() > 1e-3
    if out:
        written = safetensors.torch.load_file(result.path)
        assert [name for name, old in net.state_dict().items() if not old.equal(written[name])] == ["2.bias"]


def test_a_model_keeps_the_tying_that_its_module_had(tmp_path):
    net = mlp()
    net[0].weight.requires_grad_(False)
    net.lock = threading.Lock()  # which can be neither copied nor pickled
    model = jaxcov.load_model(net, X)
    net.requires_grad_(True)
    net[2] = nn.Linear(4, 5)
    jaxcov.save_model(model, tmp_path / "a.safetensors")
    for spec in (
        model,
        model.changed(tying=pickle.loads(pickle.dumps(model.tying))),
        tmp_path / "a.safetensors",
    ):
        assert frozen_in(spec) == ["0/kernel"]


def test_layers_that_a_module_runs_without_gradients_stay():
    class Probed(nn.Sequential):
        def forward(self, x):
            with torch.no_grad():
                x = self[1](self[0](x))
            return self[2](x)

    assert frozen_in((Probed(*mlp()), X)) == ["0/kernel", "0/bias"]
    assert frozen_in((net := mlp().requires_grad_(False), X)) == []
    assert not net[0].weight.requires_grad


class Clamped(nn.Module):
    def forward(self, weight):
        return weight.clamp(-9, 9)


class Positive(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight.abs(), self.bias)


def test_padding_rows_masks_and_parametrizations_are_kept(tmp_path):
    torch.manual_seed(0)
    table, pruned, clamped = nn.Embedding(6, 2, padding_idx=1), nn.Linear(6, 4), nn.Linear(4, 4)
    prune.l1_unstructured(pruned, "weight", 0.5)
    parametrize.register_parametrization(clamped, "weight", Clamped())
    net = nn.Sequential(table, nn.Flatten(), pruned, clamped, Positive(4, 2))
    net[4].weight.data.abs_()
    frozen = ["part of 0/embeddings", "part of 2/kernel", "3/kernel", "4/kernel"]
    assert frozen_in((net, TOKENS)) == frozen
    wanted, found = rewritten((net, TOKENS), TOKENS, out := tmp_path / "new.safetensors")
    net.load_state_dict(safetensors.torch.load_file(out))
    assert_close(net(torch.from_numpy(TOKENS)).detach(), wanted)
    assert found == frozen and not table.weight[1].any()


def test_a_frozen_bias_takes_no_share_of_a_sum(tmp_path):
    class Reader(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0][:, -1]

    for name in ("bias_ih_l0", "bias_hh_l0"):
        net, x = Reader(3, 2, batch_first=True), X[:8].reshape(4, 2, 3)
        frozen = getattr(net, name).requires_grad_(False)
        assert rewritten((net, x), x, out := tmp_path / f"{name}.safetensors")[1] == []
        assert safetensors.torch.load_file(out)[name].equal(frozen)


def test_flax_variables_that_are_no_parameters_stay():
    class Projected(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(2, name="out")(x @ self.variable("constants", "w", np.eye, 3).value)

    own = {"out": {"kernel": X[:3, :2], "bias": X[3, :2]}}
    first, last = (nnx.Linear(3, 3, rngs=nnx.Rngs(0)) for _ in range(2))
    first.kernel = nnx.Variable(first.kernel[...])
    assert frozen_in((nnx.Sequential(first, last), X)) == ["layers/0/kernel"]
    model = jaxcov.load_model((Projected(), {"params": own, "constants": {"w": X[4:7]}}, X))
    moved = model.find_tying()(jax.tree.map(np.ones_like, model.params))
    assert sum(each.sum() for each in jax.tree.leaves(moved)) == 8


@pytest.mark.parametrize("wrap", in_tiers([lambda net: net, torch.jit.script]))
def test_layers_that_happen_to_be_equal_are_trained_apart(wrap):
    net = nn.Sequential(nn.LayerNorm(3), nn.Linear(3, 3), nn.LayerNorm(3))
    model = jaxcov.load_model(wrap(net), X)
    assert not any(node.tied for node in model.graph.nodes) and frozen_in(model) == []
