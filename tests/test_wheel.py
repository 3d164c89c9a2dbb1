"""jaxcov as a user gets it: built as a wheel, installed outside the checkout, and used as the README says."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jaxcov
from tests import independent

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[1]


def installed(folder):
    source = folder / "source"
    shutil.copytree(ROOT / "jaxcov", source / "jaxcov", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip, alone = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-index"]
    subprocess.run([*pip, "wheel", *alone, "--no-build-isolation", "-w", folder, source], check=True)
    subprocess.run([*pip, "install", *alone, "--target", folder / "site", *folder.glob("*.whl")], check=True)
    return folder / "site"


def readme_program():
    """All in one process, which imports JAX once."""
    readme = (ROOT / "README.md").read_text(encoding="utf-8").replace("\\\n", "")
    commands = [
        shlex.split(line) for line in re.findall(r"(?:^|\.venv/bin/)jaxcov (\w+(?: [-r].*)?)$", readme, re.M)
    ]
    assert {"demo", "audit", "repair", "report", "sweep"} <= {command[0] for command in commands}
    lines = ["from jaxcov.cli.main import main", *(f"assert main({command}) == 0" for command in commands)]
    return "\n".join([*lines, *re.findall(r"```python\n(.*?)```", readme, re.S), "print(jaxcov.__file__)"])


def test_the_readmes_examples_run_from_a_wheel(tmp_path):
    site = installed(tmp_path)
    quick = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "PYTHONPATH": str(site)}

    def said(*argv):
        done = subprocess.run(argv, cwd=tmp_path, env=os.environ | quick, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert "audit" in said(site / "bin/jaxcov", "--help")
    (tmp_path / "runs/demo").mkdir(parents=True)
    told = said(sys.executable, "-c", readme_program())
    assert told.splitlines()[-1] == str(site / "jaxcov/__init__.py")
    assert "fail after a change</h1>" in (tmp_path / "runs/audit/report.html").read_text(encoding="utf-8")

    demo = jaxcov.load_run(tmp_path / "runs/demo-2")
    models = sorted(demo.path.glob("inputs/*.safetensors"))
    votes = independent.votes(models, demo.findings["x"][..., None] / 255)
    assert len(votes) >= 10 and (votes != votes[:, :1]).any(axis=1).all()
    assert [model["accuracy"] > 0.93 for model in demo.summary["models"]] == [True] * 3
    assert "runs/demo-2/findings.png" in told and (demo.path / "findings.png").exists()
