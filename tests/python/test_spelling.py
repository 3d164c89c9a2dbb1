"""A message names a setting as the caller types it, and repeats the caller's own text unchanged."""

import pickle

import numpy as np
import pytest

import jaxcov
from jaxcov.core import spelling
from jaxcov.core.terminal import Terminal
from tests.toys import dense_model

MODEL, X = dense_model((np.eye(3), np.zeros(3), "softmax")), np.eye(3)


@pytest.fixture(autouse=True)
def _no_earlier_text(monkeypatch):
    monkeypatch.setattr(spelling, "_verbatim", set())


def refusal(function, *arguments, **keywords):
    with pytest.raises(jaxcov.InputError) as caught:
        function(*arguments, **keywords)
    return caught.value


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("give a smaller --batch_size", "give a smaller batch_size="),
        ("give --header or --noheader.", "give header=True or header=False."),
        ("use --noise=2, or --resume", "use noise=2, or resume=True"),
        ("class 2 (--class_order=text);", "class 2 (class_order='text');"),
        ("--criterion=bscov:k=3,m=10: it is odd", "criterion='bscov:k=3,m=10': it is odd"),
        ("give --resize=HEIGHT,WIDTH", "give resize=(HEIGHT, WIDTH)"),
        ("unknown --method 'best'", "unknown method='best'"),
        ("the run's --domain and the model's --task", "the run's domain= and the model's task="),
        ("--output=dense 1 comes too late", "output=dense 1 comes too late"),
    ],
)
def test_flags_become_keywords(written, shown):
    assert spelling.respell(written) == shown
    assert spelling.respell(shown) == shown
    with spelling.command_line():
        assert spelling.respell(written) == written


@pytest.mark.parametrize(
    "text",
    [
        "a--rows and runs/--seed=3/x.npz and --rows.csv and --rows/x",
        "the column 'use --rows here' and \"it's --seed\"",
        "the exporter says: try --verbose",
        "well -- or not",
    ],
)
def test_other_dashes_stay(text):
    assert spelling.respell(text) == text


def test_one_fault_in_python_and_in_a_command(cli, tmp_path):
    jaxcov.save_model(MODEL, model := tmp_path / "m.safetensors")
    np.save(data := tmp_path / "x.npy", X)
    status, _, errors = cli("coverage", f"--model={model}", f"--data={data}", "--batch_size=0")
    error = refusal(jaxcov.measure, model, data, batch_size=0)
    assert status == 2 and errors.startswith("jaxcov: --batch_size takes a whole number from 1")
    assert str(error).startswith("batch_size= takes a whole number from 1")
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_a_keyword_that_differs_from_its_flag_is_named():
    assert str(refusal(jaxcov.measure, MODEL, X, "nc:t=9")).startswith("criteria='nc:t=9': ")
    assert "one models=" in str(refusal(jaxcov.generate, "auto", [MODEL] * 3, X))


def test_a_path_and_a_value_that_look_like_flags_stay(tmp_path):
    np.save(path := tmp_path / "all --rows of x.npy", X)
    error = refusal(jaxcov.load_data, path, label_column="by --seed 3")
    assert str(error) == f"label_column=by --seed 3 does not apply to {path}"


def test_verbose_output_names_keywords(capsys):
    Terminal().say("Stopped by --seconds.")
    assert capsys.readouterr().out == "Stopped by seconds=.\n"
