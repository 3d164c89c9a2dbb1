"""An ONNX file that cannot be translated runs in ONNX Runtime."""

import sys

import numpy as np
import pytest

import jaxcov
from jaxcov import InputError
from jaxcov.planning.inputs import load_inputs
from tests.black_boxes.subjects import convert, run_alone
from tests.models.onnx_graphs import normal, write

CNN = """(float[N,1,8,8] x) => (float[N,4] y) {
    c = Conv(x, k)  r = Relu(c)  f = Flatten(r)  m = MatMul(f, w)  y = Add(m, b) }"""
IMAGES = (
    np.random.default_rng(0).integers(0, 256, (16, 8, 8), np.uint8)
    // np.arange(1, 17, dtype="u1")[:, None, None]
)


def scaled(images):
    return (images[:, None] / np.float32(255)).astype(np.float32)


@pytest.fixture
def source(tmp_path):
    import onnx

    model = onnx.load(path := write(tmp_path, CNN, k=(3, 1, 3, 3), w=(108, 4), b=normal(4) / 10))
    del model.opset_import[1:]
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ("dynamic", "DynamicQuantizeLinear"),
        ("QDQ", "QuantizeLinear"),
        ("QOperator", "QLinearConv"),
        ("float16", "float16"),
    ],
)
def test_a_converted_network_gives_what_the_runtime_gives_for_each_row(source, form, cause):
    path = convert(source, form, scaled(IMAGES))
    inputs = load_inputs([path], IMAGES, None, {"task": "classes"})
    assert cause in inputs.models[0].black_box.reason
    found = inputs.subjects[0](inputs.inferred.domain.view(IMAGES)).output
    np.testing.assert_allclose(found, run_alone(path, scaled(IMAGES)), atol=1e-5)
    assert not jaxcov.load_model(source).is_black_box


def test_a_fixed_batch_and_open_sizes_both_run(tmp_path):
    x = normal(5, 4)
    for shape in ("[2,4]", "[N,W]"):
        path = write(
            tmp_path, f"(float{shape} x) => (y) {{ m = ReduceMax<axes=[0]>(x) z = Sub(m, m) y = Add(x, z) }}"
        )
        inputs = load_inputs([path], x, None, {"task": "regression"})
        assert inputs.models[0].is_black_box
        np.testing.assert_allclose(inputs.subjects[0](x).output, x)


def test_a_file_that_cannot_run_keeps_its_refusal(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"operations of custom .*\nNor can it run in ONNX Runtime"):
        jaxcov.load_model(write(tmp_path, "(float[N,3] x) => (y) { y = custom.Odd(x) }"))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match=r"Hardmax.*\n.*jaxcov\[onnx\]"):
        jaxcov.load_model(write(tmp_path, "(float[N,3] x) => (y) { y = Hardmax(x) }"))


@pytest.mark.integration
def test_findings_of_a_dynamic_int8_file_fail_alone(source, tmp_path, cli):
    path, data, out = convert(source, "dynamic", ()), tmp_path / "x.npy", tmp_path / "run"
    np.save(data, IMAGES)
    flags = f"--model={path}", f"--data={data}", f"--out={out}", "--task=classes", "--changes=gradient"
    status, printed, _ = cli("audit", *flags, "--evaluations=1500")
    run = jaxcov.load_run(out)
    assert status == 0 and "runs in ONNX Runtime; it gets one row at a time" in printed
    assert "ONNX Runtime" in run.summary["models"][0]["black_box"]
    assert "ONNX Runtime" in (out / "report.html").read_text(encoding="utf-8")
    before, after = (
        run_alone(path, scaled(x)).argmax(axis=1)
        for x in (IMAGES[run.findings["seed_row"]], run.findings["x"])
    )
    assert len(after) > 3 and (before == run.findings["expected"]).all() and (before != after).all()
    assert cli("replay", out)[0] == 0


@pytest.mark.integration
@pytest.mark.parametrize("form", ["dynamic", "QDQ"])
def test_findings_against_an_int8_file_split_it_from_its_source(form, source, tmp_path, cli):
    path, data, out = convert(source, form, scaled(IMAGES)), tmp_path / "x.npy", tmp_path / "run"
    np.save(data, IMAGES)
    flags = f"--model={source}", f"--against={path}", f"--data={data}", f"--out={out}", "--task=classes"
    assert cli("audit", *flags, "--evaluations=1500", "--max_failing_seeds=0")[0] == 1
    found = jaxcov.load_run(out).findings
    first, second = (run_alone(each, scaled(found["x"])).argmax(axis=1) for each in (source, path))
    assert len(first) > 3 and (first != second).all() and (found["got"] == np.c_[first, second]).all()
    assert "The models " in (out / "report.html").read_text(encoding="utf-8")
    assert cli("replay", out)[0] == 0
