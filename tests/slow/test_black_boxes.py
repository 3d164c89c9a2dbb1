"""A pipeline with string columns and the int8 files of a trained CNN, judged again by their own libraries."""

import os

import numpy as np
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from torch import nn

import jaxcov
from tests.black_boxes.subjects import convert, fit_pipeline, make_loans, run_alone

pytestmark = [
    pytest.mark.skipif(os.environ.get("JAXCOV_SLOW") != "1", reason="slow; set JAXCOV_SLOW=1"),
    pytest.mark.usefixtures("optimised"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]

FORMS = ["dynamic", "QDQ"]


def scaled(images):
    return np.float32(images.reshape(-1, 1, 28, 28)) / 255


@pytest.fixture(scope="module")
def digits(assets):
    with np.load(assets / "data/mnist.npz") as file:
        return file["x_train"], file["y_train"], file["x_test"][:100], file["y_test"][:100]


@pytest.fixture(scope="module")
def files(digits, tmp_path_factory):
    """A CNN after one epoch, as a float file and as ONNX Runtime quantises it."""
    torch.manual_seed(0)
    blocks = [(nn.Conv2d(a, b, 3), nn.ReLU(), nn.MaxPool2d(2)) for a, b in ((1, 16), (16, 32))]
    net = nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(800, 10))
    optimiser, x = torch.optim.Adam(net.parameters(), 2e-3), torch.tensor(scaled(digits[0]))
    for images, y in zip(x.split(32), torch.tensor(digits[1]).long().split(32), strict=True):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(images), y).backward()
        optimiser.step()
    source = tmp_path_factory.mktemp("cnn") / "float.onnx"
    torch.onnx.export(net.eval(), x[:2], source, input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False)
    return {"float": source} | {form: convert(source, form, x[:200].numpy()) for form in FORMS}


def classify(path, images):
    return run_alone(path, scaled(images)).argmax(axis=1)


@pytest.mark.parametrize("form", FORMS)
def test_the_findings_of_an_int8_file_fail_in_the_runtime(form, files, digits, tmp_path):
    x, y = digits[2:]
    run = jaxcov.audit(files[form], x, y, gradient_linf=30, evaluations=30_000, out=tmp_path / "run")
    print(run)
    assert run.summary["models"][0]["accuracy"] == np.mean(classify(files[form], x) == y)
    assert set(run.findings["family"]) == {"pixel", "natural"}
    assert (classify(files[form], run.findings["x"]) != y[run.findings["seed_row"]]).all()
    assert jaxcov.replay(run.path).ok


@pytest.mark.parametrize("form", FORMS)
def test_every_finding_splits_an_int8_file_from_its_source(form, files, digits, tmp_path):
    settings = {"linf": 30, "changes": "gradient", "evaluations": 10_000}
    alone = jaxcov.generate("auto", files["float"], *digits[2:], **settings)
    run = jaxcov.audit(files["float"], *digits[2:], against=files[form], out=tmp_path / "run", **settings)
    print(alone, run)
    first, second = (classify(files[name], run.findings["x"]) for name in ("float", form))
    assert (first != second).all() and (run.findings["got"] == np.c_[first, second]).all()
    assert run.summary["failing_seeds"] >= 0.8 * alone.summary["failing_seeds"] > 10
    assert jaxcov.replay(run.path).ok


def test_the_findings_of_a_boosted_pipeline_fail_in_scikit_learn(tmp_path):
    pipeline = fit_pipeline(HistGradientBoostingClassifier(), *make_loans(5000))
    frame, labels = make_loans(500, seed=1)
    run = jaxcov.audit(
        pipeline, frame, labels, changes="all,discrete", evaluations=20_000, out=tmp_path / "run"
    )
    print(run)
    table = run.to_table()
    assert run.summary["models"][0]["accuracy"] == pipeline.score(frame, labels)
    assert set(run.findings["family"]) == {"feature", "discrete"}
    assert (pipeline.predict(table) != labels[table.index]).all()
