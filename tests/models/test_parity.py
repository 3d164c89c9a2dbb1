"""Imported modules give what the module gives on any values, and loading leaves the module as it was."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn
from torch.nn import functional as F

import jaxcov
from jaxcov import InputError
from tests.models.onnx_graphs import assert_close, normal, runtime, write
from tests.models.torch_nets import Lambda

# Whole quotients, ties, and numbers of both signs and of any size.
X = np.float32([[-82, -41, 0, 41, 123, 1], [-2.5, -0.5, 0.5, 1.5, 0.3, -0.3], *(normal(2, 6) * 1000)])


def in_place(x):
    y = x.clone()
    y //= 0.5
    y %= 7
    return y


@pytest.mark.parametrize(
    "functions",
    [
        [lambda x: x // 0.1, lambda x: x // -41, lambda x: 7 // (x.abs() + 1), in_place],
        [lambda x: x % 0.1, lambda x: x % -3, lambda x: torch.fmod(x, 3)],
        [lambda x: x.div(41, rounding_mode="floor"), lambda x: x.div(41, rounding_mode="trunc")],
        [lambda x: x.long() // 3, lambda x: x.long() % -3, lambda x: (x / 41).long(), lambda x: x.char()],
        [lambda x: x.round(), F.logsigmoid, lambda x: x[:, : -(-x.size(1) // 4)]],
    ],
    ids=["floor", "remainder", "modes", "integers", "others"],
)
def test_rounding_is_pytorchs(functions):
    module = Lambda(lambda m, x: torch.cat([each(x).float() for each in functions], 1))
    assert_close(jaxcov.load_model(module, 0 * X)(X), module(torch.from_numpy(X)).numpy())


def wrong_where(test):
    """A module whose export is wrong for some values alone."""

    def forward(m, x):
        return m.fc(torch.where(test(x), -x, x) if torch.onnx.is_in_onnx_export() else x)

    return Lambda(forward, fc=nn.Linear(6, 2))


@pytest.mark.parametrize("test", [lambda x: x < 0, lambda x: x > 100])
def test_an_export_that_is_wrong_for_extreme_values_is_refused(test):
    with pytest.raises(InputError, match="negative or large"):
        jaxcov.load_model(wrong_where(test), 0 * X)


@pytest.mark.parametrize(
    "function",
    [lambda x: (x * 1e3).sin(), lambda x: (3 * x).softmax(1).log(), lambda x: x.sqrt().relu()],
    ids=["chaotic", "underflow", "undefined"],
)
def test_rounding_and_undefined_values_are_no_reason_to_refuse(function):
    module = Lambda(lambda m, x: function(m.fc(x).abs() * x), fc=nn.Linear(6, 6))
    jaxcov.load_model(module, 0 * X)


def test_a_hash_beyond_float32_is_no_other_token(tmp_path):
    text = "(int64[N,1] x) => (y) { p = Mul(x, prime)  h = Mod(p, rows)  y = Gather(table, h) }"
    path, x = write(tmp_path, text, prime=np.int64(1_000_003), rows=np.int64(7), table=(7, 2)), [[5], [33]]
    y = jaxcov.load_model(path)(x)
    assert_close(y[0], runtime(path, np.int64(x))[0])
    assert np.isnan(y[1]).all()


def test_an_embedding_with_max_norm():
    module = nn.Sequential(nn.Embedding(50, 4, max_norm=1.0, padding_idx=0), nn.Flatten(), nn.Linear(20, 3))
    before, x = module[0].weight.clone(), torch.arange(50).reshape(10, 5)
    model = jaxcov.load_model(module, x[:1])
    assert torch.equal(module[0].weight, before)
    assert model.graph.vocabulary == 50
    assert_close(model(x.numpy()), module(x).detach().numpy())


class Restless(nn.Module):
    """Changes all that it can whenever it is called."""

    def __init__(self):
        super().__init__()
        self.fc, self.calls, self.seen = nn.Linear(6, 2), nn.Buffer(torch.zeros(())), {"inputs": []}
        self.plain, self.count = torch.zeros(1), 0

    def forward(self, x):
        self.calls += 1
        self.plain.add_(1)
        self.count += 1
        self.last = x
        self.seen["inputs"].append(x)
        self.fc.weight.data.clamp_(-0.1, 0.1)
        random.random(), np.random.rand(), torch.rand(1)
        return self.fc(x)


def test_loading_leaves_no_trace():
    module = Restless()
    module.fc.bias.grad = torch.ones(2)
    state, names, memory = copy.deepcopy(module.state_dict()), set(vars(module)), module.fc.weight.data_ptr()

    def generators():
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))

    before = generators()
    jaxcov.load_model(module, X)
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert (set(vars(module)), module.count, module.seen, module.plain.item()) == (
        names,
        0,
        {"inputs": []},
        0,
    )
    assert module.fc.weight.data_ptr() == memory and module.fc.bias.grad.sum() == 2 and module.training
    assert generators() == before


def test_lazy_layers_are_not_given_random_weights():
    with pytest.raises(InputError, match="lazy layers"):
        jaxcov.load_model(nn.LazyLinear(2), X)


def test_a_module_made_in_inference_mode():
    with torch.inference_mode():
        expected = (module := nn.Linear(6, 2))(torch.from_numpy(X[:2]))
    assert_close(jaxcov.load_model(module, X)(X[:2]), expected)


def test_loading_leaves_an_nnx_module_unchanged():
    class Net(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.fc, self.drop, self.seen = nnx.Linear(6, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), []

        def __call__(self, x):
            self.seen.append(1)
            return self.drop(self.fc(x // 0.5))

    model = jaxcov.load_model(net := Net(), X)
    assert not net.seen and not net.drop.deterministic and net.drop.rngs.count[...] == 0
    np.testing.assert_allclose(model(X), net.fc(X // 0.5), rtol=1e-5)


def test_flax_inputs_that_mix_only_when_large_are_refused():
    class Net(nnx.Module):
        def __call__(self, x):
            return x / x.max().clip(min=10)

    with pytest.raises(InputError, match="negative or large"):
        jaxcov.load_model(Net(), X)
