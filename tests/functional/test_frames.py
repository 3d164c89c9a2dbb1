"""The pure interface reads a pandas frame as a job does."""

import keras
import numpy as np
import pandas as pd
import pytest

import jaxcov
from tests.toys import echo_model

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame({"a": RANDOM.normal(size=20), "b": RANDOM.normal(9, size=20), "c": [True, False] * 10})


@pytest.fixture(scope="module")
def network():
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, name="hidden"), keras.layers.Dense(2)])


def test_a_tracker_matches_columns_by_name(network):
    tracker = jaxcov.CoverageTracker(network, "kmnc:k=20", profile=FRAME)
    frames = FRAME.to_numpy(float), FRAME, FRAME[["c", "b", "a"]]
    truth, *others = (tracker.results(tracker.update(tracker.init(), x)[0])[0].covered for x in frames)
    assert others == [truth, truth]
    with pytest.raises(jaxcov.InputError, match="other names"):
        tracker.update(tracker.init(), FRAME.rename(columns={"a": "z"}))


def test_activations_take_a_frame_with_flags(network):
    hidden = jaxcov.activations(network, FRAME, layers=...)["hidden"]
    np.testing.assert_allclose(hidden, network.layers[0](FRAME.to_numpy(np.float32)), atol=1e-5)
    with pytest.raises(jaxcov.InputError, match="layers takes a name"):
        jaxcov.activations(network, FRAME, layers=1)


def test_two_orders_of_columns_are_refused_if_the_model_names_none():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 3)), columns=["a", "b", "c"])
    with pytest.raises(jaxcov.InputError, match="the column 'a' where the data has 'b'"):
        jaxcov.measure(echo_model(3), frame[["b", "a", "c"]], "kmnc", profile=frame)
