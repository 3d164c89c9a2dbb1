"""What cannot be imported gets one error that names the cause."""

import sys

import numpy as np
import onnx
import pytest

import jaxcov
from jaxcov import InputError
from jaxcov.graph.graph import MisfitError
from jaxcov.importers.onnx.file import data_files
from jaxcov.importers.onnx.reading import open_onnx
from tests.models.onnx_graphs import assert_close, normal, runtime, write

ints = np.int64
DENSE = "(float[N,3] x) => (y) { y = MatMul(x, w) }"


@pytest.fixture(autouse=True)
def without_the_runtime(monkeypatch):
    """With ONNX Runtime, most of these files would run as black boxes."""
    monkeypatch.setitem(sys.modules, "onnxruntime", None)


def refusal(path):
    with pytest.raises(InputError) as caught:
        jaxcov.load_model(path)
    return str(caught.value)


def test_all_unsupported_layers_are_named_at_once(tmp_path):
    text = """(float[N,2,8,8] x) => (y) {
        odd = custom.Odd(x)  fine = Relu(odd)  spread = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(fine)
        new = Relu<fancy=1>(spread)  flat = Flatten(new)  hard = Hardmax(flat)  s = Shape(hard)
        same = Reshape(hard, s)  y = Cast<to=10>(same) }"""
    assert refusal(write(tmp_path, text)).splitlines()[1:-1] == [
        "  'odd' (Odd): operations of custom are not supported",
        "  'spread' (MaxPool): dilations=[2, 2] is not supported",
        "  'new' (Relu): the attribute fancy is not supported",
        "  'hard' (Hardmax): the operation is not supported",
        "  'y' (Cast): computing in float16 is not supported",
    ]


@pytest.mark.parametrize("batch", ["N", "4"])
@pytest.mark.parametrize(
    "nodes",
    [
        "y = Softmax<axis=0>(x)",
        "m = ReduceMean<axes=[0]>(x)  y = Sub(x, m)",
        "t = Transpose(x)  y = MatMul(x, t)",
        "t = Transpose(x)  y = MatMul(t, x)",
        "y = CumSum(x, zero)",
        "s = Shape(x)  n = Gather(s, zero)  f = Cast<to=1>(n)  y = Div(x, f)",
        "y = Gather(x, zero)",
        "y = Slice(x, last, far, first, last)",
        "a = Unsqueeze(x, first)  b = Transpose<perm=[1,0,2]>(a)  y = Add(a, b)",
        'y = Einsum<equation="bi,bj->ij">(x, x)',
    ],
)
def test_mixing_the_inputs_of_a_batch_is_refused(tmp_path, nodes, batch):
    numbers = {"zero": ints(0), "first": ints([0]), "last": ints([-1]), "far": ints([-99])}
    message = refusal(write(tmp_path, f"(float[{batch},6] x) => (y) {{ {nodes} }}", **numbers))
    assert message.splitlines()[-2].endswith("it mixes the inputs of a batch")


