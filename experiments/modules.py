"""PyTorch modules with an example input, for `--model=experiments.modules:NAME`.

The two ResNets download their weights from Hugging Face. The others are untrained, and serve for timing.
"""

import itertools
from collections import OrderedDict

import torch
from torch import Tensor, nn

WithExample = tuple[nn.Module, Tensor]


def _with_example(module: nn.Module, *shape: int) -> WithExample:
    return module.eval(), torch.zeros(1, *shape)


def resnet50() -> WithExample:
    from transformers import ResNetForImageClassification

    return _with_example(ResNetForImageClassification.from_pretrained("microsoft/resnet-50"), 3, 224, 224)


class _Block(nn.Module):
    def __init__(self, narrow: int, wide: int) -> None:
        super().__init__()
        stride = wide // narrow
        self.conv1, self.bn1 = nn.Conv2d(narrow, wide, 3, stride, 1, bias=False), nn.BatchNorm2d(wide)
        self.conv2, self.bn2 = nn.Conv2d(wide, wide, 3, 1, 1, bias=False), nn.BatchNorm2d(wide)
        self.act1, self.act2 = nn.ReLU(inplace=True), nn.ReLU(inplace=True)
        shortcut = [nn.Conv2d(narrow, wide, 1, stride, bias=False), nn.BatchNorm2d(wide)]
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.act1(self.bn1(self.conv1(x)))))
        return self.act2(y + (self.downsample(x) if self.downsample else x))


def resnet18() -> WithExample:
    """timm's weights in a module of the same names, which spares installing torchvision."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    layers = OrderedDict(conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(64))
    layers |= {"act1": nn.ReLU(inplace=True), "maxpool": nn.MaxPool2d(3, 2, 1)}
    for stage, wide in enumerate((64, 128, 256, 512), 1):
        layers[f"layer{stage}"] = nn.Sequential(_Block(max(wide // 2, 64), wide), _Block(wide, wide))
    layers |= {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(512, 1000)}
    module = nn.Sequential(layers)
    module.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return _with_example(module, 3, 224, 224)


def convnet() -> WithExample:
    torch.manual_seed(0)
    stages = [[nn.Conv2d(a, b, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2)] for a, b in ((1, 32), (32, 64))]
    return _with_example(nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(1600, 10)), 1, 28, 28)


def mlp() -> WithExample:
    torch.manual_seed(0)
    hidden = [part for a, b in ((135, 256), (256, 128)) for part in (nn.Linear(a, b), nn.ReLU(inplace=True))]
    return _with_example(nn.Sequential(*hidden, nn.Linear(128, 10)), 135)


def mobilenet() -> WithExample:
    """Depthwise and pointwise convolutions in turn, as in MobileNet v1 at half its width."""
    torch.manual_seed(0)

    def unit(*sizes: int, groups: int = 1) -> list[nn.Module]:
        conv = nn.Conv2d(*sizes, groups=groups, bias=False)
        nn.init.kaiming_normal_(conv.weight)
        return [conv, nn.BatchNorm2d(sizes[1]), nn.ReLU6(inplace=True)]

    layers, widths = unit(3, 16, 3, 2, 1), [16, 32, 64, 64, 128, 128, *[256] * 6, 512, 512]
    for narrow, wide in itertools.pairwise(widths):
        layers += unit(narrow, narrow, 3, 1 + (wide > narrow > 16), 1, groups=narrow) + unit(narrow, wide, 1)
    module = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))
    return _with_example(module, 3, 224, 224)


class _Rows(nn.Module):
    """Reads an image's rows as the steps of a sequence."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body, self.scores = body, nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Tensor:
        y = self.body(x)
        return self.scores((y[0] if isinstance(y, tuple) else y)[:, -1])


def lstm() -> WithExample:
    torch.manual_seed(0)
    return _with_example(_Rows(nn.LSTM(28, 128, batch_first=True)), 28, 28)


def transformer() -> WithExample:
    torch.manual_seed(0)
    blocks = [nn.TransformerEncoderLayer(128, 4, 256, batch_first=True) for _ in range(2)]
    return _with_example(_Rows(nn.Sequential(nn.Linear(28, 128), *blocks)), 28, 28)
