"""Every rewrite against the plain graph, on random shapes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcov.backends.compiling import kernel
from jaxcov.backends.cpu.patch import Patched, restrict
from jaxcov.backends.cpu.recurrent import BatchLast
from jaxcov.backends.cpu.rules import lower, pack
from jaxcov.backends.cpu.tiled import GatherPool, TiledConv
from jaxcov.graph import ops
from jaxcov.graph.graph import GraphBuilder
from jaxcov.graph.module import GraphModule
from jaxcov.graph.zoo.feedforward import ZOO
from tests.tiers import in_tiers
from tests.toys import random_params

pytestmark = pytest.mark.usefixtures("optimised")


def random_graph(rng):
    rank = 1 if rng.random() < 0.15 else 2

    def sizes(*choices):
        return tuple(int(n) for n in rng.choice(choices, rank))

    net, valid = GraphBuilder((*sizes(17, 20, 23, 26), int(rng.choice([1, 3])))), ((0, 0),) * rank
    for block in range(2):
        features, stride = int(rng.choice([2, 5, 16])), sizes(1, 1, 1, 2)
        conv = ops.Conv(
            sizes(1, 2, 3, 5, 5), stride, valid, features, sizes(1, 1, 1, 2), bias=rng.random() < 0.8
        )
        same = block == 1 or rng.random() < 0.5
        source = net.add(
            f"conv{block}", conv, activation=str(rng.choice(["relu", "tanh", "linear"])), same=same
        )
        if rng.random() < 0.4:
            net.add(f"norm{block}", ops.BatchNorm(), activation="relu")
        if rng.random() < 0.4:
            net.add(
                f"branch{block}", ops.Conv(sizes(3, 5), (1,) * rank, valid, features, (1,) * rank), same=True
            )
            net.add(f"sum{block}", ops.Merge("add"), net.last, source)
        if rng.random() < 0.2:
            net.add(f"pad{block}", ops.Pad(((1, 2),) * rank))
        pool = rng.choice([ops.MaxPool, ops.MaxPool, ops.AveragePool])
        window = ((2,) * rank,) * 2 if rng.random() < 0.6 else (sizes(2, 3), sizes(1, 2, 3))
        net.add(
            f"pool{block}",
            pool(*window, valid),
            same=min(net.shapes[net.last][:-1]) < 6 or rng.random() < 0.4,
        )
    net.add("flat", ops.Reshape() if rng.random() < 0.7 else ops.GlobalPool("mean"))
    net.add("scores", ops.Dense(4), activation="softmax")
    return net.graph()


def observe(graph, params, x, before=None):
    """Everything that a consumer can ask for, and gradients for the input and the weights."""

    def run(params, x, before):
        def score(x, params):
            variables = {"params": pack(graph, params) if before is None else params}
            memo = None if before is None else GraphModule(graph).apply(variables, before).memo
            trace = GraphModule(graph).apply(variables, x, memo)
            neurons = trace.neurons()
            total = (neurons * np.cos(np.arange(neurons.shape[1]))).sum() + trace.logits[:, 1].sum()
            return total, (trace.logits, trace.output, neurons, trace.neurons(scaled=True))

        (by_input, by_weight), seen = jax.grad(score, (0, 1), has_aux=True)(x, params)
        return [*seen, by_input], by_weight

    return kernel(run)(params, x, before)


def assert_close(got, expected):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=3e-5 * max(1, np.nanmax(np.abs(b))), rtol=0)


@pytest.mark.parametrize("seed", in_tiers(range(14)))
def test_lowering_and_patching_change_nothing(seed):
    rng = np.random.default_rng(seed)
    graph = random_graph(rng)
    params, (x, other) = random_params(graph, rng), np.float32(rng.normal(size=(2, 8, *graph.input_shape)))
    expected, lowered = observe(graph, params, x), lower(graph, "cpu", batch=8)
    assert any(isinstance(node.op, TiledConv) for node in lowered.nodes)
    assert_close(observe(lowered, params, x), expected)

    starts = [int(rng.integers(n)) for n in graph.input_shape[:-1]]
    patch = tuple(
        (a, min(a + int(rng.integers(2, 7)), n)) for a, n in zip(starts, graph.input_shape, strict=False)
    )
    inside, before = (slice(None), *(slice(*side) for side in patch)), x.copy()
    before[inside] = other[inside]
    base = lowered if seed % 3 else lower(graph, "cpu", batch=1)  # the second keeps XLA's convolutions
    assert_close(observe(restrict(base, patch), pack(base, params), x, before)[0], expected[0])


@pytest.mark.parametrize("tile", [(1, 1), (2, 2), (1, 3), (3, 2)])
def test_any_tile_suits_strides_and_dilation(tile):
    net, rng = GraphBuilder((11, 14, 2)), np.random.default_rng(0)
    conv = ops.Conv((3, 2), (2, 1), ((1, 0), (2, 3)), 3, (1, 3))
    net.add("conv", conv, activation="relu")
    graph, x = net.graph(), np.float32(rng.normal(size=(3, 11, 14, 2)))
    params, tiled = (
        random_params(graph, rng),
        graph.with_ops({"conv": TiledConv(**dataclasses.asdict(conv), tile=tile)}),
    )
    assert_close(observe(tiled, params, x), observe(graph, params, x))


@pytest.mark.parametrize("batch", [1, 8])
def test_a_tied_window_sends_its_gradient_to_the_first_maximum(batch):
    net = GraphBuilder((2, 2, 1))
    net.add("conv", ops.Conv((1, 1), (1, 1), ((0, 0),) * 2, 1, (1, 1), bias=False))
    net.add("pool", ops.MaxPool((2, 2), (2, 2), ((0, 0),) * 2))
    graph = lower(net.graph(), "cpu", batch)
    variables = {"params": pack(graph, {"conv": {"kernel": np.ones((1, 1, 1, 1), np.float32)}})}
    x = np.float32([[1, 5], [5, 5]]).reshape(1, 2, 2, 1)
    gradient = jax.grad(lambda x: GraphModule(graph).apply(variables, x).output.sum())(x)
    assert isinstance(graph.nodes[1].op, GatherPool)
    assert gradient.ravel().tolist() == [0, 1, 0, 0]


def test_a_patch_reaches_its_receptive_field_and_no_further():
    graph = restrict(ZOO["lenet5"].graph(), ((0, 10), (12, 14)))
    boxes = {node.name: node.op.box for node in graph.nodes if isinstance(node.op, Patched)}
    assert boxes == {"block1_conv1": ((0, 12), (10, 16)), "block2_conv1": ((0, 8), (3, 10))}


def test_accelerators_keep_the_plain_graph():
    graph = ZOO["lenet5"].graph()
    assert lower(graph, "gpu", 1024) == graph != lower(graph, "cpu", 1024)


@pytest.mark.parametrize(
    "settings",
    [
        {"cell": "lstm", "peepholes": True, "clip": 2.0, "reverse": True},
        {"cell": "lstm", "bias": False, "zero_padding": True},
        {"cell": "gru", "gate": "hard_sigmoid:0.2,0.5"},
        {"cell": "gru", "reset_after": True},
        {"cell": "gru", "reset_after": True, "bias": False, "reverse": True},
        {"cell": "simple", "candidate": "relu"},
    ],
)
def test_a_recurrent_layer_with_the_batch_last(settings):
    rng, plain = np.random.default_rng(0), ops.Recurrent(units=5, result="sequence", masked=True, **settings)
    w = {name: np.float32(rng.normal(size=each.shape) / 2) for name, each in plain.weights((6, 3)).items()}
    x, *first = (
        np.float32(rng.normal(size=shape)) for shape in [(4, 6, 3), *[(4, 5)] * (1 + (plain.cell == "lstm"))]
    )
    real = (rng.random((4, 6)) < 0.8) & np.array([False, True, False, True, True, False])

    def shown(op, w, x):
        y, steps = op.unroll(w, x, real, *first)
        return y, {name: jnp.where(real.T[..., None], v, 0) for name, v in steps.vectors.items()}

    def slope(op, w):
        return jax.grad(lambda x: jnp.sin(shown(op, w, x)[0]).sum())(x)

    forward, both = (BatchLast(**vars(plain), gradients=wanted) for wanted in (False, True))
    packed = forward.pack(w), both.pack(w)
    ours, theirs = jax.jit(
        lambda: (
            (shown(forward, packed[0], x), slope(both, packed[1])),
            (shown(plain, w, x), slope(plain, w)),
        )
    )()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), ours, theirs)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("alike", [False, True])
def test_rows_that_begin_alike_share_those_steps_if_their_first_states_are_alike_too(reverse, alike):
    rng, plain = np.random.default_rng(1), ops.Recurrent("gru", 3, "sequence", reverse=reverse)
    w = {name: np.float32(rng.normal(size=each.shape)) for name, each in plain.weights((7, 2)).items()}
    x, first = np.ones((12, 7, 2), np.float32), np.zeros((12, 3), np.float32)
    x[11, 2, 1], x[3, 5, 0], first[10, 2] = 5, -5, not alike
    lowered = BatchLast(**vars(plain), gradients=False)
    ours = jax.jit(lambda: lowered(lowered.pack(w), jnp.array(x), jnp.array(first)))()
    np.testing.assert_allclose(ours, plain(w, x, first), atol=1e-5)
