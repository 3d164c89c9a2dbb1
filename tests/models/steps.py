"""Reading and checking what an imported recurrent model does at each step."""

import jax
import numpy as np

from jaxcov.graph.ops import Recurrent
from tests.models.onnx_graphs import trace_of

TOKENS = np.array([[1, 2, 3, 4, 5], [3, 10, 5, 0, 0], [7, 0, 0, 0, 0]])
REAL = TOKENS != 0
VOCABULARY = 11


def observed(model, x):
    """The output; each run's vectors and its flags of real steps, batch first; and the output's flags."""

    def read(trace):
        steps = {name: {**run.vectors, "real": run.real} for name, run in trace.steps.items()}
        return trace.output, jax.tree.map(lambda a: a.swapaxes(0, 1), steps), trace.answered

    output, steps, answered = jax.device_get(trace_of(model, x, read))
    return (
        output.reshape(len(x), *model.graph.nodes[-1].shape),
        {name: steps[name] for name in model.graph.recurrent},
        answered,
    )


def assert_same(got, expected):
    assert np.shape(got) == np.shape(expected)
    np.testing.assert_allclose(got, expected, atol=1e-5, rtol=0)


def assert_wired(graph, names, repeats=0):
    """The runs have these names and read the input's steps. `repeats` further ones give an LSTM's last c."""
    assert list(graph.recurrent) == names
    others = [n for n in graph.nodes if isinstance(n.op, Recurrent) and n.name not in graph.recurrent]
    assert [(node.op.result, node.tied in names) for node in others] == [("cell", True)] * repeats
    for name, node in graph.recurrent.items():
        assert node.inputs[0] in graph.stepwise
        if forward := graph.recurrent.get(name.replace(":backward", ":forward")):
            assert forward.inputs[0] == node.inputs[0]
        assert node.op.reverse or not name.endswith(":backward")
