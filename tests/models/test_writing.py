"""Weights that are written back are loaded by the real frameworks, which must answer as the trained model."""

import zipfile

import flax.linen as nn
import h5py
import jax
import keras
import numpy as np
import onnx
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from flax import nnx
from flax.traverse_util import unflatten_dict
from keras import layers as L

import jaxcov
from jaxcov.core.errors import InputError
from jaxcov.importers.writing import origins
from jaxcov.importers.writing.destination import Destination, pin_spec
from jaxcov.planning.inputs import load_inputs
from jaxcov.training.fitting import Trainer, TrainOptions
from tests.models.keras_.architectures import randomised
from tests.models.onnx_graphs import normal, runtime, write
from tests.models.rewriting import assert_close, rewritten
from tests.tiers import in_tiers

TOKENS = np.random.default_rng(0).integers(1, 9, (3, 5))
IMAGES = normal(3, 2, 6, 6)
DENSE = "(float[N,3] x) => (float[N,2] y) { y = Gemm(x, w, b) }"


@pytest.fixture(scope="module")
def keras_net():
    zero = {"kernel_initializer": "zeros"}  # drawing compiles a kernel for each shape
    layers = [L.Conv2D(3, 2, **zero), L.BatchNormalization(), L.Flatten(), L.Dense(4, **zero)]
    return randomised(keras.Sequential([L.Input((2, 6, 6)), *layers]))


def _contents(path):
    with h5py.File(path) as file:
        found = {"": dict(file.attrs)}
        file.visititems(lambda name, item: found.update({name: dict(item.attrs)}))
        return repr(found)


@pytest.mark.parametrize("name", in_tiers(["net.keras", "net.h5", "net.weights.h5"]))
def test_keras_loads_its_own_kind_of_file(keras_net, tmp_path, name):
    old, new, json = tmp_path / name, tmp_path / "new" / name, tmp_path / "net.json"
    json.write_text(keras_net.to_json())
    alone = "weights" in name
    (keras_net.save_weights if alone else keras_net.save)(old)
    before = old.read_bytes()
    wanted, frozen = rewritten(f"{json}@{old}" if alone else old, IMAGES, new)
    loaded = keras.models.model_from_json(json.read_text()) if alone else keras.models.load_model(new)
    if alone:
        loaded.load_weights(new)
    assert_close(loaded(IMAGES), wanted)
    assert (frozen, old.read_bytes(), list(new.parent.iterdir())) == ([], before, [new])
    for ours, theirs in zip(loaded.weights, keras_net.weights, strict=True):
        assert np.array_equal(ours, theirs) != ours.trainable
    if name.endswith(".h5"):
        assert _contents(new) == _contents(old)
    else:
        assert zipfile.ZipFile(new).read("config.json") == zipfile.ZipFile(old).read("config.json")


CONVOLVED = """(float[N,2,6,6] x) => (float[N,4] y) {
    big = Resize(x, , scales)
    c = Conv(big, k)
    n = BatchNormalization(c, gamma, beta, mean, variance)
    f = Flatten(n)
    b = Constant<value = float[4] {1, 2, 3, 4}>()
    y = Gemm<alpha = 0.5, beta = 2.0, transB = 1>(f, w, b)
}"""


@pytest.mark.parametrize("outside", [None, "one file", "a file each"])
def test_onnx_with_scaled_and_permuted_weights_and_a_setting_among_them(tmp_path, outside):
    statistics = {"gamma": (3,), "beta": (3,), "mean": (3,), "variance": np.float32([1, 2, 3])}
    scales = np.float32([1, 1, 2, 1])
    old = write(tmp_path, CONVOLVED, scales=scales, k=(3, 2, 3, 3), **statistics, w=(4, 120))
    if outside:
        saving = {"all_tensors_to_one_file": outside == "one file", "location": "old", "size_threshold": 100}
        onnx.save(onnx.load(old), old, save_as_external_data=True, **saving)
    wanted, frozen = rewritten(old, IMAGES, new := tmp_path / "new" / "fixed.onnx")
    assert_close(runtime(new, IMAGES), wanted)
    assert frozen == []
    assert {file.name for file in new.parent.iterdir()} == {
        "fixed.onnx",
        "fixed.onnx" + ".data" * bool(outside),
    }
    before, after = onnx.load(old).graph, onnx.load(new).graph
    pairs = zip(before.initializer, after.initializer, strict=True)
    assert [a.name for a, b in pairs if a != b] == ["k", "gamma", "beta", "w"]
    assert [a.op_type for a, b in zip(before.node, after.node, strict=True) if a != b] == ["Constant"]


