"""The findings of every method, and what a replay says of them, against an independent forward pass."""

import pytest

from jaxcov.methods.registry import METHODS
from tests import sequence_toys as toys
from tests.methods.judging import assert_findings_are_real

FUZZ = {"mutations": "translation,brightness", "evaluations": 600}
SEARCHES = [
    ("auto", "image", {"evaluations": 800}),
    ("deepxplore", "pair", {"constraint": "occl"}),
    ("deephunter", "image", FUZZ),
    ("random", "image", FUZZ),
    ("deeptest", "image", FUZZ),
    ("tensorfuzz", "image", {"evaluations": 2000}),
    ("dlfuzz", "image", {}),
    ("fgsm", "image", {"linf": 60}),
    ("bim", "image", {"linf": 60}),
    ("deepfool", "image", {}),
    ("cw", "image", {"linf": 60, "step": 5, "steps": 30}),
    ("deepstellar", "text", {"evaluations": 600, "profile": toys.texts(30, seed=1)}),
    ("testrnn", "rows", {"evaluations": 800, "radius": 1000}),
    ("rnntest", "text", {}),
]
MORE_SEARCHES = [
    ("auto", "text", {"changes": "gradient,natural", "evaluations": 900}),
    ("auto", "sound", {"changes": "gradient,natural", "evaluations": 900}),
    ("deephunter", "pair", FUZZ),
    ("deepstellar", "sound", {"evaluations": 600, "profile": toys.sounds(6, seed=1)}),
    ("testrnn", "text", {"evaluations": 800}),
    ("testrnn", "rows", {"generation": "gradient", "epsilon": 20, "radius": 1000, "evaluations": 800}),
    ("rnntest", "sound", {"linf": 200, "steps": 10}),
]


def test_every_method_has_a_search():
    assert {method for method, _, _ in SEARCHES} == set(METHODS)


@pytest.mark.parametrize(
    ("method", "case", "settings"),
    [*SEARCHES, *(pytest.param(*search, marks=pytest.mark.integration) for search in MORE_SEARCHES)],
)
def test_findings_are_real(cases, method, case, settings, tmp_path):
    assert_findings_are_real(cases[case], method, tmp_path / "run", **settings)
