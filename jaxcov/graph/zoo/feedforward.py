"""The architectures of DeepXplore's five domains, under the layer names of their published weights."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jaxcov.graph import ops
from jaxcov.graph.graph import Graph, GraphBuilder
from jaxcov.graph.ops import Shape
from jaxcov.graph.preprocessing import Preprocessing

_VALID = ((0, 0), (0, 0))
# What the published ImageNet and Dave weights expect.
PUBLISHED = Preprocessing(divide=1.0, mean=(103.939, 116.779, 123.68), bgr=True)


def _conv(features: int, size: int, stride: int = 1) -> ops.Conv:
    return ops.Conv((size, size), (stride, stride), _VALID, features, dilation=(1, 1))


def _pool(size: int = 2) -> ops.MaxPool:
    return ops.MaxPool((size, size), (2, 2), _VALID)


def _classifier(widths: Shape, net: GraphBuilder, classes: int) -> None:
    if len(net.shapes[net.last]) > 1:
        net.add("flatten", ops.Reshape())
    for index, width in enumerate(widths, 1):
        net.add(f"fc{index}", ops.Dense(width), activation="relu")
    net.add("before_softmax", ops.Dense(classes))
    net.add("predictions", ops.Activate(), activation="softmax")


def _lenet(channels: Shape, widths: Shape, net: GraphBuilder, classes: int) -> None:
    for block, features in enumerate(channels, 1):
        net.add(f"block{block}_conv1", _conv(features, 5), activation="relu", same=True)
        net.add(f"block{block}_pool1", _pool(), same=True)
    _classifier(widths, net, classes)


def _steering(net: GraphBuilder, outputs: int) -> None:
    net.add("before_prediction", ops.Dense(outputs))
    net.add("prediction", ops.Activate(), activation="angle")


def _dave(init_deviation: float | None, net: GraphBuilder, outputs: int) -> None:
    for index, conv in enumerate([(24, 5, 2), (36, 5, 2), (48, 5, 2), (64, 3, 1), (64, 3, 1)], 1):
        net.add(f"block1_conv{index}", _conv(*conv), activation="relu")
    net.add("flatten", ops.Reshape())
    for index, width in enumerate((1164, 100, 50, 10), 1):
        net.add(f"fc{index}", ops.Dense(width, init_deviation=init_deviation), activation="relu")
    _steering(net, outputs)


def _dave_dropout(net: GraphBuilder, outputs: int) -> None:
    for index, features in enumerate((16, 32, 64), 1):
        net.add(f"block1_conv{index}", _conv(features, 3), activation="relu")
        net.add(f"block1_pool{index}", _pool())
    net.add("flatten", ops.Reshape())
    for index, (width, rate) in enumerate([(500, 0.5), (100, 0.25), (20, 0)], 1):
        net.add(f"fc{index}", ops.Dense(width), activation="relu")
        if rate:
            net.add(f"dropout_{index}", ops.Dropout(rate))
    _steering(net, outputs)


def _vgg(depths: Shape, net: GraphBuilder, classes: int) -> None:
    for block, (depth, features) in enumerate(zip(depths, (64, 128, 256, 512, 512), strict=True), 1):
        for index in range(1, depth + 1):
            net.add(f"block{block}_conv{index}", _conv(features, 3), activation="relu", same=True)
        net.add(f"block{block}_pool", _pool())
    net.add("flatten", ops.Reshape())
    for name in ("fc1", "fc2"):
        net.add(name, ops.Dense(4096), activation="relu")
    net.add("predictions", ops.Dense(classes), activation="softmax")


def _resnet50(net: GraphBuilder, classes: int) -> None:
    def conv_bn(name: str, conv: ops.Conv, source: str, *, same: bool = True) -> str:
        net.add(f"{name}_conv", conv, source, same=same)
        return net.add(f"{name}_bn", ops.BatchNorm(1.001e-5))

    def relu(name: str) -> str:
        return net.add(name, ops.Activate(), activation="relu")

    conv_bn("conv1", _conv(64, 7, 2), net.add("conv1_pad", ops.Pad(((3, 3), (3, 3)))), same=False)
    relu("conv1_relu")
    net.add("pool1_pad", ops.Pad(((1, 1), (1, 1))))
    net.add("pool1_pool", _pool(3))
    for stage, (blocks, width) in enumerate([(3, 64), (4, 128), (6, 256), (3, 512)], 2):
        for block in range(1, blocks + 1):
            name, shortcut = f"conv{stage}_block{block}", net.last
            stride = 2 if block == 1 and stage > 2 else 1
            conv_bn(f"{name}_1", _conv(width, 1, stride), shortcut)
            conv_bn(f"{name}_2", _conv(width, 3), relu(f"{name}_1_relu"))
            main = conv_bn(f"{name}_3", _conv(4 * width, 1), relu(f"{name}_2_relu"))
            if block == 1:
                shortcut = conv_bn(f"{name}_0", _conv(4 * width, 1, stride), shortcut)
            net.add(f"{name}_add", ops.Merge("add"), shortcut, main)
            relu(f"{name}_out")
    net.add("avg_pool", ops.GlobalPool("mean"))
    net.add("predictions", ops.Dense(classes), activation="softmax")


class Architecture(NamedTuple):
    layers: Callable[[GraphBuilder, int], None]
    input_shape: Shape
    outputs: int
    preprocessing: Preprocessing = Preprocessing()  # of the published weights

    def graph(self, input_shape: Shape | None = None, outputs: int | None = None) -> Graph:
        """Builds the graph at its published sizes, unless others are given."""
        net = GraphBuilder(input_shape or self.input_shape)
        self.layers(net, outputs or self.outputs)
        return net.graph()


ZOO = {
    "lenet1": Architecture(partial(_lenet, (4, 12), ()), (28, 28, 1), 10),
    "lenet4": Architecture(partial(_lenet, (6, 16), (84,)), (28, 28, 1), 10),
    "lenet5": Architecture(partial(_lenet, (6, 16), (120, 84)), (28, 28, 1), 10),
    "vgg16": Architecture(partial(_vgg, (2, 2, 3, 3, 3)), (224, 224, 3), 1000, PUBLISHED),
    "vgg19": Architecture(partial(_vgg, (2, 2, 4, 4, 4)), (224, 224, 3), 1000, PUBLISHED),
    "resnet50": Architecture(_resnet50, (224, 224, 3), 1000, PUBLISHED),
    "dave_orig": Architecture(partial(_dave, None), (100, 100, 3), 1, PUBLISHED),
    "dave_norminit": Architecture(partial(_dave, 0.1), (100, 100, 3), 1, PUBLISHED),
    "dave_dropout": Architecture(_dave_dropout, (100, 100, 3), 1, PUBLISHED),
    "pdf1": Architecture(partial(_classifier, (200,) * 2), (135,), 2),
    "pdf2": Architecture(partial(_classifier, (200,) * 3), (135,), 2),
    "pdf3": Architecture(partial(_classifier, (200,) * 4), (135,), 2),
    "drebin1": Architecture(partial(_classifier, (200, 200)), (545_334,), 2),
    "drebin2": Architecture(partial(_classifier, (50, 50)), (545_334,), 2),
    "drebin3": Architecture(partial(_classifier, (200, 10)), (545_334,), 2),
}
