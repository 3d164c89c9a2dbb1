import numpy as np
import pytest

import jaxcov
from jaxcov.graph.layout import Value
from jaxcov.graph.trace import Trace
from jaxcov.search.gradient.objectives import CHOICES, RivalsObjective
from tests.toys import dense_model


def objective(choice, weights=(0, 0, 0)):
    return RivalsObjective(0.5, 6.0, np.array(weights), 2, 2, choice, "neurons")


def test_the_objective_by_hand():
    logits, values = np.float32([[9, 1, 4, 3]]), np.float32([[10, 5, 0.5]])
    traces, expected = [Trace(logits, logits, {"a": Value.plain(values)}, {}, {})], np.int32([0])
    assert objective("often")(traces, expected, np.int32([[0, 2]])) == 4 + 3 - 9 + 0.5 * (10 + 0.5)
    assert objective("threshold")(traces, expected, np.int32([[0, 2]])) == 4 + 3 - 9 + 0.5 * (5 + 10)


@pytest.mark.parametrize(
    ("choice", "shares"), [("often", [0, 0.25, 0.75]), ("seldom", [0.6, 0.4, 0]), ("weights", [0, 1, 0])]
)
def test_the_choice_of_neurons(choice, shares):
    drawn = objective(choice, (1, 5, 2)).draw(
        np.random.default_rng(0).random((4000, 2)), [np.array([0, 1, 3])]
    )
    np.testing.assert_allclose(np.bincount(drawn.ravel(), minlength=3) / drawn.size, shares, atol=0.02)


@pytest.mark.integration
@pytest.mark.parametrize("choice", [CHOICES[1], CHOICES[3]])
def test_findings_change_the_label_and_replay(digit_models, digits, tmp_path, choice):
    run = jaxcov.generate("dlfuzz", digit_models[0], "digits", neuron_choice=choice, out=tmp_path / "run")
    found, model = run.findings, jaxcov.load_model(digit_models[0])
    assert run.summary["already_failing"] == (model(digits.x / 255).argmax(axis=1) != digits.y).sum()
    assert len(found["x"]) > 20 and (found["expected"] == digits.y[found["seed_row"]]).all()
    assert (model(found["x"] / 255).argmax(axis=1) != found["expected"]).all()
    assert found["distance"].max() <= 31 and jaxcov.replay(run).ok and run.summary["stopped"] == "finished"


def test_a_close_mutant_that_adds_coverage_is_searched_from_again():
    # Neuron i wakes above 100.5 + i, and the class changes above 104.5.
    ladder = dense_model(
        (np.ones((1, 6)), -100.5 - np.arange(6), "linear"), (np.eye(6, 2, -3) * [0, 1], [0, 0], "linear")
    )
    settings = {"criterion": "nc_raw", "layers": "d0", "steps": 1, "step": 1, "linf": 9, "neuron_weight": 0}
    seed = np.array([[100]])
    near, far = (
        jaxcov.generate("dlfuzz", ladder, seed, task="classes", queue_l2=limit, **settings)
        for limit in (0.025, 0.1)
    )
    assert [near.summary[key] for key in ("queued", "findings", "seeds", "stopped")] == [2, 0, 1, "finished"]
    assert (far.summary["queued"], far.findings["x"].tolist(), far.summary["evaluations"]) == (4, [[105]], 10)
