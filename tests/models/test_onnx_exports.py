"""Files that PyTorch's two exporters write, and generated architectures, against ONNX Runtime."""

import numpy as np
import pytest
import torch
from torch import nn

import jaxcov
from tests.models.onnx_graphs import assert_close, lowered_with_gradient, one_by_one, runtime
from tests.models.torch_nets import NETS, Lambda, make
from tests.tiers import in_tiers

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", in_tiers(NETS, quick=2))
def test_the_tracing_exporter_with_an_open_batch(tmp_path, name):
    (module, x), path = make(name), tmp_path / "net.onnx"
    opset = 14 if name in ("transformer", "vit") else 11
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "N"}}}
    torch.onnx.export(module, (x[:2],), path, dynamo=False, opset_version=opset, **axes)
    assert_close(jaxcov.load_model(path)(x.numpy()), runtime(path, x.numpy()))


@pytest.mark.integration
@pytest.mark.parametrize(("name", "opset"), [("mobilenet", 18), ("vit", 23)])
def test_the_dynamo_exporter_with_a_batch_of_one(tmp_path, name, opset):
    (module, x), path = make(name), tmp_path / "net.onnx"
    torch.onnx.export(module, (x[:1],), path, dynamo=True, opset_version=opset, verbose=False)
    assert_close(jaxcov.load_model(path)(x.numpy()), one_by_one(path, x.numpy()))


def random_layer(rng, channels):
    """A layer, and how many channels it gives."""
    size, stride, wide = int(rng.integers(1, 4)), int(rng.integers(1, 3)), int(rng.integers(1, 6))
    pool = {"stride": stride, "padding": size // 2, "ceil_mode": bool(rng.integers(2))}
    side = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
    options = [
        (nn.Conv2d(channels, wide, size, stride, size - 1, bias=bool(rng.integers(2))), wide),
        (nn.Conv2d(channels, wide, (size, 2), padding=(2, 1), dilation=stride), wide),
        (nn.ConvTranspose2d(channels, wide, size, stride), wide),
        (nn.MaxPool2d(size, **pool), channels),
        (nn.AvgPool2d(size, **pool, count_include_pad=bool(rng.integers(2))), channels),
        (nn.BatchNorm2d(channels), channels),
        (Lambda(lambda m, x: x + m.side(x).tanh(), side=side), channels),
        (Lambda(lambda m, x: torch.cat([m.side(x), x[:, :1]], 1), side=side), channels + 1),
        (Lambda(lambda m, x: x * x.mean((2, 3), keepdim=True).sigmoid()), channels),
        (Lambda(lambda m, x: x.transpose(2, 3).flip(2).softmax(1)), channels),
        (
            Lambda(
                lambda m, x: m.fc(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), fc=nn.Linear(channels, wide)
            ),
            wide,
        ),
        (nn.Upsample(scale_factor=(2, 1.5), mode=["nearest", "bilinear"][stride - 1]), channels),
    ]
    return options[rng.integers(len(options))]


@pytest.mark.parametrize("seed", in_tiers(range(6)))
def test_generated_architectures(tmp_path, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "net.onnx"
    torch.manual_seed(seed)
    channels = int(rng.choice([1, 3]))
    x, module = torch.randn(4, channels, 9, 11), nn.Sequential()
    for _ in range(6):
        layer, channels = random_layer(rng, channels)
        module.append(layer)
    module.extend([nn.Flatten(), nn.Linear(module.eval()(x)[0].numel(), 3)]).eval()
    torch.onnx.export(module, (x,), path, dynamo=False, opset_version=int(rng.integers(13, 21)))
    model, expected = jaxcov.load_model(path), runtime(path, x.numpy())
    assert_close(model(x.numpy()), expected)
    assert_close(lowered_with_gradient(model, x, expected)[0], expected)
