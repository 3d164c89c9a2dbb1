"""The programs of examples/, run against the installed wheel."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import jaxcov
from tests import independent
from tests.test_wheel import ROOT, installed

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    site = installed(folder)

    def python(*argv):
        environment = os.environ | {"PYTHONPATH": str(site)}
        done = subprocess.run(
            [sys.executable, *argv], cwd=folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert python("-c", "import jaxcov; print(jaxcov.__file__)").startswith(str(site))
    return folder, python


def test_a_new_criterion_is_swept_on_a_cluster(run):
    folder, python = run
    told = python(ROOT / "examples/new_criterion.py")
    assert re.findall(r"^(\S+) +coverage 0\.\d+, [1-9]\d* findings", told, re.M) == [
        "deviations",
        "nc:t=0.75",
        "kmnc:k=8",
    ]
    runs = [jaxcov.load_run(path).summary for path in (folder / "runs/deviations/runs").iterdir()]
    assert sorted(len(each.get("plugins", ())) for each in runs) == [0, 0, 0, 0, 1, 1]


def test_findings_of_a_new_mutation_and_oracle_replay(run, digits):
    folder, python = run
    python(example := ROOT / "examples/new_mutation_and_oracle.py")
    assert "each still fails" in python("-m", "jaxcov", "replay", "runs/drift", f"--plugin={example}")
    found = jaxcov.load_run(folder / "runs/drift").findings
    x, seeds = (each.reshape(-1, 8, 8, 1) for each in (found["x"], digits.x[found["seed_row"]]))
    changed = (x != seeds).any(axis=(2, 3))
    assert len(x) > 20 and (changed.sum(axis=1) == 1).all() and not x[changed].any()
    scores = (
        np.exp(independent.forward(folder / "runs/drift/inputs/model0.safetensors", v / 255))
        for v in (x, seeds)
    )
    after, before = (each / each.sum(axis=1, keepdims=True) for each in scores)
    assert (np.abs(after - before).max(axis=1) > 0.2).all()


def test_the_training_loop_tracks_coverage(run):
    shares = re.findall(r"kmnc\S* +([\d.]+)", run[1](ROOT / "examples/training_loop.py"))
    assert len(shares) > 1 and all(float(share) > 0 for share in shares)