@pytest.mark.parametrize(
    ("text", "opset", "cause"),
    [
        ("(float[2,3] x) => (y) { t = Transpose(x)  a = Mul(t, w)  y = Transpose(a) }", 17, "unalike"),
        ("(float[N,3] x, float z) => (y) { y = Add(x, z) }", 17, "'z' has shape (), without a batch axis"),
        ("(float[N,3] x) => (y) { y = Relu(w) }", 17, "depends on none"),
        ("(float[3] x) => (y) { y = Relu(x) }", 17, "without a batch axis"),
        ("(float[N,3] x) => (y) { y = Relu(a)  a = Relu(x) }", 17, "depends on none"),
        ("(float[N,3] x) => (y) { y = Add(x, lost) }", 17, "reads 'lost' before"),
        ("(float[N,3] x) => (y) { y = Gelu(x) }", 17, "not valid in opset 17"),
        ("(float[N,3] x) => (y) { s = Cast<to=7>(x)  y = Reshape(x, s) }", 17, "'y' (Reshape)"),
        ("(float[N,3] x) => (y) { k = ConstantOfShape(huge)  y = Add(x, k) }", 17, "too many"),
        ("(float[1,3] x) => (y) { y = Tile(x, huge) }", 17, "more than"),
        ("(float[N,1,4,4] x) => (y) { y = Conv(x, x) }", 17, "weights must not depend on the input"),
        ("(float16[N,3] x) => (y) { y = Relu(x) }", 17, "float16"),
        ("(float[N,99999,99999,99999] x) => (y) { y = Relu(x) }", 17, "more than"),
        (DENSE, 6, "opset 6"),
        (DENSE, 999, "upgrade onnx"),
    ],
)
def test_bad_graphs(tmp_path, text, opset, cause):
    assert cause in refusal(write(tmp_path, text, opset, w=(3, 2), huge=ints([10**6, 10**6])))


def test_a_shape_that_does_not_fit_is_a_misfit(tmp_path):
    builder = open_onnx(
        write(tmp_path, "(float[N,T,F] x) => (y) { f = Flatten(x)  y = Gemm(f, w) }", w=(6, 2))
    )
    with pytest.raises(MisfitError, match="layer 'y'"):
        builder.build((2, 4))
    assert builder.build((2, 3))[0].outputs == 2


def test_damaged_files(tmp_path):
    path = write(tmp_path, DENSE, w=(3, 200))
    whole = path.read_bytes()
    for content in (b"", b"not a model", *(whole[:n] for n in range(1, len(whole), 97))):
        path.write_bytes(content)
        assert "cut short" in refusal(path)
    model = onnx.load_from_string(whole)
    model.graph.initializer[0].dims[:] = [2**20, 2**20]
    onnx.save(model, path)
    assert "'w' does not hold" in refusal(path)


@pytest.fixture
def split(tmp_path):
    """A model whose weights are in a second file."""
    (folder := tmp_path / "model").mkdir()
    model = onnx.load(path := write(folder, DENSE, w=(3, 2)))
    onnx.save(model, path, save_as_external_data=True, location="net.data", size_threshold=0)
    return path


def test_weights_beside_the_file_are_read(split):
    assert_close(jaxcov.load_model(split)(x := normal(2, 3)), runtime(split, x))
    data = split.with_suffix(".data").resolve()
    assert data_files(split) == [data]
    data.write_bytes(data.read_bytes()[:-1])
    assert "cut short" in refusal(split)
    data.unlink()
    assert "'net.data', which is not beside it" in refusal(split)


def test_a_hub_cache_may_link_both_files_into_one_folder(split, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for file in split.parent.iterdir():
        (snapshot / file.name).symlink_to(file)
    assert_close(jaxcov.load_model(snapshot / split.name)(x := normal(2, 3)), runtime(split, x))


@pytest.mark.parametrize("location", ["../net.data", "{}", "link.data"])
def test_weights_outside_the_folder_are_not(split, tmp_path, location):
    outside = split.with_suffix(".data").rename(tmp_path / "net.data")
    split.with_name("link.data").symlink_to(outside)
    model = onnx.load(split, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(outside)
    split.write_bytes(model.SerializeToString())
    assert "outside the model's folder" in refusal(split)


def test_a_missing_package_names_the_extra(tmp_path, monkeypatch):
    path = write(tmp_path, DENSE, w=(3, 2))
    monkeypatch.setitem(sys.modules, "onnx.checker", None)
    assert "jaxcov[onnx]" in refusal(path)


def test_without_the_extra_it_is_named(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "jaxcov.importers.onnx.file", raising=False)
    for name in ("onnx", "onnx.checker"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(jaxcov.InputError, match=r"jaxcov\[onnx\]"):
        jaxcov.load_model(tmp_path / "model.onnx")
