"""Graphs that skip padding against the plain graph, on random transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcov
from jaxcov.backends.compiling import kernel
from jaxcov.backends.cpu.blocks import PanelDense, RowNorm, Stored, TurnedStepsDense
from jaxcov.backends.cpu.dense import FewRowsDense
from jaxcov.backends.cpu.rules import lower, pack
from jaxcov.backends.padding.ops import NeededSteps, NeededStepsDense
from jaxcov.backends.padding.picked import narrow_to_picked_steps
from jaxcov.backends.padding.rules import find_padding, skip_padding
from jaxcov.graph import ops
from jaxcov.graph.blocks.finding import find_blocks
from jaxcov.graph.graph import INPUT, GraphBuilder
from jaxcov.graph.module import GraphModule
from jaxcov.graph.ops.tensor import Apply, Constant, Move
from jaxcov.planning.inputs import load_inputs
from tests.tiers import in_tiers
from tests.toys import random_params

LOWEST = float(np.finfo(np.float32).min)
COUNTED = ("hidden", "norm")


def transformer(rng, masking, ending, padding=0, least_width=128):
    """One block, whose attention hides keys by `masking`, and whose answer reads the steps by `ending`."""
    steps, heads, width = (
        int(rng.integers(7, 30)),
        int(rng.choice([2, 4])),
        least_width + int(rng.choice([0, 8])),
    )
    net, values = GraphBuilder((steps,)), {}

    def constant(name, value):
        values[name] = {"value": np.asarray(value, np.float32)}
        return net.add(name, Constant(np.shape(value)), INPUT)

    def project(name, order):
        net.add(name, ops.Dense(width), stream)
        net.add(f"{name} split", ops.Reshape((steps, heads, -1)))
        return net.add(f"{name} heads", ops.Transpose(order))

    mask = net.add("mask", ops.Mask(float(padding)), INPUT)
    tokens = net.add("tokens", ops.Embedding(20, width), INPUT)
    stream = net.add("placed", ops.Merge("add"), tokens, constant("places", rng.normal(size=(steps, width))))
    net.add("product", Apply("matmul"), project("query", (1, 0, 2)), project("key", (1, 2, 0)))
    scores = net.add("scores", ops.Rescale(0.02))
    keys = net.add("keys", ops.Reshape((1, 1, steps)), mask)
    if masking in ("added", "too weak"):
        huge = 1e4 if masking == "added" else 3.0
        scores = net.add("masked", ops.Merge("add"), scores, net.add("bias", ops.Rescale(huge, -huge), keys))
    elif masking != "none":
        seen = constant("past", np.tri(steps)[None]) if masking == "causal" else keys
        scores = net.add("masked", Apply("where"), seen, scores, constant("lowest", [[[LOWEST]]]))
    shares = net.add("shares", ops.Activate(), scores, activation="softmax")
    net.add("gathered", Apply("matmul"), shares, project("value", (1, 0, 2)))
    net.add("by step", ops.Transpose((1, 0, 2)))
    net.add("joined", ops.Reshape((steps, width)))
    stream = net.add("attended", ops.Merge("add"), net.add("out", ops.Dense(width)), stream)
    net.add(
        "hidden",
        ops.Dense(int(rng.integers(130, 200)) * (least_width // 128) ** 3),
        activation="gelu",
        mask=mask,
    )
    net.add("sum", ops.Merge("add"), net.add("back", ops.Dense(width)), stream)
    states = net.add("norm", ops.LayerNorm(), mask=mask)
    if ending == "first":
        net.add("read", ops.Slice(((0, 1, 1),)))
    elif ending == "after the last":
        net.add("read", Move("take", (0,)), states, net.add("length", Apply("sum", ((0,),)), mask))
    elif ending == "masked sum":
        net.add("weighed", ops.Merge("multiply"), states, net.add("column", ops.Reshape((steps, 1)), mask))
        net.add("read", Apply("sum", ((0,),)))
    elif ending == "sum":
        net.add("read", Apply("sum", ((0,),)))
    elif ending == "flat":
        net.add("read", ops.Reshape())
    net.add("answer", ops.Dense(3), mask=mask if ending == "each" else None)
    return net.graph(), {**random_params(net.graph(), rng), **values}


def skipping(graph, params, layers=COUNTED, masks_output=True):
    found = find_padding(graph, params, layers=layers, padding=None, masks_output=masks_output)
    return skip_padding(found, "float32") if found else graph


def draw_rows(rng, steps, padding):
    """Rows that are padded on the right, and then one each on the left, in the middle and throughout."""
    x = rng.integers(2, 20, (8, steps))
    x[np.arange(steps) >= rng.integers(3, steps, (8, 1))] = padding
    x[-3], x[-2, 1], x[-1] = x[-3, ::-1], padding, padding
    return x.astype(np.float32)


def evaluate(graph, params, x):
    """Returns the output at the steps that count, the neurons, and a gradient of both by the embeddings."""

    def read(params, x, nudge):
        trace = GraphModule(graph).apply({"params": params}, x, None, nudge)
        real = 1.0 if trace.answered is None else jnp.repeat(trace.answered, 3, axis=1)
        neurons = trace._replace(layers={name: trace.layers[name] for name in COUNTED}).neurons()
        return jnp.sin(trace.output * real).sum() + neurons.sum(), (trace.output * real, neurons)

    nudge = np.zeros((len(x), *graph.embedding.shape), np.float32)
    return jax.tree.leaves(kernel(jax.grad(read, 2, has_aux=True))(params, x, nudge))


CASES = [
    ("added", "first"),
    ("chosen", "masked sum"),
    ("causal", "each"),
    ("causal", "after the last"),
    ("too weak", "first"),
]


@pytest.mark.parametrize(("masking", "ending"), in_tiers(CASES))
def test_values_and_gradients_do_not_change(masking, ending):
    rng = np.random.default_rng(CASES.index((masking, ending)))
    graph, params = transformer(rng, masking, ending, padding := int(rng.integers(2)))
    lowered, x = skipping(graph, params), draw_rows(rng, *graph.input_shape, padding)
    assert sum(isinstance(node.op, NeededStepsDense) for node in lowered.nodes) == 6
    if ending == "first":
        lowered = skipping(narrow_to_picked_steps(graph), params)
    lowered = lower(lowered, "cpu", len(x), blocks=find_blocks(graph))
    assert [node.name for node in lowered.nodes if isinstance(node.op, Stored)] == ["shares", "hidden"]
    for got, expected in zip(evaluate(lowered, params, x), evaluate(graph, params, x), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4 * np.abs(expected).max(), equal_nan=False)


@pytest.mark.parametrize("skips", in_tiers([False, True]))
def test_wide_blocks_keep_their_values_and_gradients(skips):
    rng = np.random.default_rng(0)
    graph, params = transformer(rng, "added", "masked sum", least_width=256)
    x = draw_rows(rng, *graph.input_shape, 0)
    lowered = lower(skipping(graph, params) if skips else graph, "cpu", len(x), blocks=find_blocks(graph))
    assert (TurnedStepsDense if skips else PanelDense) in {type(node.op) for node in lowered.nodes}
    results = evaluate(lowered, pack(lowered, params), x), evaluate(graph, params, x)
    for got, expected in zip(*results, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4 * np.abs(expected).max(), equal_nan=False)


def test_a_normalisation_by_products_keeps_its_values_and_gradients():
    x, slope = np.float32(np.random.default_rng(0).normal(3, 2, (2, 2, 5, 300)))
    w = {"gamma": slope[0, 0], "beta": slope[0, 1]}

    def differentiate(op):
        y, backwards = jax.vjp(lambda x: op(w, x), x)
        return y, backwards(slope)[0]

    got, expected = (jax.jit(differentiate, static_argnums=0)(op) for op in (RowNorm(), ops.LayerNorm()))
    np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("masking", "needed"),
    [("added", ["1100", "1011", "1111"]), ("causal", ["1100", "1111", "1000"]), ("too weak", ["1111"] * 3)],
)
def test_a_row_needs_its_real_steps_unless_one_of_them_sees_others(masking, needed):
    graph, params = transformer(np.random.default_rng(0), masking, "first")
    nodes = skipping(graph, params).nodes
    last = next(place for place, node in enumerate(nodes) if isinstance(node.op, NeededSteps))
    x = np.pad([[5.0, 6, 0, 0], [0, 0, 7, 8], [0, 0, 0, 0]], [(0, 0), (0, graph.input_shape[0] - 4)])
    flags = jax.jit(GraphModule(graph.with_nodes(nodes[: last + 1])).apply)({"params": params}, x).output
    assert ["".join(map(str, row[:4])) for row in np.asarray(flags, int)] == needed


@pytest.mark.parametrize(
    ("masking", "ending", "settings"),
    [
        ("none", "first", {}),
        ("added", "sum", {}),
        ("added", "flat", {}),
        ("added", "first", {"layers": ["out"]}),
        ("added", "first", {"layers": ["scores"]}),
        ("added", "each", {"masks_output": False}),
    ],
)
def test_nothing_is_skipped_where_padding_is_read(masking, ending, settings):
    graph, params = transformer(np.random.default_rng(0), masking, ending)
    assert skipping(graph, params, **settings) is graph


@pytest.mark.parametrize(("ending", "copied"), [("first", ["out", "hidden", "back"]), ("each", [])])
def test_an_answer_at_one_step_takes_that_step_alone_through_the_last_layers(ending, copied):
    graph = narrow_to_picked_steps(transformer(np.random.default_rng(0), "none", ending)[0])
    assert [n.tied for n in graph.nodes if type(n.op) is ops.Dense and n.tied] == copied


@pytest.mark.parametrize("ranges", in_tiers([[(-1, None, 1), (3, 90, 2)], [(2, 9, 4)]]))
def test_narrowing_stops_at_a_layer_that_mixes_the_steps_or_has_another_reader(ranges):
    net, rng = GraphBuilder((12, 130)), np.random.default_rng(0)
    net.add("mixing", ops.LayerNorm(axes=(1, 2)), net.add("early", ops.Dense(130)))
    shared = net.add("shared", ops.Dense(130), activation="tanh")
    net.add("sum", ops.Merge("add"), net.add("late", ops.Dense(130), activation="gelu"), shared)
    picked = net.add("picked", ops.Slice(tuple(ranges)))
    mean = net.add("mean", Apply("mean", ((0, 1),)), shared)
    net.add("answer", ops.Merge("multiply"), picked, mean)
    graph, params = net.graph(), random_params(net.graph(), rng)
    narrow, x = narrow_to_picked_steps(graph), rng.normal(size=(3, 12, 130)).astype(np.float32)
    assert [node.tied for node in narrow.nodes if node.tied] == ["late", "sum"]
    got, expected = (jax.jit(GraphModule(g).apply)({"params": params}, x).output for g in (narrow, graph))
    np.testing.assert_allclose(got, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.integration
def test_jobs_skip_padding_and_count_what_the_plain_graph_does():
    rng = np.random.default_rng(0)
    graph, params = transformer(rng, "added", "first")
    x = np.concatenate([draw_rows(rng, *graph.input_shape, 0)[:-3] for _ in range(10)]).astype(int)
    model, layers = jaxcov.Model(graph, params, task="classes"), "^hidden$"
    (subject,) = load_inputs([model], x, None, {"layers": layers}).subjects
    assert any(isinstance(node.op, NeededStepsDense) for node in subject.lowered(8).graph.nodes)
    hidden = jax.jit(lambda: GraphModule(graph).apply({"params": params}, x).layers["hidden"].array)()
    means = np.mean(np.asarray(hidden), axis=1, where=(x != 0)[..., None])
    (result,) = jaxcov.measure(model, x, "nc_raw:t=1", layers=layers)
    assert 0 < result.covered == (means > 1).any(axis=0).sum() < result.total


def test_wide_layers_over_steps_keep_their_gradients():
    net, rng = GraphBuilder((37, 260)), np.random.default_rng(0)
    net.add("wide", ops.Dense(300), activation="tanh")
    graph, params = net.graph(), random_params(net.graph(), rng)
    lowered, x = lower(graph, "cpu", 5), rng.normal(size=(5, 37, 260)).astype(np.float32)
    assert isinstance(lowered.nodes[0].op, FewRowsDense)
    got = jax.jit(jax.grad(lambda x: GraphModule(lowered).apply({"params": params}, x).output.sum()))(x)
    w = params["wide"]
    np.testing.assert_allclose(got, np.cosh(x @ w["kernel"] + w["bias"]) ** -2 @ w["kernel"].T, atol=1e-4)
