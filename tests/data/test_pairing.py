"""What a model settles about its data, and what a run records of it."""

import dataclasses
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import jaxcov
from jaxcov import InputError
from jaxcov.graph import ops
from jaxcov.graph.graph import INPUT, GraphBuilder
from tests.data.test_class_names import paired

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 4)).astype(np.float32).round(3)
Y = (X[:, 0] > 0).astype(int)
WORDS = np.array(["low", "high"])[Y]


def linear(inputs, outputs, **fields):
    """Its last output is the first input, and its others are 0."""
    net = GraphBuilder((inputs,))
    net.add("dense", ops.Dense(outputs), INPUT)
    kernel = np.zeros((inputs, outputs), np.float32)
    kernel[0, -1] = 1
    params = {"dense": {"kernel": kernel, "bias": np.zeros(outputs, np.float32)}}
    return jaxcov.Model(net.graph(), params, **fields)


def frame(**columns):
    return pd.DataFrame(X[:, :2], columns=["a", "b"]).assign(**columns)


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("dtype", [bool, int])
def test_labels_before_dummies_are_found(outputs, dtype):
    table = pd.get_dummies(frame(age=Y * 3 + 40, churn=Y, colour=RNG.choice(["r", "g"], 60)), dtype=dtype)
    assert paired(linear(5, outputs), table).y.tolist() == Y.tolist()


def test_a_module_that_states_no_width_shows_the_column_of_labels():
    module, table = torch.nn.Sequential(torch.nn.Linear(2, 1)), frame(churn=Y)
    assert paired(module, table).y.tolist() == Y.tolist()
    assert paired(module, table[["a", "churn"]]).y is None


def test_a_label_column_is_inferred_only_if_one_reading_remains():
    rivals = frame(outcome=Y, smoker=np.roll(Y, 7))
    for model, table in (
        (linear(3, 2), rivals[:40]),
        (linear(3, 2), frame(sex=WORDS[::-1], outcome=Y)),
        (linear(3, 1), frame(garden=Y, price=X[:, 2])),
        (linear(2, 1, task="regression"), frame(garden=Y)),
    ):
        with pytest.raises(InputError, match="label_column="):
            paired(model, table)
    assert paired(linear(3, 2, features=("smoker", "a", "b")), rivals).y.tolist() == Y.tolist()
    with pytest.raises(InputError, match=r"accuracy on the column 'smoker'.*label_column="):
        jaxcov.measure(linear(3, 2, task="classes"), rivals, min_accuracy=0)
    with pytest.raises(InputError, match="name it with label_column="):
        jaxcov.train(linear(2, 2), frame(outcome=Y))
    with pytest.raises(InputError, match=r"accuracy on the column 'garden'.*label_column="):
        jaxcov.measure(linear(2, 2, task="classes"), frame(garden=Y & (X[:, 1] > 0)))


def test_a_feature_that_the_model_knows_is_no_label():
    data = paired(linear(3, 2, features=("a", "b", "class")), frame(**{"class": Y[::-1], "survived": Y}))
    assert (data.y.tolist(), data.x[:, 2].tolist()) == (Y.tolist(), Y[::-1].tolist())


def test_numbered_folders_depend_on_the_model(tmp_path):
    for name in ("1", "2"):
        (tmp_path / name).mkdir()
        Image.new("L", (2, 2)).save(tmp_path / name / "a.png")
    assert paired(linear(4, 10), tmp_path).y.tolist() == [1, 2]
    for outputs in (2, 12):
        for data in (tmp_path, jaxcov.load_data(tmp_path)):
            with pytest.raises(InputError, match="class_order='text'"):
                paired(linear(4, outputs), data)
    assert paired(linear(4, 2), tmp_path, class_order="text").y.tolist() == [0, 1]
    assert paired(linear(4, 12), tmp_path, class_order="number").y.tolist() == [1, 2]
    assert paired(linear(4, 12, classes=tuple(sorted(map(str, range(12))))), tmp_path).y.tolist() == [1, 4]


def search(data, labels=None, model=None, **settings):
    model = model or linear(4, 2, task="classes")
    return jaxcov.generate("fgsm", model, data, labels, linf=0.5, **settings)


def stored(run):
    return {
        f"{path.stem}/{key}": each
        for path in run.path.glob("inputs/*.npz")
        for key, each in np.load(path).items()
    }


def check_repeats(cli, run, tmp_path):
    moved = shutil.move(run.path, tmp_path / "moved")
    assert jaxcov.replay(moved).ok
    jaxcov.report(moved)
    shutil.move(moved, run.path)
    flags = f"--flagfile={run.path / 'flags.txt'}"
    assert cli("generate", flags, f"--out={run.path}", "--resume")[::2] == (0, "")
    assert cli("generate", flags, f"--out={tmp_path / 'again'}")[::2] == (0, "")
    again = jaxcov.load_run(tmp_path / "again")
    assert again.summary["data"]["labels_sha256"] == run.summary["data"]["labels_sha256"]
    assert np.array_equal(again.findings["seed_row"], run.findings["seed_row"])
    assert 20 <= run.findings["seed_row"].min() <= run.findings["seed_row"].max() < 50


@pytest.mark.parametrize("way", ["beside a file", "beside a set", "in a set", "replaced", "cut"])
def test_labels_from_python_are_recorded(cli, tmp_path, way):
    np.savez(path := tmp_path / "a.npz", x=X, y=1 - Y)
    given = {
        "beside a file": (path, WORDS),
        "beside a set": (jaxcov.load_data(path), WORDS),
        "in a set": (jaxcov.load_data(path, WORDS), None),
        "replaced": (dataclasses.replace(jaxcov.load_data(path), y=Y), None),
        "cut": (jaxcov.load_data(path, rows="20:50"), Y[20:50]),
    }[way]
    rows = None if way == "cut" else "20:50"
    run = search(*given, rows=rows, class_names="low,high", out=tmp_path / "run")
    assert stored(run)["labels/y"].tolist() == Y[20:50].tolist()
    assert run.summary["data"]["source"] == str(path)
    check_repeats(cli, run, tmp_path)


@pytest.mark.parametrize("in_file", [False, True])
def test_a_run_saves_only_its_own_rows(cli, tmp_path, in_file):
    np.save(tmp_path / "x.npy", X)
    profile = jaxcov.load_data(tmp_path / "x.npy", Y) if in_file else (X, Y)
    settings = {"rows": "20:50", "profile_rows": "5:15", "criterion": "nbc", "layers": "dense"}
    run = search(X, Y, profile=profile, out=tmp_path / "run", **settings)
    for name, rows in (("data", slice(20, 50)), ("training", slice(5, 15))):
        assert np.array_equal(stored(run)[f"{name}/x"], X[rows])
        assert np.array_equal(stored(run)[f"{name}/y"], Y[rows])
    check_repeats(cli, run, tmp_path)
    with pytest.raises(InputError, match="rows='0:30' must lie within 20:50"):
        jaxcov.load_data(run.path / "inputs/data.npz", rows="0:30")


def test_a_model_with_another_class_order_is_not_judged_by_old_findings(tmp_path):
    run = search(X, WORDS, linear(4, 2, task="classes", classes=("low", "high")), out=tmp_path / "run")
    with pytest.raises(InputError, match="'low' as class 0, but the model has it as class 1"):
        jaxcov.replay(run, models=[linear(4, 2, task="classes", classes=("high", "low"))])
