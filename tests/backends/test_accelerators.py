"""Every kernel that a job compiles, built as for an accelerator, lowers for CUDA and TPU."""

import sys

import jax
import numpy as np
import pytest

import jaxcov
from jaxcov.backends import compiling
from jaxcov.training import fitting
from tests.runs.crashing import tiny_case

pytestmark = pytest.mark.integration


@pytest.fixture
def exported(monkeypatch):
    """The names of the kernels that were exported. They still run here."""
    names = set()

    def checked(function, **_):
        def traced(*arguments):
            name = getattr(function, "__name__", type(function).__name__)
            if name == "take_steps":  # named by its engine, or by the pass that this streams
                name = type(getattr(arguments[0], "job", arguments[0])).__name__
            if name not in names:
                names.add(name)
                structure = jax.tree.structure(arguments)
                flat = jax.jit(lambda *leaves: jax.tree.leaves(function(*structure.unflatten(leaves))))
                shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jax.tree.leaves(arguments))
                jax.export.export(flat, platforms=["cuda", "tpu"])(*shapes)
            return function(*arguments)

        return kernels.setdefault(function, jax.jit(traced))

    kernels, stand_ins = {}, {compiling.backend: lambda: "gpu", compiling.kernel: checked}
    stand_ins |= {fitting._make_kernels: fitting._make_kernels.__wrapped__}
    for module in [module for name, module in sys.modules.items() if name.startswith("jaxcov.")]:
        for name, value in list(vars(module).items()):
            for original, stand_in in stand_ins.items():
                if value is original:
                    monkeypatch.setattr(module, name, stand_in)
    return names


# Imported before the fixture looks for their names.
JOBS = jaxcov.measure, jaxcov.generate, jaxcov.mutate


def test_all_kinds_of_job(exported):
    (model, x), (measure, generate, mutate) = tiny_case(40), JOBS
    y = np.asarray(model((x / 255 - 0.5) / 0.1).argmax(axis=1))
    measure(model, x, ["nc", "kmnc"], profile=x)
    assert generate("dlfuzz", model, x, steps=2).summary["findings"]
    assert generate("deephunter", model, x, evaluations=100, round_size=80).summary["findings"]
    assert len(set(generate("auto", model, x, evaluations=1500).findings["family"])) == 2
    mutate(model, x, y, operators="gf,le", mutants=2, profile=(x, y), epochs=1, repeats=1, fine_tune=True)
    engines = {"_Numbered", "GradientEngine", "JudgingPass", "FuzzEngine", "AutoEngine", "MutantEngine"}
    assert exported >= engines | {"side_by_side"}
