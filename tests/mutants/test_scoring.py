"""The fast way against each mutant run plainly, and the scores on cases worked by hand."""

import numpy as np
import pytest

import jaxcov
from jaxcov.backends.cpu.shortcuts import FewChannels, FewRows, FewWeights
from jaxcov.data.dataset import Dataset
from jaxcov.graph import ops
from jaxcov.graph.graph import GraphBuilder
from jaxcov.graph.zoo.feedforward import ZOO
from jaxcov.mutation import running
from jaxcov.mutation.kills import Kills
from jaxcov.mutation.operators.catalogue import FAMILIES
from jaxcov.mutation.operators.change import Change, NoSiteError
from jaxcov.mutation.program import ProgramBuilder
from jaxcov.mutation.scoring import Scorer, keep_scores
from tests.models import test_lowering
from tests.mutants.making import changes, mutated, runner_of, target_of
from tests.sequence_toys import text_classifier, texts
from tests.tiers import in_tiers
from tests.toys import dense_model, random_params


def legal(target, operators, count):
    for operator in operators:
        try:
            yield from changes(target, operator, count)
        except NoSiteError:
            continue


def assert_fast_is_plain(model, x, target, made, **settings):
    """Returns the mutants' structures."""
    runner = runner_of(target, len(x), **settings)
    placements, seen = [runner.model.place(change) for change in made], []
    for numbers, answers in runner.run(placements, made.__getitem__, Dataset(x), keep_scores):
        seen += numbers
        for number, got in zip(numbers, answers, strict=True):
            expected = mutated(model, made[number]).logits(x)
            np.testing.assert_allclose(
                got.T, expected, atol=2e-5 * np.abs(expected).max(), err_msg=made[number].what
            )
    assert sorted(seen) == list(range(len(made)))
    return [placement.structure for placement in placements]


def random_case(graph, rows=20):
    rng = np.random.default_rng(0)
    return jaxcov.Model(graph, random_params(graph, rng)), rng.random((rows, *graph.input_shape), np.float32)


@pytest.mark.parametrize("seed", in_tiers(range(4)))
def test_narrow_networks_of_random_shapes(seed):
    model, x = random_case(test_lowering.random_graph(np.random.default_rng(seed)))
    target = target_of(model, x, scope="layer")
    assert_fast_is_plain(
        model, x, target, [*legal(target, ["gf"], 4), *legal(target, FAMILIES["model"][1:], 1)]
    )


@pytest.mark.integration
def test_a_deep_wide_network_in_several_stages():
    net = GraphBuilder((8, 8, 3))
    for block in range(5):
        skip = net.last if block else None
        net.add(f"conv{block}", ops.Conv((3, 3), (1, 1), ((1, 1), (1, 1)), 16, (1, 1)))
        net.add(f"norm{block}", ops.BatchNorm())
        net.add(f"relu{block}", ops.Activate(), activation="relu")
        net.add(f"sum{block}", ops.Merge("add"), net.last, skip or net.last)
    net.add("mean", ops.GlobalPool("mean"))
    net.add("scores", ops.Dense(3), activation="softmax")
    model, x = random_case(net.graph(), 10)
    target = target_of(model, x, only=["conv0", "conv1", "norm1", "relu1", "scores"])
    assert_fast_is_plain(model, x, target, list(legal(target, ["gf", "nai", "ld", "lam", "afrm"], 3)))
    assert len(runner_of(target, 10).model.ends) > 1


@pytest.mark.parametrize("between", [[], [ops.MaxPool((2, 2), (2, 2), ((0, 0), (0, 0)))], [ops.BatchNorm()]])
def test_every_shortcut(between):
    net, valid = GraphBuilder((15, 14, 2)), ((0, 0), (0, 0))
    net.add("first", ops.Conv((5, 5), (1, 1), valid, 6, (1, 1)), activation="relu", same=True)
    for op in between:
        net.add("between", op)
    net.add("second", ops.Conv((3, 3), (2, 1), valid, 7, (1, 2)), activation="tanh", same=True)
    net.add("flat", ops.Reshape())
    net.add("scores", ops.Dense(3))
    model, x = random_case(net.graph())
    made = [*changes(target_of(model, x, ratio=0.02), "gf", 6), *changes(target_of(model, x), "nai")]
    made += changes(target_of(model, x, ratio=0.001), "gf", 3) + changes(target_of(model, x), "neb", 4)
    taken = {each.shortcut for each in assert_fast_is_plain(model, x, target_of(model, x), made)}
    onward = {each.onward for each in taken if isinstance(each, FewChannels)}
    assert onward == ({False} if ops.BatchNorm() in between else {False, True})
    assert any(each.rows for each in taken if isinstance(each, FewChannels)) != (ops.BatchNorm() in between)
    assert {each.size > 4 for each in taken if isinstance(each, FewRows)} == {False, True}


@pytest.mark.integration
def test_a_shortcut_through_a_narrow_layer_after_a_wide_one():
    net, valid = GraphBuilder((8, 8, 16)), ((0, 0), (0, 0))
    net.add("wide", ops.Conv((3, 3), (1, 1), valid, 16, (1, 1)), activation="relu")
    net.add("narrow", ops.Conv((3, 3), (1, 1), valid, 4, (1, 1)), activation="relu")
    net.add("mean", ops.GlobalPool("mean"))
    model, x = random_case(net.graph())
    target = target_of(model, x, only=["narrow"])
    assert all(each.shortcut for each in assert_fast_is_plain(model, x, target, changes(target, "gf", 2)))


