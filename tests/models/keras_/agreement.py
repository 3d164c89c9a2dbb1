"""Checks of an imported model against a folder that `recording` has filled."""

import jax
import numpy as np

import jaxcov
from jaxcov.backends.compiling import kernel
from jaxcov.backends.cpu.rules import lower, pack
from jaxcov.graph.module import GraphModule


def assert_close(got, expected, name=""):
    assert np.isfinite(expected).all(), name
    assert np.shape(got) == expected.shape, name
    np.testing.assert_allclose(got, expected, atol=1e-4, rtol=1e-5, err_msg=name)


def observed(model, graph, x):
    """The output, each layer's values, and the gradients for the input and the weights."""

    def score(x, params):
        x = jax.numpy.moveaxis(x, 1, -1) if graph.channels_first else x
        trace = GraphModule(graph).apply({"params": pack(graph, params)}, x)
        layers = {name: value.tiled(None).array for name, value in trace.layers.items()}
        return (trace.output * np.cos(np.arange(graph.outputs))).sum(), (trace.output, layers)

    gradients, seen = kernel(jax.grad(score, (0, 1), has_aux=True))(np.float32(x), model.params)
    return *seen, gradients


def assert_same_network(model, other):
    assert other.graph == model.graph
    jax.tree.map(np.testing.assert_array_equal, dict(other.params), dict(model.params))


def assert_agrees(folder, *, deeply=True):
    truth = dict(np.load(folder / "truth.npz"))
    x, output = truth.pop("x"), truth.pop("output")
    model = jaxcov.load_model(f"{folder / 'model.json'}@{folder / 'model.weights.h5'}")
    jaxcov.save_model(model, folder / "model.safetensors")
    for spec in (*folder.glob("model.keras"), folder / "model.h5", folder / "model.safetensors"):
        assert_same_network(model, jaxcov.load_model(spec))
    assert np.ptp(output, axis=0).max() > 1e-3, "the output hardly depends on the input"
    if not deeply:
        return assert_close(model(x), output)
    plain, layers, gradients = observed(model, model.graph, x)
    assert set(truth) <= {node.name for node in model.graph.nodes if not node.inner}
    for name in (node.name for node in model.graph.nodes if node.name in truth):
        moved = model.graph.channels_first and truth[name].ndim == 4
        assert_close(layers[name], np.moveaxis(truth[name], 1, -1) if moved else truth[name], name)
    assert model.graph.nodes[-1].shape == output.shape[1:]
    assert_close(plain.reshape(output.shape), output)
    assert all(np.isfinite(each).all() for each in jax.tree.leaves(gradients))
    if (lowered := lower(model.graph, "cpu", 8)) != model.graph:
        fast, _, fast_gradients = observed(model, lowered, x)
        assert_close(fast.reshape(output.shape), output)
        for got, expected in zip(*map(jax.tree.leaves, (fast_gradients, gradients)), strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-4 * max(1, np.abs(expected).max()))