def test_a_quantised_kernel_is_frozen_and_named(tmp_path):
    text = "(float[N,3] x) => (float[N,2] y) { w = DequantizeLinear(q, s) y = Gemm(x, w, b) }"
    old = write(tmp_path, text, q=np.int8([[1, 2], [3, 4], [5, 6]]), s=np.float32(0.5), b=(2,))
    wanted, frozen = rewritten(old, x := normal(4, 3), new := tmp_path / "new.onnx")
    assert_close(runtime(new, x), wanted)
    assert frozen == ["y/kernel"]
    old = write(tmp_path, text.replace(", b)", ")"), q=np.int8([[1, 2], [3, 4], [5, 6]]), s=np.float32(0.5))
    with pytest.raises(InputError, match="no weight of net can be written back"):
        rewritten(old, x, tmp_path / "other.onnx")


@pytest.mark.integration
def test_more_numbers_than_tags(tmp_path, monkeypatch):
    monkeypatch.setattr(origins, "_TAGS", 3)
    wanted, frozen = rewritten(
        write(tmp_path, DENSE, w=(3, 2), b=(2,)), x := normal(4, 3), tmp_path / "a.onnx"
    )
    assert_close(runtime(tmp_path / "a.onnx", x), wanted)
    assert frozen == []


class _Reader(torch.nn.Module):
    """Two biases to each gate, and a last layer that is the embedding transposed."""

    def __init__(self):
        super().__init__()
        self.table, self.out = torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9)
        self.lstm = torch.nn.LSTM(4, 2, batch_first=True, bidirectional=True)
        self.gru, self.out.weight = torch.nn.GRU(4, 4, batch_first=True), self.table.weight

    def forward(self, x):
        return self.out(self.gru(self.lstm(self.table(x))[0])[0][:, -1])


def _viewer(wrap=lambda layer: layer):
    first = torch.nn.Conv2d(2, 3, 3)
    return torch.nn.Sequential(
        first, torch.nn.BatchNorm2d(3), torch.nn.Flatten(), wrap(torch.nn.Linear(48, 4))
    )


@pytest.mark.parametrize(
    ("make", "x", "frozen"),
    in_tiers(
        [
            (_Reader, TOKENS, []),
            (_viewer, IMAGES, []),
            (lambda: torch.jit.script(_viewer()), IMAGES, []),
            (lambda: _viewer(torch.nn.utils.parametrizations.weight_norm), IMAGES, ["3/kernel"]),
        ]
    ),
)
def test_torch_takes_the_state_dict_strictly(tmp_path, make, x, frozen):
    torch.manual_seed(0)
    module, fresh = make(), make().eval()
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    wanted, found = rewritten((module, x), x, out := tmp_path / "new.safetensors")
    fresh.load_state_dict(safetensors.torch.load_file(out), strict=True)
    assert_close(fresh(torch.from_numpy(x)).detach(), wanted)
    assert found == frozen
    assert module.training
    assert all(torch.equal(before[name], tensor) for name, tensor in module.state_dict().items())


class _Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=True)(nn.Conv(3, (2,))(nn.Embed(9, 4)(x)))
        return nn.Dense(4)(nn.RNN(nn.LSTMCell(2))(x).reshape(len(x), -1))


def test_linen_variables_keep_their_paths(tmp_path):
    shapes, rng = jax.eval_shape(_Linen().init, jax.random.key(0), TOKENS), np.random.default_rng(0)
    variables = jax.tree.map(lambda each: rng.random(each.shape, np.float32), shapes)
    wanted, frozen = rewritten((_Linen(), variables, TOKENS), TOKENS, out := tmp_path / "new.safetensors")
    loaded = unflatten_dict(safetensors.numpy.load_file(out), sep="/")
    assert_close(jax.jit(_Linen().apply)(loaded, TOKENS), wanted)
    assert frozen == []
    np.testing.assert_equal(loaded["batch_stats"], variables["batch_stats"])


