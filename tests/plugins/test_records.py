"""Runs and sweeps know the code that made them, and never run what a folder names."""

import functools
import subprocess
import sys
import types

import numpy as np
import pytest

import jaxcov
from jaxcov.core import plugins
from jaxcov.core.code_hash import CodeHash
from jaxcov.jobs.sweep import identity
from tests.plugins import own_parts as own
from tests.plugins.own_parts import IMAGES

MODEL = own.make_model()
SOURCE = """
import functools, jax, numpy as np, jaxcov
LEVEL, TABLE = 0.5, np.arange(3)
@jax.jit
def helper(v):
    return v + 0 * TABLE[1]
class Box:
    def get(self):
        return LEVEL
@jaxcov.as_criterion
def lit(values):
    return helper(values) > Box().get()
"""


def define(source):
    scope = {"__name__": "__main__"}
    exec(source, scope)
    return scope


def covered(level):
    return (own.hidden(IMAGES) > level).any(axis=0).sum()


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("> Box", ">= Box", False),
        ("0.5", "0.6", False),
        ("arange(3)", "arange(4)", False),
        ("v + 0", "v - 0", False),
        ("return LEVEL", "return -LEVEL", False),
        ("class Box", "\n# A comment.\nget = 1\nclass Box", True),  # only an attribute has that name
    ],
)
def test_the_hash_follows_all_that_the_code_reads(old, new, same):
    first, second = (define(text)["lit"].hash_code().sha256 for text in (SOURCE, SOURCE.replace(old, new)))
    assert (first == second) == same


def test_the_hash_follows_closures_partials_and_other_modules():
    def make(level):
        module = types.ModuleType("levels")
        module.level = level
        return (lambda v: v > level), functools.partial(np.greater, level), (lambda v: v > module.level)

    first, again, other = ([CodeHash(each, "").sha256 for each in make(level)] for level in (1, 1, 2))
    assert first == again and not set(first) & set(other)


def test_a_changed_global_is_compiled_anew(monkeypatch):
    scope, cleared = define(SOURCE), []
    assert jaxcov.measure(MODEL, IMAGES, scope["lit"], layers="d0")[0].covered == covered(0.5)
    scope["LEVEL"] = 2.0
    assert jaxcov.measure(MODEL, IMAGES, "lit", layers="d0")[0].covered == covered(2) != covered(0.5)
    monkeypatch.setattr("jax.clear_caches", lambda: cleared.append(True))
    jaxcov.measure(MODEL, IMAGES, "lit", layers="d0")
    assert not cleared


def test_a_sweep_runs_again_only_what_changed(tmp_path, monkeypatch):
    def sweep(source):
        base, grid = (
            {"model": MODEL, "data": IMAGES, "layers": "d0"},
            {"criterion": [define(source)["lit"], "nc"]},
        )
        points = jaxcov.sweep(base, grid, command="coverage", out=tmp_path).points
        return points[0].outcomes[0].run.summary["coverage"][0]["covered"], len(
            [*(tmp_path / "runs").iterdir()]
        )

    assert sweep(SOURCE) == sweep(SOURCE) == (covered(0.5), 2)
    assert sweep(SOURCE.replace("0.5", "2.0")) == (covered(2), 3)
    monkeypatch.setattr(identity, "hash_package", lambda: "another jaxcov")
    assert sweep(SOURCE) == (covered(0.5), 5)


MODULE = """
import pathlib, jax, jax.numpy as jnp, jaxcov
pathlib.Path("imported").touch()
@jaxcov.as_mutation
def flip(key, x):
    return x[::-1]
@jaxcov.as_oracle
def moves(seed_output, output):
    return jnp.abs(output - seed_output).max() > 0.2
@jaxcov.as_method
def flipping(budget=100):
    return {"mutations": flip, "oracle": moves, "evaluations": budget, "batch_size": 20}
class Above(jaxcov.parts.DenseBits):
    t: float = 0.5
    def observe(self, activations):
        return activations["neurons"] > self.t
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    jaxcov.save_model(MODEL, "model.safetensors")
    np.save("x.npy", IMAGES)
    (tmp_path / "mine.py").write_text(MODULE)
    yield tmp_path
    sys.modules.pop("mine", None)


def test_a_replay_asks_for_the_plugin_and_refuses_another(folder, cli, monkeypatch):
    def forget():
        monkeypatch.setattr(plugins, "_ACTIVE", {})
        monkeypatch.setattr(plugins, "_BY_HASH", {})
        sys.modules.pop("mine", None)
        (folder / "imported").unlink(missing_ok=True)

    flags = "--model=model.safetensors", "--data=x.npy", "--method=flipping", "--budget=60"
    assert cli("generate", "--plugin=mine", *flags, "--out=run")[0] == 0
    found = jaxcov.load_run("run")
    assert found.summary["evaluations"] == 60
    assert (found.findings["x"] == IMAGES[found.findings["seed_row"], ::-1]).all()
    forget()
    for command in ("replay", "report"):
        status, _, told = cli(command, "run")
        assert status == 2 and "name it with --plugin" in told and not (folder / "imported").exists()
    assert cli("replay", "run", "--plugin=mine.py")[0] == 0
    forget()
    assert cli("generate", "--flagfile=run/flags.txt", "--out=again")[0] == 0
    assert (jaxcov.load_run("again").findings["x"] == found.findings["x"]).all()
    forget()
    (folder / "mine.py").write_text(MODULE.replace("0.2", "0.25"))
    status, _, told = cli("replay", "run", "--plugin=mine")
    assert status == 2 and "the oracle moves is not what the run used" in told
    status, _, told = cli("generate", "--flagfile=run/flags.txt", "--out=run", "--resume")
    assert status == 2 and "was made with other code as the" in told


@pytest.mark.parametrize(
    ("text", "told"), [("1 / 0", "failed with ZeroDivisionError"), ("", "holds no decorated function")]
)
def test_a_module_that_cannot_serve(folder, cli, text, told):
    (folder / "mine.py").write_text(text)
    status, _, error = cli("coverage", "--plugin=mine", "--model=model.safetensors", "--data=x.npy")
    assert status == 2 and told in error


@pytest.mark.integration
def test_workers_are_sent_the_code(folder):
    (folder / "base.txt").write_text("--model=model.safetensors\n--data=x.npy\n--layers=d0\n")
    flags = "--command=coverage", "--base=base.txt", "--grid=criterion=above,above:t=2", "--out=sweep"
    command = [
        sys.executable,
        "-m",
        "jaxcov",
        "sweep",
        "--plugin=mine",
        *flags,
        "--cluster=local",
        "--workers=1",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    runs = map(jaxcov.load_run, (folder / "sweep/runs").iterdir())
    assert sorted(run.summary["coverage"][0]["covered"] for run in runs) == [covered(2), covered(0.5)]
