"""The states of Flax's recurrent layers, against its own cells called one step at a time."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxcov
from jaxcov.binding.pairing import mask_padding
from jaxcov.graph.ops import Embedding, OneHot
from tests.models.onnx_graphs import assert_survives_saving
from tests.models.steps import REAL, TOKENS, VOCABULARY, assert_same, assert_wired, observed
from tests.models.test_flax import Net, drawn, nnx_module, normal

X = normal(3, 5, 3)


def linen(body, x):
    """The model, the variables, and what the module gives."""
    variables = drawn(jax.eval_shape(Net(body).init, jax.random.key(0), x))
    model = jaxcov.load_model(Net(body), x[:1], params=variables)
    return model, variables["params"], jax.jit(Net(body).apply)(variables, x)


def assert_steps(got, call, x, real=None, reverse=False, first=None):
    """`call` is a cell, which is not shown any padding."""
    call, units = jax.jit(call), got["h"].shape[-1]
    for row in range(len(x)):
        zeros = np.zeros(units, np.float32)
        carry = first(row) if first else (zeros, zeros) if "c" in got else zeros
        for step in range(x.shape[1] if real is None else real[row].sum())[:: -1 if reverse else 1]:
            carry, h = call(carry, x[row, step])
            assert_same(got["h"][row, step], h)
            if "c" in got:
                assert_same(got["c"][row, step], carry[0])
    assert got["real"] is None if real is None else (got["real"] == real).all()


def bound(cell, params):
    return lambda carry, x: cell.apply({"params": params}, carry, x)


@pytest.mark.parametrize(
    ("kind", "settings", "name"),
    [
        (nn.LSTMCell, {}, "rnn"),
        (nn.GRUCell, {"reverse": True}, "rnn:backward"),
        (nn.SimpleCell, {"reverse": True, "keep_order": True, "time_major": True}, "rnn:backward"),
    ],
)
def test_linen_cells(kind, settings, name, tmp_path):
    def body(x):
        x = x.swapaxes(0, 1) if "time_major" in settings else x
        carry, y = nn.RNN(kind(4, name="cell"), return_carry=True, name="rnn", **settings)(x)
        y = y.swapaxes(0, 1) if "time_major" in settings else y
        return jnp.concatenate([y.reshape(len(y), -1), *jax.tree.leaves(carry)], 1)

    model, params, expected = linen(body, X)
    output, steps, _ = observed(model, X)
    assert_same(output, expected)
    assert_wired(model.graph, [name], repeats=kind is nn.LSTMCell)
    assert_steps(steps[name], bound(kind(4), params["cell"]), X, reverse="reverse" in settings)
    assert model.graph.neurons() == {"rnn": 4}
    if "time_major" not in settings:
        assert_survives_saving(model, tmp_path)


def test_lengths_mask_the_steps_and_the_output_at_padding_is_still_flaxs():
    def body(tokens):
        x, lengths = nn.Embed(VOCABULARY, 3, name="embed")(tokens), (tokens != 0).sum(1)
        cells = nn.OptimizedLSTMCell(4, name="ahead"), nn.GRUCell(2, name="back", gate_fn=nn.hard_sigmoid)
        x = nn.Bidirectional(*map(nn.RNN, cells), name="both")(x, seq_lengths=lengths)
        top = nn.RNN(nn.SimpleCell(2, activation_fn=nn.relu), reverse=True, return_carry=True, name="top")
        h, y = top(x, seq_lengths=lengths)
        return nn.Dense(VOCABULARY)(y + h[:, None])

    tokens = np.vstack([TOKENS, 0 * TOKENS[:1]])
    model, params, expected = linen(body, tokens)
    output, steps, answered = observed(model, tokens)
    assert_same(output, expected)
    steps, answered = jax.tree.map(lambda rows: rows[:-1], (steps, answered))  # without the empty row
    assert_wired(model.graph, ["both:forward", "both:backward", "top:backward"])
    assert isinstance(model.graph.embedding.op, Embedding) and (answered == REAL).all()
    assert mask_padding(model.graph) == 0
    x = params["embed"]["embedding"][TOKENS]
    assert_steps(steps["both:forward"], bound(nn.LSTMCell(4), params["ahead"]), x, REAL)
    back = bound(nn.GRUCell(2, gate_fn=nn.hard_sigmoid), params["back"])
    assert_steps(steps["both:backward"], back, x, REAL, reverse=True)


@pytest.mark.filterwarnings("ignore:jax.nn.one_hot input")
def test_first_states_one_hot_tokens_and_a_layer_that_is_called_twice():
    def body(tokens):
        x, rnn = jax.nn.one_hot(tokens, VOCABULARY), nn.RNN(nn.LSTMCell(4, name="cell"), name="rnn")
        carry, _ = rnn(x, initial_carry=(jnp.ones((len(x), 4)), x[:, 0, :4]), return_carry=True)
        return rnn(x, initial_carry=carry)

    model, params, expected = linen(body, TOKENS)
    output, steps, _ = observed(model, TOKENS)
    assert_same(output, expected)
    assert_wired(model.graph, ["rnn", "rnn:2"], repeats=1)
    assert model.graph.recurrent["rnn:2"].tied == "rnn" and isinstance(model.graph.embedding.op, OneHot)
    x = np.eye(VOCABULARY, dtype=np.float32)[TOKENS]
    cell = bound(nn.LSTMCell(4), params["cell"])
    assert_steps(steps["rnn"], cell, x, first=lambda row: (np.ones(4, np.float32), x[row, 0, :4]))


class Halved(nn.GRUCell):
    def __call__(self, carry, x):
        return super().__call__(carry / 2, x)


def test_other_cells_stay_opaque():
    def body(x):
        x = nn.RNN(nn.SimpleCell(3, residual=True))(x)
        x = nn.RNN(nn.SimpleCell(3, activation_fn=jnp.sin))(x)
        x = nn.RNN(nn.SimpleCell(3, carry_init=nn.initializers.ones))(x)
        return nn.RNN(Halved(2))(x)

    model = jaxcov.load_model(
        Net(body), X, params=drawn(jax.eval_shape(Net(body).init, jax.random.key(0), X))
    )
    assert not model.graph.recurrent and len(model.graph.neurons()) == 4


class Tagger(nnx.Module):
    def __init__(self, ahead, back, rngs):
        self.embed = nnx.Embed(VOCABULARY, 3, rngs=rngs)
        self.both = nnx.Bidirectional(nnx.RNN(ahead(3, 4, rngs=rngs)), nnx.RNN(back(3, 2, rngs=rngs)))

    def __call__(self, tokens):
        return self.both(self.embed(tokens), seq_lengths=(tokens != 0).sum(1))


@pytest.mark.parametrize("cells", [(nnx.LSTMCell, nnx.GRUCell), (nnx.SimpleCell, nnx.OptimizedLSTMCell)])
def test_nnx_cells(cells):
    module = nnx_module(lambda: Tagger(*cells, nnx.Rngs(0)))
    model = jaxcov.load_model(module, TOKENS)
    output, steps, _ = observed(model, TOKENS)
    assert_same(output, nnx.jit(Tagger.__call__)(module, TOKENS))
    assert_wired(model.graph, ["both:forward", "both:backward"])
    x, both = np.asarray(module.embed.embedding[...])[TOKENS], module.both
    assert_steps(steps["both:forward"], both.forward_rnn.cell.__call__, x, REAL)
    assert_steps(steps["both:backward"], both.backward_rnn.cell.__call__, x, REAL, reverse=True)
