"""The attributes and optional inputs of RNN, GRU and LSTM, against ONNX Runtime."""

import numpy as np
import pytest

import jaxcov
from tests.models.onnx_graphs import assert_close, normal, runtime, write

BLOCKS = {"RNN": 1, "GRU": 3, "LSTM": 4}
BOTH = 'direction="bidirectional"'
CASES = [
    ("RNN", 'direction="reverse", activations=["Relu"]', "b"),
    ("RNN", f"{BOTH}, clip=0.4", "b, lengths, h"),
    ("GRU", "linear_before_reset=1", "b, lengths"),
    ("GRU", f"{BOTH}, linear_before_reset=1, clip=0.5", "b, , h"),
    ("GRU", 'activations=["HardSigmoid","Softsign"], activation_alpha=[0.3], activation_beta=[0.4]', "b"),
    ("GRU", 'direction="reverse", clip=0.6', ", lengths"),
    ("LSTM", 'direction="forward"', ", , , c"),
    ("LSTM", BOTH, "b, lengths, h, c, p"),
    ("LSTM", "clip=0.3", "b, , h, c, p"),
    ("LSTM", 'activations=["HardSigmoid","Tanh","Tanh"]', "b"),
    (
        "LSTM",
        f'{BOTH}, activations=["Sigmoid","ScaledTanh","LeakyRelu","HardSigmoid","Elu","Affine"], '
        "activation_alpha=[0.9,0.2,0.3,0.8,0.7], activation_beta=[1.1,0.45,0.1]",
        "b",
    ),
]


@pytest.mark.parametrize(("cell", "attributes", "inputs"), CASES)
def test_every_output_matches_the_runtime(tmp_path, cell, attributes, inputs):
    """The lengths and the first h are computed from the input, and the first c is a constant."""
    sides, width, lstm = 1 + (BOTH in attributes), 4 * BLOCKS[cell], cell == "LSTM"
    text = f"""(float[N,5,3] x) => (y) {{
        t = Transpose<perm=[1,0,2]>(x)  peaks = ReduceMax<axes=[2], keepdims=0>(x)
        best = ArgMax<axis=1, keepdims=0>(peaks)  count = Add(best, one)  lengths = Cast<to=6>(count)
        mean = ReduceMean<axes=[0]>(t)  h = MatMul(mean, start)  size = Shape(h)  c = Expand(cell, size)
        all, last {", kept" * lstm} = {cell}<hidden_size=4, {attributes}>(t, w, r, {inputs})
        states = Concat<axis=0>(last {", kept" * lstm})  rows = Transpose<perm=[1,0,2]>(states)
        steps = Transpose<perm=[2,0,1,3]>(all)  f = Flatten(rows)  g = Flatten(steps)
        y = Concat<axis=1>(f, g)
    }}"""
    weights = {"w": (sides, width, 3), "r": (sides, width, 4), "b": (sides, 2 * width), "p": (sides, 12)}
    path = write(tmp_path, text, 14, one=np.int64(1), start=(sides, 3, 4), cell=(sides, 1, 4), **weights)
    x = normal(6, 5, 3)
    assert_close(jaxcov.load_model(path)(x), runtime(path, x))


@pytest.mark.parametrize("batch", ["N", "1", "2"])
def test_a_graph_that_takes_steps_first_is_given_its_batch_first(tmp_path, batch):
    text = f"(float[5,{batch},3] x) => (y) {{ all = GRU<hidden_size=4>(x, w, r)  y = Squeeze(all, axis) }}"
    path = write(tmp_path, text, w=(1, 12, 3), r=(1, 12, 4), axis=np.int64([1]))
    model, x = jaxcov.load_model(path), normal(4 if batch == "N" else int(batch), 5, 3)
    assert [(node.name, node.shape) for node in model.graph.nodes] == [("all", (5, 4))]
    assert_close(model(x), runtime(path, x.swapaxes(0, 1).copy()).swapaxes(0, 1))
