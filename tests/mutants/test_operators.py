"""DeepMutation's 16 operators, on cases worked by hand."""

import numpy as np
import pytest

import jaxcov
from jaxcov.data.dataset import Dataset
from jaxcov.graph import ops
from jaxcov.graph.graph import GraphBuilder
from jaxcov.graph.zoo.feedforward import ZOO
from jaxcov.mutation.operators.catalogue import FAMILIES, MutantFactory, MutantId
from jaxcov.mutation.operators.change import NoSiteError, Random, draw_indices
from jaxcov.mutation.operators.wiring import outgoing
from tests.mutants.making import answers, changes, mutated, target_of
from tests.sequence_toys import row_classifier, text_classifier, texts
from tests.toys import dense_model, random_params

# For X the hidden sums are (8, −1), the hidden values (8, 0), and the logits (8, 17).
NET = dense_model(([[1, 2], [3, -4]], [1, 5], "relu"), ([[1, 2], [3, 5]], [0, 1], "softmax"))
X = [1, 2]
VALID = ((0, 0), (0, 0))


def conv(features, size=1, **more):
    return ops.Conv((size, size), (1, 1), VALID, features, (1, 1), **more)


def built(shape, *layers):
    net = GraphBuilder(shape)
    for name, op, *inputs in layers:
        net.add(name, op, *inputs)
    return jaxcov.Model(net.graph(), random_params(net.graph(), np.random.default_rng(0)))


def zoo(name):
    graph = ZOO[name].graph()
    return jaxcov.Model(graph, random_params(graph, np.random.default_rng(0)))


def test_the_net_itself():
    assert NET.logits([X]).tolist() == [[8, 17]]


def test_activation_inverse_negates_weights_and_bias():
    assert answers(NET, "nai", X) == {
        "inverts d0[0]": [0, 1],  # hidden (0, 0)
        "inverts d0[1]": [11, 22],  # hidden (8, 1)
        "inverts d1[0]": [-8, 17],
        "inverts d1[1]": [8, -17],
    }


def test_weight_shuffling_permutes_incoming_weights_and_is_never_the_identity():
    assert answers(NET, "ws", X) == {
        "shuffles d0[0]": [6, 13],  # 3·1 + 1·2 + 1
        "shuffles d0[1]": [23, 42],  # −4·1 + 2·2 + 5 = 5
        "shuffles d1[0]": [24, 17],
        "shuffles d1[1]": [8, 41],
    }


def test_effect_blocking_zeroes_outgoing_weights():
    kernels = {c.what: c.weights["d1"]["kernel"].tolist() for c in changes(target_of(NET), "neb")}
    assert kernels == {"blocks d0[0]": [[0, 0], [3, 5]], "blocks d0[1]": [[1, 2], [0, 0]]}


def test_neuron_switch_trades_outgoing_weights_alone():
    (change,) = changes(target_of(NET), "ns")
    assert list(change.weights) == ["d1"]
    assert mutated(NET, change).logits([X]).tolist() == [[24, 41]]


def test_operators_on_layers():
    assert answers(NET, "ld", X) == {"bypasses d0": [7, 13]}
    assert answers(NET, "lam", X) == {"repeats d0": [72, 124]}  # (8, 0) gives (9, 21)
    assert answers(NET, "afrm", X) == answers(NET, "afrs", X) == {"removes the activation of d0": [5, 12]}
    assert answers(NET, "lr", X) == {"deletes d0": [7, 13]}


def test_layer_addition_inserts_before_every_reader_and_never_after_the_output():
    made = {change.what: change.graph for change in changes(target_of(NET), "las")}
    assert sorted(made) == ["adds a batch normalisation after d0", "adds a tanh after d0"]
    squashed = jaxcov.Model(made["adds a tanh after d0"], NET.params).logits([X])
    np.testing.assert_allclose(squashed, [[np.tanh(8), 2 * np.tanh(8) + 1]], rtol=1e-6)
    fork = built(
        (2,),
        ("a", ops.Dense(2)),
        ("b", ops.Dense(2)),
        ("sum", ops.Merge("add"), "a", "b"),
        ("c", ops.Dense(2)),
    )
    graph = changes(target_of(fork, only=["a"]), "las")[0].graph
    assert [node.inputs for node in graph.nodes[1:4]] == [("a",), ("a_added",), ("a_added", "b")]


