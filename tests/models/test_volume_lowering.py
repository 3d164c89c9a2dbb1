"""3-D convolutions as 2-D ones, against XLA's own."""

import jax
import numpy as np
import pytest

from jaxcov.backends.cpu.rules import lower
from jaxcov.graph import ops
from jaxcov.graph.cost import estimate_work
from jaxcov.graph.graph import GraphBuilder
from tests.models.test_lowering import assert_close, observe
from tests.toys import random_params


@pytest.mark.parametrize("kind", [ops.Conv, ops.ConvTranspose])
@pytest.mark.parametrize(
    ("size", "stride", "padding", "dilation", "groups"),
    [
        ((3, 3, 2), (1, 2, 2), ((1, 1), (1, 0), (0, 2)), (1, 1, 1), 1),
        ((2, 1, 3), (3, 1, 2), ((0, 3), (0, 0), (1, 1)), (2, 1, 2), 2),
        ((1, 2, 2), (2, 2, 1), ((0, 0), (0, 1), (0, 0)), (1, 2, 1), 2),
    ],
)
def test_values_and_gradients_are_unchanged(kind, size, stride, padding, dilation, groups):
    net, rng = GraphBuilder((6, 5, 7, 4)), np.random.default_rng(0)
    net.add("volume", kind(size, stride, padding, 6, dilation, groups), activation="tanh")
    net.add("flat", ops.Reshape())
    net.add("scores", ops.Dense(3))
    graph = net.graph()
    params, x = random_params(graph, rng), np.float32(rng.normal(size=(2, *graph.input_shape)))
    lowered = lower(graph, "cpu", batch=2)
    assert_close(observe(lowered, params, x), observe(graph, params, x))
    (convolution,) = (
        step
        for step in jax.make_jaxpr(lowered.nodes[0].op)(params["volume"], x).eqns
        if step.primitive.name == "conv_general_dilated"
    )
    assert len(convolution.params["window_strides"]) == 2


def test_the_work_counts_each_multiplication():
    net = GraphBuilder((4, 8, 8, 3))
    net.add("volume", ops.Conv((2, 3, 3), (1, 1, 1), ((0, 0),) * 3, 5, (1, 1, 1)))
    graph = net.graph()
    assert estimate_work(graph) - 32 * graph.activations == (3 * 6 * 6 * 5) * (2 * 3 * 3 * 3)
