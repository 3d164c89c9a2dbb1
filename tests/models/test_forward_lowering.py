"""The rewrites for passes without a gradient, against the plain graph on random shapes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcov.backends.compiling import kernel
from jaxcov.backends.cpu import forward
from jaxcov.backends.cpu.rules import lower, pack
from jaxcov.graph import ops
from jaxcov.graph.graph import GraphBuilder
from jaxcov.graph.module import GraphModule
from tests.models.test_lowering import assert_close
from tests.models.test_lowering import observe as with_gradients
from tests.tiers import in_tiers
from tests.toys import random_params

pytestmark = pytest.mark.usefixtures("optimised")

VALID, SEEDS = ((0, 0), (0, 0)), range(10)


@functools.cache
def random_graph(seed):
    rng = np.random.default_rng(seed)

    def sizes(*choices):
        return tuple(int(n) for n in rng.choice(choices, 2))

    def add(op, *inputs, activations=("linear", "relu", "tanh"), **settings):
        return net.add(f"n{len(net.nodes)}", op, *inputs, activation=str(rng.choice(activations)), **settings)

    def conv(features, size=(3, 3), stride=(1, 1), dilation=(1, 1), groups=1, *, same=True):
        return add(ops.Conv(size, stride, VALID, features, dilation, groups, rng.random() < 0.7), same=same)

    def residual(x, channels):
        conv(16), add(ops.BatchNorm()), conv(channels), add(ops.Merge("add"), net.last, x)

    def excite(x, channels):
        add(ops.GlobalPool(str(rng.choice(["mean", "max"])), True)), conv(channels, (1, 1))
        add(ops.Merge("multiply"), *rng.permutation([x, net.last]).tolist())

    blocks = [
        residual,
        excite,
        lambda x, channels: conv(17, same=False),
        lambda x, channels: (
            add(ops.Pad(((0, 1), (2, 1)))),
            conv(16, sizes(1, 2, 3), sizes(1, 2), same=False),
        ),
        lambda x, channels: conv(16, sizes(2, 3), dilation=sizes(1, 2)),
        lambda x, channels: conv(
            channels * int(rng.integers(1, 3)), sizes(3, 5), sizes(1, 2), groups=channels
        ),
        lambda x, channels: add(ops.MaxPool(sizes(2, 3), sizes(1, 2), VALID), same=True),
        lambda x, channels: add(ops.AveragePool(sizes(2, 3), sizes(1, 2), VALID), same=True),
        lambda x, channels: (conv(int(rng.choice([4, 16])), (1, 1)), add(ops.Concatenate(), net.last, x)),
        lambda x, channels: (add(ops.Dropout(0.5)), add(ops.Dense(16), activations=["softmax"])),
    ]
    net = GraphBuilder((*(sizes(24, 32) if seed % 2 else sizes(23, 26, 28)), int(rng.choice([1, 3]))))
    conv(16)
    for block in (0, *rng.permutation(len(blocks))[:5]):
        blocks[block](net.last, net.shapes[net.last][-1])
    add(ops.Reshape(), activations=["linear"]), add(ops.Dense(3), activations=["softmax"])
    return net.graph()


def observe(graph, params, x):
    def run(params, x):
        module = GraphModule(graph, counted=list(graph.shapes), reductions=(jnp.sum, jnp.max))
        trace = module.apply({"params": params}, x)
        return trace.logits, trace.neurons(), trace.neurons(scaled=True)

    return kernel(run)(pack(graph, params), x)


def slopes(graph, params, x):
    def total(x, params):
        trace = GraphModule(graph).apply({"params": params}, x)
        return jnp.sin(trace.logits).sum() + trace.neurons().sum()

    return kernel(jax.grad(total))(x, pack(graph, params))


@pytest.mark.parametrize("seed", in_tiers(SEEDS))
def test_lowering_changes_nothing(seed):
    graph, rng, batch = random_graph(seed), np.random.default_rng(seed), (1, 3, 8)[seed % 3]
    params, x = random_params(graph, rng), np.float32(rng.normal(size=(batch, *graph.input_shape)))
    lowered = lower(graph, "cpu", batch, gradients=False)
    for got, expected in zip(observe(lowered, params, x), observe(graph, params, x), strict=True):
        assert_close(got, expected)


def test_the_random_graphs_use_every_rewrite():
    graphs = [lower(random_graph(seed), "cpu", 3, gradients=False) for seed in SEEDS]
    used = {type(node.op).__name__ for graph in graphs for node in graph.nodes}
    assert used >= {"Winograd", "PixelConv", "PixelDepthwise", "PixelPool", "PixelPad", "PixelGlobalPool"}


@pytest.mark.parametrize(
    "conv", [((3, 2), (2, 1), ((1, 0), (2, 3)), 6, (1, 3)), ((4,), (3,), ((0, 0),), 3, (2,))]
)
def test_depthwise_gradients(conv):
    net, rng = GraphBuilder((11, 14, 3)[-len(conv[0]) - 1 :]), np.random.default_rng(0)
    net.add("conv", ops.Conv(*conv, groups=3), activation="tanh")
    graph, x = net.graph(), np.float32(rng.normal(size=(2, *net.shapes[""])))
    params, lowered = random_params(graph, rng), lower(graph, "cpu", 2)
    assert type(lowered.nodes[0].op).__name__ == "Depthwise"
    assert_close(with_gradients(lowered, params, x), with_gradients(graph, params, x))


@pytest.mark.parametrize("seed", in_tiers([0, 1, 2, 5]))
def test_a_gradient_by_the_input_may_take_the_same_way(seed, monkeypatch):
    monkeypatch.setattr(forward, "_MOSTLY", -1)
    graph, rng = random_graph(seed), np.random.default_rng(seed)
    params, x = random_params(graph, rng), np.float32(rng.normal(size=(3, *graph.input_shape)))
    assert_close(slopes(lower(graph, "cpu", 3, params=params), params, x), slopes(graph, params, x))


def test_whole_tiles_are_convolved_both_ways():
    net, rng = GraphBuilder((8, 12, 16)), np.random.default_rng(0)
    for name, features in {"wider": 24, "narrower": 16}.items():
        net.add(name, ops.Conv((3, 3), (1, 1), VALID, features, (1, 1)), activation="tanh", same=True)
    graph, x = net.graph(), np.float32(rng.normal(size=(4, 8, 12, 16)))
    lowered = lower(graph, "cpu", 4, params=(params := random_params(graph, rng)))
    assert [node.op.both_ways for node in lowered.nodes] == [True, True]
    assert_close(slopes(lowered, params, x), slopes(graph, params, x))