def graph_of(shape, *layers):
    """From (name, op, inputs, settings)."""
    net = GraphBuilder(shape)
    for name, op, inputs, settings in layers:
        net.add(name, op, *inputs, **settings)
    net.add("out", ops.Dense(2))
    return jaxcov.Model(net.graph(), random_params(net.graph(), np.random.default_rng(0)))


def test_activations_between_the_layers_are_sites_and_needless_ones_are_not():
    def between(name, activation):
        return name, ops.Activate(), (), {"activation": activation, "inner": True}

    model = graph_of(
        (2,),
        ("a", ops.Dense(2), (), {}),
        between("(tanh)", "tanh"),
        ("b", ops.Dense(2), (), {}),
        between("gate", "sigmoid"),
        ("silu", ops.Merge("multiply"), ("b", "gate"), {"inner": True}),
        ("twice", ops.Dense(2), (), {"activation": "relu"}),
        ("drop", ops.Dropout(0.5), (), {}),
        between("again", "relu"),
        between("attending", "softmax"),
    )
    made = {change.what: change.graph for change in changes(target_of(model), "afrm")}
    assert sorted(made) == ["removes the activation (tanh) after a", "removes the activation silu after b"]
    product = made["removes the activation silu after b"].nodes[4]
    assert (product.op, product.inputs, product.activation) == (ops.Activate(), ("b",), "linear")


def test_a_layer_of_several_steps_is_bypassed_and_repeated_whole():
    model = graph_of(
        (2,),
        ("pair:one", ops.Dense(3), (), {"inner": True}),
        ("pair:two", ops.Dense(3), ("",), {"inner": True}),
        ("pair/product", ops.Merge("multiply"), ("pair:one", "pair:two"), {"inner": True}),
        ("pair", ops.Dense(2), (), {}),
    )

    def dense(name, x):
        return x @ model.params[name]["kernel"] + model.params[name]["bias"]

    def pair(x):
        return dense("pair", dense("pair:one", x) * dense("pair:two", x))

    assert answers(model, "ld", X) == {"bypasses pair": pytest.approx(dense("out", X), rel=1e-5)}
    assert answers(model, "lam", X) == {"repeats pair": pytest.approx(dense("out", pair(pair(X))), rel=1e-5)}
    with pytest.raises(NoSiteError):
        answers(model, "lr", X)


def test_weights_that_serve_twice_are_no_neuron_s_own():
    model = graph_of(
        (2,),
        ("a", ops.Dense(2), (), {}),
        ("b", ops.Dense(2), ("",), {}),
        ("s", ops.Dense(2), ("a",), {}),
        ("s2", ops.Dense(2), ("b",), {"tied": "s"}),
        ("joined", ops.Concatenate(), ("s", "s2"), {}),
    )
    assert [outgoing(model.graph, name) for name in "abs"] == [{}] * 3


def test_gaussian_fuzzing_adds_noise_to_its_share_of_one_kernel_in_turn():
    wide = dense_model((np.ones((100, 50)), np.ones(50), "relu"), (np.ones((50, 6)), np.ones(6), "softmax"))
    noise = {"d0": [], "d1": []}
    for change in changes(target_of(wide, sigma=0.3), "gf", 200):
        ((layer, weights),) = change.weights.items()
        (kernel,) = weights.values()
        noise[layer].append(kernel[kernel != 1] - 1)
    assert [np.shape(each) for each in noise.values()] == [(100, 50), (100, 3)]
    assert np.mean(noise["d0"]) == pytest.approx(0, abs=0.02)
    assert np.std(noise["d0"]) == pytest.approx(0.3, abs=0.01)
    for change in changes(target_of(wide, scope="network"), "gf", 5):
        assert sum((w["kernel"] != 1).sum() for w in change.weights.values()) == 53


def test_neurons_are_drawn_as_a_share_of_the_network_and_reach_the_convolutions():
    lenet = zoo("lenet5")  # 6 + 16 + 120 + 84 + 10 neurons
    made = changes(target_of(lenet), "nai", 100)
    for change in made:
        assert (
            sum((w["bias"] != lenet.params[layer]["bias"]).sum() for layer, w in change.weights.items()) == 2
        )
    assert {layer for change in made for layer in change.weights} == set(lenet.graph.weights)
    by_layer = changes(target_of(lenet, scope="layer", ratio=0.5), "nai", 5)
    assert sorted(len(change.weights) for change in by_layer) == [1] * 5
    assert len({layer for change in by_layer for layer in change.weights}) == 5


