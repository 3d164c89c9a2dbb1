"""Converts convolution and pooling.

Where one input holds several images, as the frames of a video, they are a further axis with a window of 1.
"""

from typing import Any

import numpy as np
from jax import lax

from jaxcov.graph.ops import AveragePool, Conv, ConvTranspose, MaxPool, Pad, Padding, Shape
from jaxcov.importers.onnx.network import Network, channels_last
from jaxcov.importers.onnx.registry import converts, require
from jaxcov.importers.onnx.views import Unsupported, View

Ints = list[int] | None

_LONGEST_FRAME = 4096  # a transform's kernel grows with the square of it


def _sizes(x: View, given: Any, fill: int = 1) -> Shape:
    """Returns a setting's value for each axis that the window slides over."""
    if x.ndim - 2 + (x.shape[0] > 1) > 3:
        raise Unsupported("windows over more than 3 axes are not supported")
    sizes = tuple(map(int, given or [fill] * (x.ndim - 2)))
    return (fill, *sizes) if x.shape[0] > 1 else sizes


def _extent(x: View) -> Shape:
    x.check_axes(*range(1, x.ndim))
    return tuple(x.shape[axis] for axis in channels_last(x)[:-1])


def _padding(x: View, span: Shape, stride: Shape, auto_pad: str, pads: Ints) -> Padding:
    require("auto_pad", auto_pad, "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    extent = _extent(x)
    if auto_pad.startswith("SAME"):
        pairs = lax.padtype_to_pads(extent, span, stride, "SAME" if auto_pad == "SAME_UPPER" else auto_pad)
        return tuple((int(a), int(b)) for a, b in pairs)
    pads = pads if pads and auto_pad != "VALID" else []
    return tuple(zip(_sizes(x, pads[: x.ndim - 2], 0), _sizes(x, pads[x.ndim - 2 :], 0), strict=True))


def _span(size: Shape, dilation: Shape) -> Shape:
    return tuple((k - 1) * d + 1 for k, d in zip(size, dilation, strict=True))


def _window(x: View, weights: np.ndarray, kernel_shape: Ints) -> Shape:
    require("kernel_shape", kernel_shape, None, list(weights.shape[2:]))
    return _sizes(x, weights.shape[2:])


@converts("Conv")
def conv(
    net: Network,
    x: View,
    weights: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> View:
    size, stride, dilation = _window(x, weights, kernel_shape), _sizes(x, strides), _sizes(x, dilations)
    if x.shape[1] != weights.shape[1] * group or len(weights) % group:
        raise ValueError(f"it takes {weights.shape[1] * group} channels, got {x.shape[1]}")
    padding = _padding(x, _span(size, dilation), stride, auto_pad, pads)
    op = Conv(size, stride, padding, len(weights), dilation, group, bias is not None)
    kernel = np.moveaxis(weights, (1, 0), (-2, -1)).reshape(*size, -1, len(weights))
    return net.apply(op, x, channels_last(x), kernel=kernel, bias=bias)


@converts("STFT")
def spectrogram(
    net: Network, x: View, step: int, window: np.ndarray | None = None, length: int = 0, *, onesided: int = 1
) -> View:
    """Converts STFT into a convolution with each frequency's cosine and sine."""
    rows, samples, *parts = x.full_shape
    if parts == [2]:
        raise Unsupported("a complex signal is not supported")
    window = np.ones(length) if window is None else window
    if (size := len(window)) > _LONGEST_FRAME:
        raise Unsupported(f"frames of more than {_LONGEST_FRAME:,} samples are not supported")
    net.reserve(2 * size * size)
    angles = np.outer(np.arange(size // 2 + 1 if onesided else size), np.arange(size)) * (2 * np.pi / size)
    kernel = np.stack([np.cos(angles), -np.sin(angles)], axis=1).reshape(-1, 1, size) * window
    y = conv(net, net.reshape(x, (rows, 1, samples)), kernel, strides=[step]).transpose((0, 2, 1))
    return net.reshape(y, (rows, y.shape[1], len(angles), 2))


@converts("ConvTranspose")
def conv_transpose(
    net: Network,
    x: View,
    weights: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> View:
    size, stride, dilation = _window(x, weights, kernel_shape), _sizes(x, strides), _sizes(x, dilations)
    extent, extra, span = np.array(_extent(x)), _sizes(x, output_padding, 0), _span(size, dilation)
    before, after = np.transpose(_padding(x, span, stride, auto_pad, pads))
    if output_shape or auto_pad.startswith("SAME"):
        wanted = _sizes(x, output_shape[2 - x.ndim :], x.shape[0]) if output_shape else extent * stride
        total = (extent - 1) * stride + extra + span - wanted
        if total.min() < 0 and not output_shape:
            raise Unsupported(f"auto_pad={auto_pad} with a stride wider than the kernel is not supported")
        before = np.maximum(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0)
        after = total - before
    padding = tuple(zip(before.tolist(), (after - extra).tolist(), strict=True))
    features = weights.shape[1] * group
    op = ConvTranspose(size, stride, padding, features, dilation, group, bias is not None)
    kernel = weights.reshape(group, len(weights) // group, weights.shape[1], -1).transpose(3, 0, 2, 1)
    return net.apply(op, x, channels_last(x), kernel=kernel.reshape(*size, features, -1), bias=bias)


def _ceil_mode_padding(extent: int, size: int, stride: int, pair: tuple[int, int]) -> int:
    """Returns the extra padding that `ceil_mode` needs. No window may start beyond the input."""
    room = extent + sum(pair) - size
    windows = -(-room // stride) + 1
    if (windows - 1) * stride >= extent + pair[0]:
        windows -= 1
    return max((windows - 1) * stride - room, 0)


@converts(MaxPool=MaxPool, AveragePool=AveragePool)
def pool(
    kind: type[MaxPool | AveragePool],
    net: Network,
    x: View,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,  # concerns the indices, which are refused
    strides: Ints = None,
) -> View:
    require("dilations", dilations, None, [1] * len(kernel_shape))
    size, stride = _sizes(x, kernel_shape), _sizes(x, strides)
    padding = _padding(x, size, stride, auto_pad, pads)
    extra = [
        _ceil_mode_padding(*axis) if ceil_mode else 0
        for axis in zip(_extent(x), size, stride, padding, strict=True)
    ]
    if count_include_pad and any(map(any, padding)):
        x, padding = net.apply(Pad(padding), x, channels_last(x)), ((0, 0),) * len(size)
    padding = tuple((before, after + more) for (before, after), more in zip(padding, extra, strict=True))
    return net.apply(kind(size, stride, padding), x, channels_last(x))
