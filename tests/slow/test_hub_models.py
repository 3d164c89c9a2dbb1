"""Pretrained models from Hugging Face, against the frameworks that they were published for."""

import collections
import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import jaxcov
from tests.models.onnx_graphs import assert_close, normal, runtime
from tests.models.torch_nets import Lambda

pytestmark = pytest.mark.skipif(os.environ.get("JAXCOV_SLOW") != "1", reason="downloads; set JAXCOV_SLOW=1")


def resnet18():
    """With timm's names for the weights."""

    def forward(m, x):
        return m.act2(m.bn2(m.conv2(m.act1(m.bn1(m.conv1(x))))) + m.downsample(x))

    def block(a, b):
        shortcut = (nn.Conv2d(a, b, 1, 2, bias=False), nn.BatchNorm2d(b)) if a != b else (nn.Identity(),)
        first = {
            "conv1": nn.Conv2d(a, b, 3, b // a, 1, bias=False),
            "bn1": nn.BatchNorm2d(b),
            "act1": nn.ReLU(),
        }
        second = {"conv2": nn.Conv2d(b, b, 3, 1, 1, bias=False), "bn2": nn.BatchNorm2d(b), "act2": nn.ReLU()}
        return Lambda(forward, **first, **second, downsample=nn.Sequential(*shortcut))

    widths = ((64, 64), (64, 128), (128, 256), (256, 512))
    parts = {
        "conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        "bn1": nn.BatchNorm2d(64),
        "act1": nn.ReLU(),
        "maxpool": nn.MaxPool2d(3, 2, 1),
        **{f"layer{i}": nn.Sequential(block(a, b), block(b, b)) for i, (a, b) in enumerate(widths, 1)},
        "global_pool": nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        "fc": nn.Linear(512, 1000),
    }
    return nn.Sequential(collections.OrderedDict(parts))


def test_resnet18():
    hub = pytest.importorskip("huggingface_hub")
    module = resnet18().eval()
    module.load_state_dict(load_file(hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    x = torch.from_numpy(normal(2, 3, 224, 224))
    assert_close(jaxcov.load_model(module, x)(x.numpy()), module(x).detach().numpy())


def test_resnet50():
    transformers = pytest.importorskip("transformers")
    module = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    model = jaxcov.load_model(module, x := torch.from_numpy(normal(2, 3, 224, 224)))
    assert_close(model(x.numpy()), module(x).logits.detach().numpy())
    assert model.graph.neurons()["resnet.embedder.embedder.convolution"] == 64


def test_minilm():
    path = pytest.importorskip("huggingface_hub").hf_hub_download(
        "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
    )
    x = np.random.default_rng(0).integers(1000, 30000, (3, 16))
    x[1, 9:] = 0
    model = jaxcov.load_model(path)
    assert model.graph.vocabulary == 30522
    assert_close(model(x), runtime(path, x, attention_mask=np.int64(x != 0), token_type_ids=0 * x))
    result = jaxcov.measure(model, x[1:2], task="regression")
    assert result[0].covered and not result.not_finite