def test_a_channel_is_followed_through_pools_flattening_transposes_and_joins():
    pool, dense = ops.MaxPool((2, 2), (2, 2), VALID), ops.Dense(2)
    flat = built(
        (4, 2, 1), ("c", conv(3)), ("n", ops.BatchNorm()), ("p", pool), ("f", ops.Reshape()), ("d", dense)
    )
    assert outgoing(flat.graph, "c")["d"].tolist() == [0, 1, 2, 0, 1, 2]
    turned = built(
        (2, 1, 1), ("c", conv(3)), ("t", ops.Transpose((2, 0, 1))), ("f", ops.Reshape()), ("d", dense)
    )
    assert outgoing(turned.graph, "c")["d"].tolist() == [0, 0, 1, 1, 2, 2]
    joined = built((2,), ("a", dense), ("b", ops.Dense(3)), ("j", ops.Concatenate(), "b", "a"), ("d", dense))
    assert {name: rows.tolist() for name, rows in outgoing(joined.graph, "a").items()} == {
        "b": [0, 1],
        "d": [-1, -1, -1, 0, 1],
    }
    summed = built((2,), ("a", dense), ("b", dense), ("s", ops.Merge("add"), "a", "b"), ("d", dense))
    normed = built((2,), ("a", dense), ("n", ops.LayerNorm()), ("d", dense))
    assert outgoing(summed.graph, "b") == outgoing(normed.graph, "a") == outgoing(summed.graph, "d") == {}


def test_a_blocked_channel_has_no_effect_on_the_output():
    lenet, x = zoo("lenet1"), np.random.default_rng(1).random((2, 28, 28, 1))
    for change in changes(target_of(lenet), "neb", 6):
        layer, index = change.what.removeprefix("blocks ").rstrip("]").split("[")
        blocked = mutated(lenet, change)
        bias = blocked.params[layer]["bias"] + 5 * (
            np.arange(len(blocked.params[layer]["bias"])) == int(index)
        )
        woken = jaxcov.Model(lenet.graph, {**blocked.params, layer: {**blocked.params[layer], "bias": bias}})
        np.testing.assert_array_equal(woken(x), blocked(x))


@pytest.mark.parametrize("name", ["lenet1", "lenet5"])
@pytest.mark.parametrize("operator", ["ld", "lam", "lr"])
def test_the_lenets_have_no_layer_to_remove_or_repeat(name, operator):
    with pytest.raises(NoSiteError, match="same shape"):
        changes(target_of(zoo(name)), operator)


def test_what_would_equal_the_original_is_no_mutant():
    dead = dense_model(([[0, 2], [0, 2]], [0, 1], "relu"), ([[0, 0], [3, 3]], [0, 1], "softmax"))
    assert [change.what for change in changes(target_of(dead), "neb")] == ["blocks d0[1]"]
    assert changes(target_of(dead, only=["d0"]), "ws") == []
    assert changes(target_of(NET, sigma=1e-12), "gf") == []


@pytest.mark.parametrize("operator", [*FAMILIES["model"], *FAMILIES["recurrent"]])
def test_mutants_differ_and_follow_from_their_recipes(operator):
    model = row_classifier(depth=3, units=8)
    net, rng = GraphBuilder((8, 8)), np.random.default_rng(0)
    net.add("in", ops.Dense(8), activation="tanh")
    for node in model.graph.nodes:
        net.add(node.name, node.op, activation=node.activation)
    model = jaxcov.Model(net.graph(), random_params(net.graph(), rng))
    before, x, target = model.checksum(), rng.random((2, 8, 8), np.float32), target_of(model)
    made = [each for each, _ in zip(MutantFactory(target).distinct(operator), range(3), strict=False)]
    assert made and len({checksum for *_, checksum in made}) == len(made)
    for recipe, _, checksum in made:
        assert MutantFactory(target_of(model))(recipe).checksum() == checksum
    assert not np.array_equal(mutated(model, made[0][1]).logits(x), model.logits(x))
    assert model.checksum() == before


