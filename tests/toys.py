"""Models small enough to work through by hand."""

import numpy as np

import jaxcov
from jaxcov.graph import ops
from jaxcov.graph.graph import GraphBuilder


def dense_model(*layers, shape=None, name="toy"):
    """From (kernel, bias, activation) triples; the layers are called d0, d1, ..."""
    net, params = GraphBuilder(shape or (len(layers[0][0]),)), {}
    if shape:
        net.add("flatten", ops.Reshape())
    for index, (kernel, bias, activation) in enumerate(layers):
        net.add(f"d{index}", ops.Dense(len(bias)), activation=activation)
        params[f"d{index}"] = {"kernel": np.float32(kernel), "bias": np.float32(bias)}
    return jaxcov.Model(net.graph(), params, name=name)


def threshold_model(weights, level, shape=None):
    """Says class 1 when weights · x is above `level`."""
    kernel = np.outer(weights, [-0.5, 0.5])
    return dense_model((kernel, [level / 2, -level / 2], "softmax"), shape=shape, name=f"above{level:g}")


def random_params(graph, rng):
    def draw(name, shape):
        values = rng.normal(size=shape) / np.sqrt(np.prod(shape[:-1]))
        return np.float32(np.abs(values) + 0.5 if name == "moving_variance" else values)

    return {
        layer: {name: draw(name, weight.shape) for name, weight in weights.items()}
        for layer, weights in graph.weights.items()
    }


def echo_model(width, classes=2):
    """Its layer d0 repeats the input, and d1 votes for the largest of the first `classes` values."""
    hidden, out = (np.eye(width), np.zeros(width), "linear"), np.eye(width, classes)
    return dense_model(hidden, (out, np.zeros(classes), "linear"), name="echo")
