"""Every flag that a message suggests is one that its command takes."""

import ast
import importlib
from pathlib import Path

import numpy as np
import pytest

import jaxcov
from jaxcov.cli.advice import fit_advice, flags_named, is_flag
from jaxcov.cli.common import Flags
from jaxcov.cli.main import _WITHOUT_PLUGINS, COMMANDS
from tests.toys import dense_model

PLACEHOLDERS = {"name", "FLAG", "version", "stdin"}


def flags_of(command):
    flags = Flags()
    if command not in _WITHOUT_PLUGINS:
        flags.plugins([])
    importlib.import_module(f"jaxcov.cli.{command}").define(flags)
    return set(flags.values)


def texts_in(path):
    """Each string of a source file, with X for what an f-string fills in."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    formatted = [node for node in ast.walk(tree) if isinstance(node, ast.JoinedStr)]
    parts = {id(part) for node in formatted for part in node.values}
    yield from (
        "".join(part.value if isinstance(part, ast.Constant) else "⋯" for part in node.values)
        for node in formatted
    )
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in parts:
            yield node.value


@pytest.fixture(scope="module")
def texts():
    return [
        text for path in Path(jaxcov.__file__).parent.rglob("*.py") for text in texts_in(path) if "--" in text
    ]


def test_every_flag_in_the_source_exists(texts):
    known = set().union(*map(flags_of, COMMANDS)) | PLACEHOLDERS
    assert not {name for text in texts for name in flags_named(text) if not is_flag(name, known)}


@pytest.mark.parametrize("command", sorted(set(COMMANDS) - {"sweep"}))
def test_no_message_can_advise_a_flag_that_the_command_lacks(texts, command):
    flags = flags_of(command)
    for text in texts:
        advised = [
            part.split()[0] for part in fit_advice(text, flags).split("; give ")[1:] if part.startswith("--")
        ]
        assert all(is_flag(name, flags) for name in flags_named(" ".join(advised))), text


@pytest.mark.parametrize(
    ("message", "fitted"),
    [
        ("it is odd; give --data, or --rows", "it is odd; give --data"),
        ("it is odd; give --rows, or give --data", "it is odd; give --data"),
        ("it is odd. Check --rows. To go on, give --nobgr", "it is odd. To go on, give --nobgr"),
        ("--rows=0:9 is odd; list them with --class_names, or give --ignore_labels", "--rows=0:9 is odd"),
    ],
)
def test_advice_keeps_the_cause_and_what_works(message, fitted):
    assert fit_advice(message, {"data", "bgr"}) == fitted


@pytest.mark.integration
def test_each_task_that_audit_suggests_works(cli, tmp_path):
    jaxcov.save_model(dense_model((np.eye(3), np.zeros(3), "sigmoid")), tmp_path / "m.safetensors")
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(20, 3)))
    command = "audit", f"--model={tmp_path}/m.safetensors", f"--data={tmp_path}/x.npy", "--evaluations=50"
    status, _, errors = cli(*command, f"--out={tmp_path}/refused")
    advised = [word for word in errors.split() if word.startswith("--")]
    assert status == 2 and len(advised) == 3
    for flag in advised:
        assert cli(*command, flag, f"--out={tmp_path}/{flag[7:]}")[0] == 0


def test_replay_advises_only_its_own_flags(cli, tmp_path):
    x, names = np.eye(3)[np.arange(30) % 3] + np.linspace(0, 0.1, 30)[:, None], np.array(list("abc") * 10)
    np.savez(tmp_path / "set.npz", x=x, y=names)
    jaxcov.generate(
        "bim",
        dense_model((np.eye(3), np.zeros(3), "softmax")),
        tmp_path / "set.npz",
        linf=1,
        out=tmp_path / "run",
    )
    jaxcov.save_model(dense_model((np.eye(3, 4), np.zeros(4), "softmax")), tmp_path / "wider.safetensors")
    status, _, errors = cli("replay", tmp_path / "run", f"--model={tmp_path}/wider.safetensors")
    assert status == 2 and "4 classes" in errors and flags_named(errors) <= flags_of("replay")
