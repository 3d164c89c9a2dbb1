import numpy as np
import pytest

import jaxcov
from jaxcov import InputError
from jaxcov.coverage.registry import parse_criterion
from jaxcov.graph.layout import Value
from jaxcov.graph.trace import Trace
from tests.toys import dense_model

IDENTITY = dense_model((np.eye(4), np.zeros(4), "linear"))


def trace_of(*layers):
    blank = np.zeros((len(layers[0]), 1), np.float32)
    return Trace(blank, blank, {str(i): Value.plain(np.float32(x)) for i, x in enumerate(layers)}, {}, {})


def test_raw_and_scaled_coverage_by_hand():
    x = np.float32([[2, 4, 10, 6], [7, 7, 7, 7]])  # the first scales to 0, 1/4, 1, 1/2; the second to nothing
    criteria = ["nc_raw:t=7", "nc_raw:t=6.5", "nc", "nc:t=0.25", "NC: t = 0.5"]
    results = jaxcov.measure(IDENTITY, x, criteria)
    assert [result.covered for result in results] == [1, 4, 3, 2, 1]
    assert [result.criterion for result in results] == criteria
    assert (results[3].total, results[3].value, results[3].layers) == (4, 0.5, {"d0": (2, 4)})


def test_a_feature_map_is_scaled_whole_and_then_averaged():
    maps = np.array([[[0, 2], [8, 2]]])  # two pixels, two channels
    np.testing.assert_allclose(trace_of(maps).neurons(), [[4, 2]])
    np.testing.assert_allclose(trace_of(maps).neurons(scaled=True), [[0.5, 0.25]])


def test_a_flat_channel_at_the_minimum_is_not_covered_by_rounding():
    for level in np.random.default_rng(0).random(20):
        maps = np.stack([np.full((1, 49), level), np.full((1, 49), 2)], axis=2)
        assert parse_criterion("nc").observe({"scaled": trace_of(maps).neurons(scaled=True)}).tolist() == [
            [False, True]
        ]


def test_padding_covers_nothing():
    # A row of zeros would cover both neurons.
    model = dense_model((-np.eye(2), [1, 1], "linear"))
    assert jaxcov.measure(model, np.full((500, 2), 3.5), "nc_raw")[0].covered == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nk", "unknown criterion 'nk'"),
        ("nc:k=3", "'k' is unknown.*write nc:t=0"),
        ("kmnc:k=3,k=4", "given twice"),
        ("kmnc:k=0", "k takes a whole number from 1"),
        ("nc:t=2", "from 0 to 1, got '2'"),
    ],
)
def test_bad_criteria(text, message):
    with pytest.raises(InputError, match=message):
        parse_criterion(text)
