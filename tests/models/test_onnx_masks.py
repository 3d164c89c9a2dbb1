"""Scores that a mask hides behind a huge number do not spoil the neurons."""

import numpy as np
import pytest

import jaxcov
from jaxcov.planning.inputs import load_inputs
from tests.models.onnx_graphs import assert_close, assert_survives_saving, runtime, trace_of, write

TOKENS = np.array([[3, 4, 5, 6], [7, 8, 0, 0], [2, 0, 0, 0]])
FLAGS = "flags = Cast<to=1>(attention_mask)  wide = Unsqueeze(flags, second)"
HIDING = {
    "added": f"{FLAGS}  gaps = Sub(one, wide)  bias = Mul(gaps, low)  hidden = Add(scores, bias)",
    "filled": f"{FLAGS}  seen = Equal(wide, one)  hidden = Where(seen, scores, low)",
    "causal": f"{FLAGS}  kept = Mul(scores, wide)  hidden = Add(kept, future)",
}


def attention(folder, hiding, low):
    text = f"""(int64[N,4] tokens, int64[N,4] attention_mask) => (y) {{
        e = Gather(table, tokens)  t = Transpose<perm=[0,2,1]>(e)  scores = MatMul(e, t)  {HIDING[hiding]}
        weights = Softmax(hidden)  y = MatMul(weights, e) }}"""
    low = np.float32(low)
    constants = {"one": np.float32(1), "low": low, "future": np.triu(np.full((4, 4), low), 1)}
    return write(folder, text, table=(9, 5), second=np.array([1]), **constants)


@pytest.mark.parametrize(
    ("hiding", "low"),
    [("added", np.finfo("f4").min), ("added", -1e4), ("filled", -np.inf), ("causal", -np.inf)],
)
def test_hidden_scores_are_no_activations(tmp_path, hiding, low):
    model = jaxcov.load_model(path := attention(tmp_path, hiding, low))
    assert_close(model(TOKENS), runtime(path, TOKENS, attention_mask=np.int64(TOKENS != 0)))
    assert np.abs(trace_of(model, TOKENS, lambda trace: only(model, trace).neurons())).max() < 100
    assert model.graph.neurons()["hidden"] == 4
    assert_survives_saving(model, tmp_path)


def only(model, trace):
    return trace._replace(layers={name: trace.layers[name] for name in model.graph.neurons()})


def test_padded_rows_count_in_coverage(tmp_path):
    result = jaxcov.measure(attention(tmp_path, "added", np.finfo("f4").min), TOKENS[1:], task="regression")
    assert result[0].covered and not result.not_finite


@pytest.mark.parametrize(
    ("rows", "padding"),
    [
        ([[0, 4, 5, 2], [0, 2, 1, 1]], 1),
        ([[3, 8, 8, 8], [4, 5, 6, 7]], 8),
        ([[3, 0, 5, 6], [4, 5, 6, 7]], "none"),
    ],
)
def test_the_padding_is_not_assumed_against_the_data(tmp_path, rows, padding):
    path, x = attention(tmp_path, "added", -1e4), np.array(rows)
    with pytest.raises(jaxcov.InputError, match="padding=0"):
        load_inputs(path, x, None, {"task": "regression"})
    inputs = load_inputs(path, x, None, {"task": "regression", "padding": padding})
    mask = np.int64(x != (-1 if padding == "none" else padding))
    assert_close(inputs.models[0](x), runtime(path, x, attention_mask=mask))
    assert inputs.settings["padding"] == padding
    load_inputs(path, x, None, {"task": "regression", "padding": 0})
