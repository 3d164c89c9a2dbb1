"""The recurrent criteria: cases worked by hand, and what all of them must do."""

import functools
import itertools
from pathlib import Path

import jax
import numpy as np
import pytest
from sklearn.decomposition import PCA

import jaxcov
from jaxcov.backends.compiling import on_device
from jaxcov.core.buffers import join_rows
from jaxcov.coverage.moments import Moments
from jaxcov.coverage.recurrent.abstraction import START, locate_cells, number_rows
from jaxcov.coverage.recurrent.chain import search_rows
from jaxcov.coverage.recurrent.projection import States, find_axes, take_real_steps
from jaxcov.coverage.recurrent.steps import Direction, choose_directions
from jaxcov.coverage.registry import RECURRENT, manual_table, parse_criterion, usage
from jaxcov.graph import ops
from jaxcov.graph.graph import GraphBuilder
from jaxcov.graph.ops.sound import LogMel
from jaxcov.graph.trace import Trace
from jaxcov.jobs.tracing import read_rows
from jaxcov.planning.inputs import load_inputs
from jaxcov.planning.profiling import bind_criteria, fit_criteria
from tests import sequence_toys as toys
from tests.toys import dense_model, random_params

MODEL = toys.text_classifier(depth=2, bidirectional=True)
TRAIN, TEST = toys.texts(60, seed=1), toys.texts(24, seed=2)
_SETTINGS = {"cell": "t=0.7", "gate": "t=0.55", "sbcov": "n=2", "hidden_bounds": "t=0.2"}
_SETTINGS |= dict.fromkeys(("boundary", "stepwise"), "t=0.7")
CRITERIA = [f"{name}:{_SETTINGS.get(name, '')}" for name in RECURRENT] + ["btcov:novelty=counts"]


@functools.cache
def profile():
    return jaxcov.profile(MODEL, TRAIN, CRITERIA)


def left_padded(x, length):
    return np.array([np.pad(row[row > 0], (length - np.count_nonzero(row), 0)) for row in x])


def by_hand(text, length, **vectors):
    """The results for inputs whose vectors are given as (inputs, steps, units), and so many real steps."""
    steps, units = np.shape(next(iter(vectors.values())))[1:]
    criterion = parse_criterion(text).replace(layers=(Direction("layer", steps, units, "lstm"),))
    criterion = criterion.replace(widths=tuple(criterion.parts().items()))
    arrays = {name: jax.numpy.float32(values).swapaxes(0, 1) for name, values in vectors.items()}
    real = jax.numpy.arange(steps)[:, None] < np.array(length)
    trace = Trace(None, None, {}, {}, {}, {"layer": ops.Steps(arrays, real, False)})
    seen = criterion.observe({criterion.tap.name: criterion.tap(trace)})
    state, _ = criterion.update(on_device(criterion.init()), seen, np.ones(len(length), bool))
    return criterion.value(state), np.flatnonzero(jax.tree.leaves(state)[0]).tolist(), criterion, seen


def test_cell_coverage_by_hand():
    # ξ⁺ is 1, 3, 0, 9 and ξ⁻ is −1, 0, −2, 0, so the changes are 2, 3, 5 and, in the padding, 11.
    h = [[[1, -1], [1, 2], [-1, -1], [9, 0]]]
    result, bits, criterion, seen = by_hand("cell:t=3", [3], h=h)
    assert (result.covered, result.total, bits) == (1, 3, [2])
    assert criterion.losses(seen).tolist() == [[1, 0, -2, np.inf]]
    assert by_hand("stepwise:high=3", [3], h=h)[1] == [1, 2]
    assert by_hand("cell:t=2.5,first=-2", [3], h=h)[0][1:3] == (2, 2)


def test_both_bounds_of_a_gate_by_hand():
    result, bits, *_ = by_hand("boundary:high=0.75,low=0.25", [3], f=[[[0.5, 1], [0.5, 0.5], [0, 0.25]]])
    assert (result.covered, result.total, result.sections, bits) == (2, 6, (1, 1), [0, 5])