def test_saved_recipes_keep_their_meaning():
    """A run stores keys alone, so these must never change."""
    model = dense_model(
        (np.arange(600).reshape(20, 30), np.ones(30), "relu"),
        (np.arange(90).reshape(30, 3), np.ones(3), "softmax"),
    )
    mutator = MutantFactory(target_of(model, labels=np.arange(90, dtype=np.int32) % 3, ratio=0.1, seed=7))
    saved = {
        "gf": 2561262250,
        "ws": 1046356893,
        "neb": 1218906132,
        "nai": 2700212733,
        "ns": 2489942303,
        "le": 4226434942,
        "df": 2117853026,
    }
    assert {name: mutator(MutantId(name, 3)).checksum() for name in saved} == saved


@pytest.mark.parametrize(("total", "count"), [(1, 1), (10, 9), (40, 10), (10**12, 3)])
def test_draws_are_without_replacement_and_even(total, count):
    rng = Random(0)
    draws = np.array([draw_indices(rng, total, count) for _ in range(500)])
    assert (np.diff(draws) > 0).all() and draws.min() >= 0 and draws.max() < total
    assert draws.mean() == pytest.approx((total - 1) / 2, rel=0.05)


LABELS = np.int32([0, 0, 0, 0, 1, 1, 1, 1, 1, 1])
THREE = dense_model((np.ones((2, 3)), np.zeros(3), "softmax"))


def lessons(operator, count=20, **settings):
    target = target_of(THREE, labels=LABELS, **{"ratio": 0.5, "forms": "global"} | settings)
    return [change.examples for change in changes(target, operator, count)]


def test_data_repetition_and_missing_data():
    for rows, y, _ in lessons("dr"):
        assert rows[:10].tolist() == list(range(10)) and len(set(rows[10:])) == len(rows[10:]) == 5
        assert y.tolist() == LABELS[rows].tolist()
    for rows, y, _ in lessons("dm"):
        assert len(rows) == 5 and (np.diff(rows) > 0).all() and y.tolist() == LABELS[rows].tolist()
    # Half of one class: 2 of the four 0s in 6 ways, or 3 of the six 1s in 20.
    left = [np.bincount(y).tolist() for _, y, _ in lessons("dm", 100, forms="local")]
    assert sorted(left) == [[2, 6]] * 6 + [[4, 3]] * 20
    assert lessons("dm", ratio=1) == []


def test_a_label_error_is_any_other_class():
    made = lessons("le", 200)
    assert all((y != LABELS).sum() == 5 and rows.tolist() == list(range(10)) for rows, y, _ in made)
    counts = np.bincount(np.concatenate([y[:4] for _, y, _ in made]))
    assert counts[1] == pytest.approx(counts[2], rel=0.25)


def test_data_shuffle_moves_rows_with_their_labels():
    pairs = lessons("df", 100, ratio=0.01)
    assert len(pairs) == 45  # each way to swap two of ten
    for rows, y, _ in pairs:
        assert (rows != np.arange(10)).sum() == 2 and sorted(rows) == list(range(10))
        assert y.tolist() == LABELS[rows].tolist()


def test_noise_has_its_deviation_as_the_model_sees_it():
    model = dense_model((np.ones((900, 2)), np.zeros(2), "softmax"), shape=(30, 30, 1)).with_preprocessing(
        std=0.5
    )
    x = np.arange(9000).astype(np.uint8).reshape(10, 30, 30)
    target = target_of(model, x, LABELS, ratio=0.3, noise=0.25)
    examples = changes(target, "np", 1)[0].examples
    seen = target.subject.preprocess(examples.read(Dataset(x), target.domain, np.arange(10)))
    added = np.reshape(seen - target.subject.preprocess(target.domain.view(x)), (10, -1))
    assert np.sort(added.std(axis=1)) == pytest.approx([0] * 7 + [0.25] * 3, abs=0.02)
    with pytest.raises(NoSiteError, match="tokens"):
        changes(target_of(text_classifier(), texts(10), LABELS), "np")


def test_noise_leaves_the_data_and_its_padding_alone():
    x = np.ones((10, 8, 8), np.float32)
    x[:, 5:] = 0
    target = target_of(row_classifier(padding=0), x, LABELS, ratio=1)
    noisy = (
        changes(target, "np", 1)[0].examples.read(Dataset(x), target.domain, np.arange(10)).reshape(x.shape)
    )
    assert (noisy[:, :5] != 1).all() and not noisy[:, 5:].any() and (x[:, :5] == 1).all()
