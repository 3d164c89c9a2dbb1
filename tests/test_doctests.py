"""Every public name documents itself with an example, and every example in the package runs."""

import doctest
import importlib
import inspect
from pathlib import Path

import numpy as np
import pytest

import jaxcov
from jaxcov.core import plugins

ROOT = Path(jaxcov.__file__).parent


def find_examples():
    for path in sorted(ROOT.rglob("*.py")):
        if ">>> " in path.read_text(encoding="utf-8"):
            name = ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")
            for test in doctest.DocTestFinder().find(importlib.import_module(name)):
                trains = any("jaxcov.train" in example.source for example in test.examples)
                if test.examples:
                    yield pytest.param(test, id=test.name, marks=[pytest.mark.integration] if trains else [])


@pytest.mark.parametrize("name", jaxcov.__all__)
def test_a_public_name_has_an_example_and_explains_its_arguments(name):
    public = getattr(jaxcov, name)
    text = public.__doc__ or ""
    assert doctest.DocTestParser().get_examples(text)
    if inspect.isfunction(public):
        prose = text.partition(">>>")[0]
        assert [each for each in inspect.signature(public).parameters if each not in prose] == []


@pytest.mark.parametrize("test", list(find_examples()))
def test_example(test, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plugins, "_ACTIVE", {})  # so that other tests do not meet an example's parts
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    # A public example may rely on nothing that its module happens to import.
    if test.name.rpartition(".")[2] in jaxcov.__all__:
        test.globs = {"__name__": "__main__"}
    test.globs |= {"jaxcov": jaxcov, "np": np}
    report = []
    failed, _ = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test, out=report.append)
    assert not failed, "".join(report)