def test_words_by_hand():
    # ξ⁺ of the first spells bab. Its ξ⁻ is flat, so it stays raw: 0 is on the cut, and gives aaa.
    result, bits, *_ = by_hand("sequence:first=0,last=2", [3, 2], h=[[[3], [1], [3]], [[1], [3], [9]]])
    assert (bits, result.layers) == ([0b101, 8], {"layer +": (1, 8), "layer −": (1, 8)})


@pytest.mark.parametrize("steps", [1, 3, 5, 7])
def test_paa_repeats_each_value_and_averages_blocks(steps):
    values = np.random.default_rng(steps).normal(size=(1, 9, 1)).astype(np.float32)
    criterion = parse_criterion("temporal_code").replace(mean=np.ones((1, 1)), std=np.full((1, 1), 2.0))
    ours, _ = criterion.standardise(0, values, jax.numpy.arange(9)[None] < steps)
    wanted = values[0, :steps, 0].repeat(5).reshape(5, steps).mean(axis=1)
    np.testing.assert_allclose(ours.ravel(), (wanted - 1) / 2, atol=1e-6)


def test_units_by_hand():
    assert by_hand("hidden_state", [2], h=[[[0.5, 0.5], [-2, -1], [0, 9]]])[1] == [0, 3]
    result, *_ = by_hand("cell_state", [1], c=[[np.arctanh([-0.9, -0.5, 0, 0.1, 0.5, 0.9])]])
    assert (result.sections, result.total) == ((1, 1, 2, 1, 1), 30)
    gates = {"i": [[[0.1]]], "f": [[[0.95]]], "o": [[[0.05]]]}
    assert by_hand("gate_state", [1], **gates)[1] == [1, 5 + 4, 10]
    assert by_hand("unrolled:t=0.5", [1], h=[[[2, 3, 3.5, 4]]])[1] == [2, 3]


@pytest.mark.integration
def test_padding_and_batching_change_nothing():
    plain = jaxcov.measure(MODEL, TEST, [*CRITERIA, "nc:t=0.7"], profile=profile())
    assert all(0 < result.covered <= result.total for result in plain)
    # Ten times the rows take wider batches, and the profile too is made from other padding.
    others = np.tile(left_padded(TEST, 13), (10, 1))[::-1]
    assert jaxcov.measure(MODEL, others, [*CRITERIA, "nc:t=0.7"], profile=left_padded(TRAIN, 11)) == plain


def test_padding_does_not_count_in_a_model_without_a_mask():
    def model(length):
        net = GraphBuilder((length,))
        net.add("words", ops.Embedding(len(toys.WORDS), 3))
        net.add("gru", ops.Recurrent("gru", 4))
        net.add("out", ops.Dense(2))
        return jaxcov.Model(net.graph(), random_params(net.graph(), np.random.default_rng(0)))

    criteria = ["hidden_state", "gate:t=0.5", "gate_state", "nc_raw:t=0.05"]
    short, long = (
        jaxcov.measure(model(8 + more), np.pad(TEST, ((0, 0), (0, more))), criteria, layers="words|gru")
        for more in (0, 9)
    )
    assert short[:3] == long[:3] and short[0].total == 8 * 4
    assert short[3].layers["words"] == long[3].layers["words"]


