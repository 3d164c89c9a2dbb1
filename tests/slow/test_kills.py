"""Twenty kills at random moments, for each engine."""

import os

import numpy as np
import pytest

from tests.runs.crashing import SEARCHES, killed_and_resumed

pytestmark = pytest.mark.skipif(not os.environ.get("JAXCOV_SLOW"), reason="set JAXCOV_SLOW=1")


@pytest.mark.parametrize(
    ("engine", "longer"),
    [
        ("gradient", {"steps": 40, "step": 1, "evaluations": 40_000}),
        ("fuzz", {"evaluations": 30_000}),
        ("auto", {"evaluations": 150_000}),
    ],
)
def test_nothing_is_lost_or_doubled(engine, longer, tmp_path):
    killed_and_resumed(SEARCHES[engine] | longer, tmp_path, np.random.default_rng(0).uniform(0, 0.2, 20))