def test_nnx_state_keeps_its_paths(tmp_path):
    rngs, x = nnx.Rngs(0), normal(3, 5, 3)
    parts = [nnx.RNN(nnx.GRUCell(3, 3, rngs=rngs)), nnx.BatchNorm(3, rngs=rngs), nnx.Linear(3, 3, rngs=rngs)]
    (module := nnx.Sequential(*parts)).eval()
    wanted, frozen = rewritten((module, x), x, out := tmp_path / "new.safetensors")
    nnx.replace_by_pure_dict(
        state := nnx.state(module), unflatten_dict(safetensors.numpy.load_file(out), "/")
    )
    nnx.update(module, state)
    assert_close(module(x), wanted)
    assert frozen == ["part of layers/0/bias"]  # this cell has no bias on its state


def test_the_destination_is_checked_and_a_wrong_file_never_appears(tmp_path):
    model = jaxcov.load_model(old := write(tmp_path, DENSE, w=(3, 2), b=np.float32([1])))
    with pytest.raises(InputError, match=r"as an ONNX file, so out= must end in \.onnx, not \.h5"):
        Destination(old, model, tmp_path / "new.h5")
    with pytest.raises(InputError, match="exists already"):
        Destination(old, model, old)
    apart = {"y": {**model.params["y"], "bias": np.float32([5, -5])}}  # the file has one number for both
    with pytest.raises(InputError, match="would not give the trained model's outputs"):
        Destination(old, model, tmp_path / "new.onnx").write(apart, normal(4, 3))
    assert list(tmp_path.iterdir()) == [old]
    write(tmp_path, DENSE, w=(3, 2), b=(2,))
    with pytest.raises(InputError, match="has changed since it was loaded"):
        Destination(model, model, tmp_path / "new.onnx")


def test_a_step_on_tied_weights_is_the_step_that_torch_takes(tmp_path):
    """The embedding is also the last kernel, transposed, so the graph holds it twice."""
    torch.manual_seed(0)
    module, y = _Reader(), np.arange(3)
    model = jaxcov.load_model(spec := pin_spec((module, TOKENS)))
    destination = Destination(spec, model, tmp_path / "new.safetensors")
    inputs = load_inputs([model], TOKENS, y, {})
    (subject,), domain = inputs.subjects, inputs.inferred.domain
    options, tying = TrainOptions(optimizer="sgd", clip_norm=np.inf), destination.tying
    trainer = Trainer(subject, domain, inputs.data, options, tying=tying, inference=True)
    steps = trainer.make_steps([0.5], domain.view(TOKENS), np.arange(len(y)), y)
    destination.write(trainer.learn(trainer.init(model.params, 0), steps).params, TOKENS)
    torch.nn.functional.cross_entropy(module(torch.from_numpy(TOKENS)), torch.from_numpy(y)).backward()
    written = safetensors.torch.load_file(destination.path)
    for name, weight in module.named_parameters(remove_duplicate=False):
        if not name.startswith("lstm.bias"):  # of which one takes the step of their sum
            assert_close(written[name], (weight - 0.5 * weight.grad).detach().numpy(), 1e-5)


class _TwoHeads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)

    def forward(self, x):
        return self.a(x), self.b(x)


def _two_heads(kind, folder):
    """Returns a model of that kind with two outputs, and the suffix of the file that it is written to."""
    if kind == "keras":
        x = L.Input((3,))
        heads = [L.Dense(2, kernel_initializer="ones")(x) for _ in range(2)]
        randomised(keras.Model(x, heads)).save(folder / "old.keras")
        return folder / "old.keras", ".keras"
    if kind == "onnx":
        text = "(float[N,3] x) => (float[N,2] a, float[N,2] b) { a = MatMul(x, v) b = MatMul(x, w) }"
        return write(folder, text, v=(3, 2), w=(3, 2)), ".onnx"
    if kind == "torch":
        return (_TwoHeads(), normal(4, 3)), ".safetensors"
    layer = nnx.Linear(3, 4, rngs=nnx.Rngs(0))
    return (nnx.Sequential(layer, lambda y: (y[:, :2], y[:, 2:])), normal(4, 3)), ".safetensors"


@pytest.mark.parametrize("kind", in_tiers(["keras", "onnx", "torch", "flax"]))
def test_the_chosen_output_is_the_one_written(kind, tmp_path):
    spec, suffix = _two_heads(kind, tmp_path)
    model = jaxcov.load_model(spec := pin_spec(spec), output=1)
    destination = Destination(spec, model, tmp_path / f"new{suffix}")
    moved = jax.tree.map(lambda weight: weight + 1, model.params)
    assert not destination.origins.list_frozen()
    jax.tree.map(assert_close, destination.write(moved, normal(4, 3)), moved)
