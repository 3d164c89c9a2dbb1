"""The states of Keras's recurrent layers, against its own cells called one step at a time."""

import jax
import keras
import numpy as np
import pytest
from keras import layers as L

import jaxcov
from jaxcov.graph.ops import OneHot
from tests.models.steps import REAL, TOKENS, VOCABULARY, assert_same, assert_wired, observed

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* does not support masking")


def imported(tokens, output, folder):
    source, rng = keras.Model(tokens, output), np.random.default_rng(0)
    source.set_weights([rng.normal(0, 0.5, weight.shape) for weight in source.weights])
    source.save(folder / "net.keras")
    model = jaxcov.load_model(folder / "net.keras")
    got, steps, answered = observed(model, TOKENS)
    assert_same(got, source.predict_on_batch(TOKENS))
    return model.graph, steps, answered


def assert_steps(got, layer, x, real=None, first=None):
    names = [name for name in "hc" if name in got]
    states, call = (
        first or [np.zeros((len(x), layer.units), np.float32)] * len(names),
        jax.jit(layer.cell.call),
    )
    for step in range(x.shape[1])[:: -1 if layer.go_backwards else 1]:
        counts = True if real is None else real[:, step, None]
        states = [np.where(counts, *pair) for pair in zip(call(x[:, step], states)[1], states, strict=True)]
        for name, state in zip(names, states, strict=True):
            assert_same(got[name][:, step], state)
    assert got["real"] is None if real is None else (got["real"] == real).all()
    return states


def test_both_directions_of_a_masked_layer_and_their_last_states(tmp_path):
    tokens, embed = keras.Input((5,)), L.Embedding(VOCABULARY, 3, mask_zero=True, name="embed")
    both = L.Bidirectional(L.LSTM(2, return_sequences=True, return_state=True), name="both")
    y, *last = both(embed(keras.ops.cast(tokens, "int32")))
    graph, steps, _ = imported(tokens, L.Concatenate()([L.GlobalMaxPooling1D()(y), *last]), tmp_path)
    assert_wired(graph, ["both:forward", "both:backward"], repeats=2)
    assert graph.embedding.name == "embed"
    for side in ("forward", "backward"):
        assert_steps(
            steps[f"both:{side}"], getattr(both, f"{side}_layer"), embed.get_weights()[0][TOKENS], REAL
        )


def test_an_encoder_and_a_stacked_decoder(tmp_path):
    tokens = keras.Input((5,), dtype="int32")
    x = keras.ops.one_hot(tokens, VOCABULARY)
    read = L.LSTM(3, go_backwards=True, return_state=True, name="read")
    write = L.LSTM(3, return_sequences=True, name="write")
    top = L.SimpleRNN(2, return_sequences=True, go_backwards=True, name="top")
    y = L.TimeDistributed(L.Dense(VOCABULARY, "softmax"))(top(write(x, initial_state=read(x)[1:])))
    graph, steps, _ = imported(tokens, y, tmp_path)
    assert_wired(graph, ["read", "write", "top:backward"], repeats=1)
    assert isinstance(graph.embedding.op, OneHot) and graph.nodes[-1].shape == (5, VOCABULARY)
    x = np.eye(VOCABULARY, dtype=np.float32)[TOKENS]
    assert_steps(steps["write"], write, x, first=assert_steps(steps["read"], read, x))
    assert_steps(steps["top:backward"], top, steps["write"]["h"])


def test_masking_of_features(tmp_path):
    tokens, gru = (
        keras.Input((5,)),
        L.GRU(2, reset_after=False, return_sequences=True, return_state=True, name="gru"),
    )
    y, h = gru(L.Masking()(L.Reshape((5, 1))(tokens)))
    graph, steps, _ = imported(tokens, L.Concatenate()([L.GlobalMaxPooling1D()(y), h]), tmp_path)
    assert_wired(graph, ["gru"])
    assert_steps(steps["gru"], gru, np.float32(TOKENS[..., None]), REAL)
