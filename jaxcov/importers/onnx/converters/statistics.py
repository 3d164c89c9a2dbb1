"""Converts operations along whole axes: reductions, softmax and normalisation."""

import math

import numpy as np

from jaxcov.graph.ops import Activate, BatchNorm, GlobalPool, LayerNorm, Rescale
from jaxcov.graph.ops.tensor import Apply, Move, PerChannel
from jaxcov.importers.onnx.converters.elements import apply, arithmetic, merge
from jaxcov.importers.onnx.network import Network, channels_last
from jaxcov.importers.onnx.registry import converts, require
from jaxcov.importers.onnx.views import Axes, View


def _drop_axes(net: Network, x: View, axes: Axes) -> View:
    return net.reshape(x, [n for axis, n in enumerate(x.full_shape) if axis not in axes])


def _reduce_axes(net: Network, function: str, x: View, along: Axes) -> View:
    axes = x.axes(also=along)
    if function in ("mean", "max") and along and set(along) == set(axes[:-1]):
        return net.apply(GlobalPool(function, True), x, axes)
    return net.apply(Apply(function, (tuple(map(axes.index, along)),)), x, axes)


@converts(ReduceMean=("", "mean", ""), ReduceSum=("", "sum", ""), ReduceProd=("", "prod", ""))
@converts(ReduceMax=("", "max", ""), ReduceMin=("", "min", ""), ReduceLogSumExp=("", "logsumexp", ""))
@converts(ReduceL1=("abs", "sum", ""), ReduceL2=("square", "sum", "sqrt"))
@converts(ReduceSumSquare=("square", "sum", ""), ReduceLogSum=("", "sum", "log"))
def reduce(
    steps: tuple[str, str, str],
    net: Network,
    x: View,
    axes: list[int] | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> View:
    (before, function, after), whole = steps, x.dtype.kind != "f"
    along = x.check_axes(*(axes or (() if noop_with_empty_axes else range(x.ndim))))
    y = _reduce_axes(net, function, apply(before, net, x) if before else x, along)
    y = apply(after, net, y) if after else y
    y = apply("trunc", net, y) if whole and (after or function in ("mean", "logsumexp")) else y
    return y if keepdims else _drop_axes(net, y, along)


@converts(GlobalAveragePool="mean", GlobalMaxPool="max")
def global_pool(function: str, net: Network, x: View) -> View:
    x = (
        net.lay_out_view(x, channels_last(x)) if x.ndim > 3 else x
    )  # with 3 axes, it may be a mean over features
    return _reduce_axes(net, function, x, x.check_axes(*range(2, x.ndim)))


@converts(ArgMax="argmax", ArgMin="argmin")
def position(
    function: str, net: Network, x: View, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> View:
    require("select_last_index", select_last_index, 0)
    axes = x.axes(also=(along := x.check_axes(axis)))
    y = net.apply(Apply(function, (axes.index(along[0]),)), x, axes)
    return y if keepdims else _drop_axes(net, y, along)


@converts("CumSum")
def running_sum(net: Network, x: View, axis: int, *, exclusive: int = 0, reverse: int = 0) -> View:
    require("exclusive", exclusive, 0)
    axes = x.axes(also=(along := x.check_axes(axis)))
    total, flip = Apply("cumsum", place := (axes.index(along[0]),)), Move("flip", place)
    for op in (flip, total, flip) if reverse else (total,):
        x = net.apply(op, x, axes)
    return x


@converts(Softmax="softmax", LogSoftmax="log_softmax")
def softmax(name: str, net: Network, x: View, *, axis: int | None = None) -> View:
    if net.opset >= 13:
        along = x.check_axes(-1 if axis is None else axis)
    else:  # all axes from this one on count as one
        along = x.check_axes(*range(x.ndim)[1 if axis is None else axis :])
        if len(wide := [each for each in along if x.shape[each] > 1]) > 1:
            flat = net.reshape(x, (*x.full_shape[: along[0]], math.prod(x.shape[along[0] :])))
            return net.reshape(softmax(name, net, flat, axis=-1), x.full_shape)
        along = wide or [x.ndim - 1]
    return net.apply(Activate(), x, x.axes(last=along), activation=name)


@converts("BatchNormalization")
def batch_norm(
    net: Network,
    x: View,
    scale: np.ndarray,
    bias: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> View:
    require("training_mode", training_mode, 0)
    require("spatial", spatial, 1, *([0] if scale.ndim == 1 else []))
    x.check_axes(1)
    weights = {"gamma": scale, "beta": bias, "moving_mean": mean, "moving_variance": variance}
    return net.apply(BatchNorm(epsilon), x, channels_last(x), **weights)


@converts("LayerNormalization")
def layer_norm(
    net: Network,
    x: View,
    scale: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> View:
    along = x.check_axes(*range(x.ndim)[axis:])
    last = [each for each in x.order if each in along]

    def arrange(weight: np.ndarray) -> np.ndarray:
        weight = weight.reshape(weight.shape[-len(along) :])
        return np.broadcast_to(weight, x.shape[axis:]).transpose([each - along[0] for each in last])

    op = LayerNorm(epsilon, tuple(range(-len(last), 0)), center=bias is not None)
    beta = None if bias is None else arrange(bias)
    return net.apply(op, x, x.axes(last=last), gamma=arrange(scale), beta=beta)


@converts("RMSNormalization")
def rms_norm(
    net: Network, x: View, scale: np.ndarray, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> View:
    energy = _reduce_axes(net, "mean", apply("square", net, x), x.check_axes(*range(x.ndim)[axis:]))
    size, net.learnt = apply("sqrt", net, net.apply(Rescale(1.0, epsilon), energy)), True
    return arithmetic("multiply", net, apply("divide", net, x, size), scale)


@converts("InstanceNormalization", "GroupNormalization")
def group_norm(
    net: Network,
    x: View,
    scale: np.ndarray,
    bias: np.ndarray,
    *,
    epsilon: float = 1e-5,
    num_groups: int | None = None,
    stash_type: int = 1,
) -> View:
    x.check_axes(*range(1, x.ndim))
    axes, channels = channels_last(x), x.shape[1]
    groups, node = num_groups or channels, net.lay_out(x, axes)
    grouped = net.reshape_node(node, (x.shape[0], math.prod(x.shape[2:]), groups, channels // groups))
    node = net.reshape_node(net.add(LayerNorm(epsilon, (2, 4), False, False), grouped), node.shape)
    for function, weight in (("multiply", scale), ("add", bias)):  # opset 18 has one for each group
        node = net.add(PerChannel(function, True), node, value=np.repeat(weight, channels // len(weight)))
    return View.of(node, axes, x.ndim, x.batch)


@converts("LpNormalization")
def unit_norm(net: Network, x: View, *, axis: int = -1, p: int = 2) -> View:
    require("p", p, 1, 2)
    norm = reduce(("abs", "sum", "") if p == 1 else ("square", "sum", "sqrt"), net, x, [axis])
    norm = merge("maximum", net, norm, np.array(1e-18))  # a vector of zeros stays one
    return apply("divide", net, x, norm)


@converts("LRN")
def local_response(
    net: Network, x: View, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> View:
    x.check_axes(1)
    return net.apply(Apply("local_response", (size, alpha, beta, bias)), x, channels_last(x))
