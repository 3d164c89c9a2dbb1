"""Comparisons of two classifiers whose boundaries are known by hand."""

import numpy as np
import pytest

import jaxcov
from jaxcov.core.errors import InputError
from tests.tiers import in_tiers
from tests.toys import dense_model, threshold_model

LOW, HIGH = 2.0, 2.004  # the models differ where a row's sum lies between these
SEARCH = {"linf": 0.1, "evaluations": 4000, "batch_size": 8, "shards": 1}


def make_rows():
    """Returns 12 rows within reach of the sliver, 2 inside it, and 6 out of reach."""
    rng = np.random.default_rng(0)
    sums = np.array([*np.linspace(1.75, 1.95, 6), *np.linspace(2.05, 2.25, 6), 2.001, 2.003, *[1, 3] * 3])
    x = rng.uniform(-0.1, 0.1, (len(sums), 4))
    return np.float32(x - x.mean(axis=1, keepdims=True) + sums[:, None] / 4)


def white(level):
    return threshold_model(np.full(4, 10), 10 * level)


def black(level):
    def predict(x):
        above = 1 / (1 + np.exp(10 * (level - x.sum(axis=1))))
        return np.stack([1 - above, above], axis=1)

    return jaxcov.black_box(predict)


def labels_only(level):
    return jaxcov.black_box(lambda x: (x.sum(axis=1) > level).astype(int))


@pytest.mark.parametrize(
    ("first", "second"), in_tiers([(white, black), (black, white), (white, white), (white, labels_only)])
)
def test_every_seed_within_reach_is_led_into_the_sliver(first, second):
    x = make_rows()
    run = jaxcov.generate("auto", [first(LOW), second(HIGH)], x, x.sum(axis=1) > LOW, **SEARCH)
    sums = run.findings["x"].sum(axis=1)
    assert sorted(run.findings["seed_row"]) == list(range(12))
    assert ((sums > LOW) & (sums < HIGH)).all()
    assert (run.findings["got"] == [1, 0]).all()
    assert np.abs(run.findings["x"] - x[run.findings["seed_row"]]).max() <= 0.1 + 1e-6
    compared = run.summary["comparison"]
    assert [each["row"] for each in compared["examples"]] == [12, 13]
    assert (compared["differing"], compared["better"]) == (2, [2, 0])


def test_models_of_other_widths_are_refused():
    three = dense_model((np.ones((4, 3)), np.zeros(3), "softmax"), name="three")
    with pytest.raises(InputError, match="three has 3 outputs"):
        jaxcov.generate("auto", [white(LOW), three], make_rows())