def test_silence_after_a_sound_does_not_count_in_a_model_without_a_mask():
    def model(samples):
        net = GraphBuilder((samples,))
        net.add("mel", LogMel(toys.RATE))
        net.add("gru", ops.Recurrent("gru", 4))
        net.add("out", ops.Dense(2))
        params = random_params(net.graph(), np.random.default_rng(0))
        return jaxcov.Model(net.graph(), params, sample_rate=toys.RATE)

    x = toys.sounds(6)
    short, long = (
        jaxcov.measure(model(2048 + n), np.pad(x, ((0, 0), (0, n))), "hidden_state") for n in (0, 2000)
    )
    assert short == long and short[0].total == 4 * -(-(np.flatnonzero(x.any(axis=0))[-1] + 1) // 256)


def test_a_batch_is_a_loop_over_its_rows_and_suites_merge():
    inputs = load_inputs([MODEL], TEST, None, {})
    criteria = on_device(list(fit_criteria(bind_criteria(CRITERIA, inputs.subjects[0]), profile()).values()))
    needs = [need for criterion in criteria for need in criterion.needs]
    reading = join_rows(read_rows(inputs, needs))
    reading = on_device(reading)

    @jax.jit
    def feed(states, counts):
        return [
            c.update(state, c.observe(reading), counts) for c, state in zip(criteria, states, strict=True)
        ]

    empty, rows = on_device([criterion.init() for criterion in criteria]), np.arange(len(TEST))
    whole, states = feed(empty, rows >= 0), empty
    for row in rows:
        after = feed(states, rows == row)
        for before, (state, _), (_, new) in zip(states, after, whole, strict=True):
            assert (jax.tree.leaves(state)[0] != jax.tree.leaves(before)[0]).any() == new[row]
        states = [state for state, _ in after]
    halves = feed(empty, rows < 9), feed(empty, rows >= 9)
    for criterion, (state, _), (a, _), (b, _) in zip(criteria, whole, *halves, strict=True):
        assert criterion.value(criterion.merge(a, b)) == criterion.value(state)
    assert jax.export.export(feed, platforms=["cuda", "tpu"])(empty, rows >= 0).out_avals


def test_a_minimal_suite_has_the_same_coverage():
    criteria = ["bscov", "temporal", "hidden_state"]
    ranking = jaxcov.prioritize(MODEL, np.tile(TEST, (2, 1)), criteria, profile=profile())
    assert len(ranking.subset) <= len(TEST)
    assert jaxcov.measure(MODEL, TEST[ranking.subset], criteria, profile=profile()) == ranking.coverage


def test_the_chain_against_plain_counting(tmp_path):
    jaxcov.abstract(MODEL, profile()).save(tmp_path / "chain.npz")
    chain, inputs = jaxcov.load_abstraction(tmp_path / "chain.npz"), load_inputs([MODEL], TRAIN, None, {})
    assert chain.layers == ("lstm_2:forward", "lstm_2:backward")
    tap = States(choose_directions(inputs.subjects[0], None))
    states = take_real_steps(join_rows(read_rows(inputs, [tap]))[tap.name])
    pca = PCA(3, svd_solver="full").fit(states.astype(float))
    np.testing.assert_allclose(abs(chain.components), abs(pca.components_), atol=1e-4)

    def pairs(trace):
        return list(itertools.pairwise([None, *map(tuple, trace.tolist())]))

    known, tested = (
        [pair for trace in jaxcov.traces(MODEL, x, chain) for pair in pairs(trace)] for x in (TRAIN, TEST)
    )
    assert len(known) == len(states) == np.count_nonzero(TRAIN)
    cells = [*map(tuple, chain.states.tolist()), None]
    assert {(cells[a], cells[b]): n for (a, b), n in zip(chain.transitions, chain.counts, strict=True)} == {
        pair: known.count(pair) for pair in known
    }
    visited, reached = [cell for _, cell in known], {cell for _, cell in tested}
    near = {
        cell
        for cell in itertools.product(range(-2, 12), repeat=3)
        if 0 < abs(chain.states - cell).sum(axis=1).min() <= 2
    }
    wanted = {
        "bscov": (len(reached & set(visited)), len(set(visited))),
        "wscov": (sum(cell in reached for cell in visited), len(visited)),
        "sbcov:n=2": (len(reached & near), len(near)),
        "btcov": (len(set(tested) & set(known)), len(set(known))),
        "wtcov": (sum(pair in tested for pair in known), len(known)),
    }
    results = jaxcov.measure(MODEL, TEST, list(wanted), profile=tmp_path / "chain.npz")
    assert {result.criterion: result[1:3] for result in results} == wanted
    sums = chain.probabilities().sum(axis=1)
    assert sums[START] == pytest.approx(1) and np.isin(sums.round(6), (0, 1)).all()
    chain.plot(tmp_path / "chain.svg", jaxcov.traces(MODEL, TEST, chain)[:2], ["$a", "_b"])
    assert (tmp_path / "chain.svg").stat().st_size


def test_the_grid_goes_on_beyond_its_bounds():
    z = np.float32([[-2.1], [-0.1], [-1e-7], [0], [0.99], [4], [4.1], [9]])
    assert locate_cells(z, np.float32([0]), np.float32([4]), 4).ravel().tolist() == [-3, -1, 0, 0, 0, 3, 4, 9]


def test_streaming_pca_survives_a_large_mean():
    h = np.random.default_rng(0).normal(size=(900, 5)) * [3, 2, 1, 0.5, 0.1] + 1000
    moments, add = Moments.empty(5, True), jax.jit(lambda old, *new: old.join(Moments.of(*new, True)))
    for rows in np.split(h.astype(np.float32), 9):
        moments = add(moments, rows, np.ones(100, bool))
    np.testing.assert_allclose(
        find_axes(moments, 2)["explained"], PCA(2).fit(h).explained_variance_ratio_, atol=1e-4
    )


@pytest.mark.parametrize("size", [1, 2, 5, 64])
def test_binary_search(size):
    rng = np.random.default_rng(size)
    table, wanted = number_rows(rng.integers(-2, 3, (size, 3)))[0], rng.integers(-3, 4, (200, 3))
    places = {row: place for place, row in enumerate(map(tuple, table.tolist()))}
    found = search_rows(jax.numpy.int32(table.T), list(jax.numpy.int32(np.r_[wanted, table].T)))
    assert found.tolist() == [places.get(tuple(row), len(table)) for row in np.r_[wanted, table].tolist()]


def test_similarity_by_hand():
    a, b, none = np.array([[0], [0], [1], [2]]), np.array([[0], [1], [1]]), np.zeros((0, 1), int)
    assert jaxcov.similarity([a, none], [b, none]).tolist() == [[2 / 3, 0], [0, 1]]
    assert jaxcov.similarity([a], [b], multiset=True) == 2 / 5
    # They share start → 0 and 0 → 1, among five transitions.
    assert jaxcov.similarity(a, b, "tbtsim") == 2 / 5


@pytest.mark.parametrize(
    ("model", "criterion", "message"),
    [
        (dense_model((np.eye(8), np.zeros(8), "relu")), "bscov", "no recurrent layer"),
        (MODEL, "cell:layer=gru", "none of the recurrent layers: lstm_1:forward"),
        (toys.text_classifier("gru"), "cell_state", "has no vector c"),
        (toys.text_classifier("rnn"), "gate", "has no vector f"),
        (MODEL, "bscov:k=13", "from k=13"),
        (MODEL, "sequence:first=0,last=30", "more than 1,048,576 words"),
        (MODEL, "cell:first=5,last=2", "comes after"),
        (MODEL, "cell:first=8", "beyond the 8 steps"),
        (MODEL, "temporal", "needs profile="),
    ],
)
def test_refusals(model, criterion, message):
    with pytest.raises(jaxcov.InputError, match=message):
        jaxcov.measure(model, TEST, criterion)


def test_a_saved_profile_says_what_it_lacks():
    with pytest.raises(jaxcov.InputError, match=r"holds no abstraction of .*m=7"):
        jaxcov.measure(MODEL, TEST, "bscov:m=7", profile=profile())
    with pytest.raises(jaxcov.InputError, match="another model"):
        jaxcov.traces(toys.text_classifier(seed=1), TEST, jaxcov.abstract(MODEL, profile()))
    rows, x = (
        toys.row_classifier(),
        np.pad(np.random.default_rng(0).random((9, 5, 8)), ((0, 0), (0, 3), (0, 0))),
    )
    with pytest.raises(jaxcov.InputError, match="give padding=0"):
        jaxcov.traces(rows, x, jaxcov.abstract(rows, x, padding=0))


def test_the_manual_lists_them():
    assert manual_table(RECURRENT) in (Path(__file__).parents[2] / "docs/recurrent.md").read_text()
    assert all(type(parse_criterion(usage(name))) is kind for name, kind in RECURRENT.items())
