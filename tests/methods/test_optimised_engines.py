"""Each engine under each loop, compiled as users get it, against an independent forward pass."""

import numpy as np
import pytest

import jaxcov
from tests import independent
from tests.methods.judging import assert_findings_are_real

pytestmark = [
    pytest.mark.integration,
    pytest.mark.usefixtures("optimised"),
    pytest.mark.parametrize("loop", ["host", "device"]),
]


@pytest.mark.parametrize(
    ("method", "case", "settings"),
    [
        ("deepxplore", "pair", {"constraint": "occl"}),
        ("deephunter", "image", {"mutations": "translation,brightness", "evaluations": 600}),
        ("auto", "rows", {"evaluations": 800}),
    ],
)
def test_findings_are_real(cases, method, case, settings, loop, tmp_path):
    assert_findings_are_real(cases[case], method, tmp_path / "run", loop=loop, **settings)


def test_mutants_make_the_errors_that_they_are_said_to(cases, loop, tmp_path):
    (file,), x, _ = cases["image"]
    run = jaxcov.mutate(file, x, operators="gf,nai", mutants=4, loop=loop)
    files = [tmp_path / f"{name}.safetensors" for name in run.mutants["name"]]
    for path in files:
        jaxcov.save_model(jaxcov.load_mutant(run, path.stem), path)
    own, *votes = independent.votes([file, *files], x[..., None] / 255).T
    errors = [np.bincount(own[each != own], minlength=10) for each in votes]
    np.testing.assert_array_equal(run.mutants["errors"], errors)
    assert np.any(errors)
