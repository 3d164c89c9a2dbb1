"""The typed keywords are the settings that each function takes."""

import importlib
import inspect
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import jaxcov
from jaxcov.cli.common import Flags
from jaxcov.core import plugins
from tests import write_keywords

COMMANDS = {"measure": "coverage"} | {
    name: name for name in ("generate", "audit", "prioritize", "mutate", "repair", "detect", "train")
}
# Python takes these under other names, or has no use for them.
FLAGS_ALONE = {
    "model",
    "criterion",
    "method",
    "distributed",
    "coordinator",
    "processes",
    "process_index",
    "detector",
    "recipe",
}

PROGRAM = """
import numpy as np
import jaxcov

x = np.zeros((4, 3))
run = jaxcov.generate("bim", "m.h5", x, linf=0.1, rows=slice(2), loop="host", patch_size=(3, 3), seed=None)
jaxcov.measure("m.h5", (batch for batch in [x]), ["nc"], min_coverage=0.5, profile=x)[0].covered
jaxcov.measure("m.h5", x, [jaxcov.as_criterion(np.isfinite), "nc"], plugin="parts")
jaxcov.generate(jaxcov.as_method(base="bim")(dict), "m.h5", x, own=1, oracle=np.allclose)
jaxcov.measure("m.h5", x, batchsize=8)  # refused
jaxcov.measure("m.h5", x, linf=0.1)  # refused
jaxcov.generate("bim", "m.h5", x, steps="many")  # refused
jaxcov.audit("m.h5", x, loop="gpu")  # refused
jaxcov.mutate("m.h5", x, mutants=2.5)  # refused
jaxcov.load_data(x, header="yes")  # refused
"""


def test_the_types_are_those_of_the_options():
    written = write_keywords.FILE.read_text(encoding="utf-8")
    assert written == write_keywords.write(), "run python -m tests.write_keywords"


@pytest.mark.parametrize(("name", "command"), COMMANDS.items())
def test_each_flag_is_a_typed_keyword(name, command, monkeypatch):
    monkeypatch.setattr(plugins, "_ACTIVE", {})  # whose methods add flags
    importlib.import_module(f"jaxcov.cli.{command}").define(flags := Flags())
    function = getattr(jaxcov, name)
    parameters = inspect.signature([*typing.get_overloads(function), function][0]).parameters
    (keywords,) = typing.get_args(parameters["keywords"].annotation)
    assert set(flags.values) - FLAGS_ALONE <= {*parameters, *keywords.__annotations__}
    assert set(keywords.__annotations__) <= {*flags.values, "plugin", "oracle"}  # which plug-ins bring


@pytest.mark.integration
def test_mypy_refuses_a_wrong_keyword_or_type(tmp_path):
    pytest.importorskip("mypy")
    (file := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", file]
    said = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True).stdout
    refused = {int(line.split(":")[1]) for line in said.splitlines() if ": error:" in line}
    assert refused == {number for number, line in enumerate(PROGRAM.splitlines(), 1) if "refused" in line}, (
        said
    )
