import numpy as np
import pytest

from jaxcov.graph.trace import Trace
from jaxcov.search.gradient.objectives import JointGoal, JointObjective
from jaxcov.search.oracles import TIE, ClassOracle, RegressionOracle
from jaxcov.tasks.classes import Classes
from jaxcov.tasks.regression import Regression


def traces(*outputs):
    return [Trace(*[np.float32([np.atleast_1d(output)])] * 2, {}, {}, {}) for output in outputs]


@pytest.mark.parametrize(
    ("outputs", "fails"),
    [
        (([1, 0], [5, 2], [3, -3]), False),
        (([1, 0], [5, 2], [-3, 3]), True),
        (([1, 0], [2, 2.00001]), False),
        (([1, 0], [2, 2.001]), True),
        (([1, 0], [1e6, 1e6 + 1]), False),
        (([1, 0], [np.nan, 0]), True),
        (([1, 0], [np.inf, 0]), True),
    ],
)
def test_classes(outputs, fails):
    assert ClassOracle().fails(traces(*outputs), np.float32([TIE])).item() is fails


@pytest.mark.parametrize(
    ("angles", "with_signs", "without"),
    [
        ((-0.05, 0.05, 0.1), False, False),
        ((-0.15, 0.0, 0.1), True, True),
        ((0.1, 0.2, 0.9), False, True),
        ((-0.1, -0.2, -0.9), False, True),
        ((-0.1, 0.10001), False, False),
        ((-1e-6, 0.5), False, True),
        (([0, 0.3], [0.01, -0.3]), True, True),
    ],
)
def test_regression(angles, with_signs, without):
    for sign_change, fails in ((True, with_signs), (False, without)):
        assert RegressionOracle(0.2, sign_change).fails(traces(*angles), np.float32([TIE])).item() is fails


def test_the_odd_model():
    assert ClassOracle().odd_model(np.array([[1, 7, 7], [7, 7, 2], [1, 2, 3]])).tolist() == [0, 2, -1]
    assert ClassOracle().odd_model(np.array([[1, 1, 2, 2], [1, 2, 1, 1]])).tolist() == [-1, 1]
    assert ClassOracle().odd_model(np.array([[1, 2]])).tolist() == [-1]
    assert RegressionOracle(0.2, True).odd_model(np.array([[0.1, -0.4, 0.2]])).tolist() == [1]


def test_the_objective_for_four_models_and_for_regression():
    objective, goal = (
        JointObjective(lambda1=2.0, lambda2=0.0, task=Classes()),
        JointGoal(np.array([2]), np.zeros((1, 4), int)),
    )
    assert objective(traces([0, 1], [0, 2], [0, 4], [0, 8]), np.array([1]), goal).item() == 1 + 2 - 2 * 4 + 8
    objective = objective.replace(task=Regression())
    assert objective(traces(1, 2, 4, 8), np.array([0.5]), goal).item() == 1 + 2 - 2 * 4 + 8


def test_goals_are_drawn_evenly_among_uncovered_neurons():
    uniform = np.random.default_rng(0).random((3000, 3))
    tables = [np.array([True, False, True, False]), np.array([True, True, True])]
    goal = JointObjective(1, 1, Classes()).draw(uniform, tables)
    np.testing.assert_allclose(np.bincount(goal.neurons[:, 0]) / 3000, [0, 0.5, 0, 0.5], atol=0.04)
    np.testing.assert_allclose(np.bincount(goal.neurons[:, 1]) / 3000, [1 / 3] * 3, atol=0.04)
    np.testing.assert_allclose(np.bincount(goal.target) / 3000, [0.5, 0.5], atol=0.04)
    assert set(JointObjective(1, 1, Classes(), target=1).draw(uniform, tables).target) == {1}