@pytest.mark.parametrize("bias", [False, True])
def test_the_shortcut_of_a_dense_layer(bias):
    net = GraphBuilder((200,))
    net.add("wide", ops.Dense(120, bias), activation="tanh")
    net.add("scores", ops.Dense(100, bias), activation="softmax")
    model, x = random_case(net.graph())
    target = target_of(model, x)
    taken = assert_fast_is_plain(model, x, target, list(legal(target, FAMILIES["model"], 3)))
    assert len({each.shortcut for each in taken if isinstance(each.shortcut, FewWeights)}) > 2


@pytest.mark.integration
def test_stacked_masked_recurrent_layers_in_both_directions():
    model, x = text_classifier(depth=2, bidirectional=True), texts(12)
    target = target_of(model, x, ratio=0.2)
    assert_fast_is_plain(
        model, x, target, list(legal(target, ["gf", "weight_sign", "state_reset", "gate_fuzz"], 2))
    )


def test_groups_and_windows_change_nothing(monkeypatch):
    model, x = random_case(
        dense_model((np.ones((4, 5)), np.ones(5), "relu"), (np.ones((5, 3)), np.ones(3), "softmax")).graph, 70
    )
    target = target_of(model, x)
    monkeypatch.setattr(running, "_TASKS", 1)
    assert_fast_is_plain(model, x, target, changes(target, "gf", 75))
    monkeypatch.setattr(running, "_GROUP_WORDS", 60)
    monkeypatch.setattr(running, "_WINDOW_BYTES", 1)
    assert_fast_is_plain(model, x, target, changes(target, "gf", 9), batch_size=3, shards=2)


@pytest.mark.integration
def test_more_mutants_need_no_more_kernels():
    target = target_of(*random_case(ZOO["lenet4"].graph((8, 8, 1))))
    model = runner_of(target, 100).model
    few, many = (
        ProgramBuilder(model, map(model.place, legal(target, ["gf", "ws", "neb", "ns"], n))).program
        for n in (100, 400)
    )
    assert len(few.prefix) == len(many.prefix)
    for ours, theirs in zip(few.stages, many.stages, strict=True):
        assert set(ours.variants) == set(theirs.variants)


def wrong_rows(model, x, labels, change, gap=0.0):
    target = target_of(model, x)
    scorer = Scorer(runner_of(target, len(x)), Dataset(x), labels, gap)
    return np.flatnonzero(~scorer.flag_right(change)).tolist()


def test_a_tie_is_decided_as_the_plain_graph_decides_it():
    """The shortcut subtracts the channel that the original added, which leaves a little rounding."""
    net, valid, rng = GraphBuilder((9, 9, 8)), ((0, 0), (0, 0)), np.random.default_rng(0)
    net.add("conv", ops.Conv((3, 3), (1, 1), valid, 2, (1, 1), bias=False))
    net.add("mean", ops.GlobalPool("mean"))
    kernel = np.zeros((3, 3, 8, 2), np.float32)
    kernel[:, :, 0] = rng.normal(size=(3, 3, 2))
    model, x = jaxcov.Model(net.graph(), {"conv": {"kernel": kernel}}), rng.random((20, 9, 9, 8), np.float32)
    silenced = Change("", {"conv": {"kernel": 0 * kernel}})
    target = target_of(model, x)
    assert runner_of(target, 20).model.place(silenced).structure.shortcut
    assert wrong_rows(model, x, np.arange(20) % 2, silenced) == list(range(1, 20, 2))


def test_a_nan_is_a_wrong_answer_and_a_lone_logit_has_two_classes():
    model, x = dense_model(([[1.0]], [0], "sigmoid")), np.float32([[-1], [1], [3]])
    labels = np.array([0, 1, 1])
    assert wrong_rows(model, x, labels, Change("", {"d0": {"bias": np.float32([-2])}})) == [1]
    assert wrong_rows(model, x, labels, Change("", {"d0": {"bias": np.float32([np.nan])}})) == [0, 1, 2]


def test_in_regression_a_row_kills_if_an_output_moves_further_than_the_gap():
    model, x = (
        dense_model(([[1.0, 0]], [0, 0], "linear")).changed(task="regression"),
        np.float32([[1], [2], [3], [-4]]),
    )
    assert wrong_rows(model, x, None, Change("", {"d0": {"kernel": np.float32([[1, 0.25]])}}), gap=0.5) == [
        2,
        3,
    ]


def test_scores_by_hand():
    labels, right = np.array([0, 0, 1, 1, 1, 2]), np.array([[1, 1, 1, 1, 0, 1], [1, 0, 1, 1, 1, 0]], bool)
    killing = [[1, 1, 0, 0, 0, 0], [0, 1, 1, 0, 0, 1], [0] * 6, [0, 0, 0, 0, 1, 0]]
    kills = Kills(np.packbits(killing, axis=1), right, np.array([0, 0, 0, 1]), labels, 4)
    matrix = kills.count_errors()
    assert matrix.errors.tolist() == [[2, 0, 0, 0], [1, 1, 1, 0], [0, 0, 0, 0], [0, 1, 0, 0]]
    assert matrix.scores.tolist() == [1 / 4, 3 / 4, 0, 1 / 4]
    assert matrix.error_rates.tolist() == [2 / 5, 3 / 5, 0, 1 / 4]
    assert matrix.class_error_rates[[1, 3]].tolist() == [[1 / 2, 1 / 2, 1, 0], [0, 1 / 3, 0, 0]]
    assert kills.count_errors(np.array([5, 0])).errors.tolist() == [
        [1, 0, 0, 0],
        [0, 0, 1, 0],
        [0] * 4,
        [0] * 4,
    ]
