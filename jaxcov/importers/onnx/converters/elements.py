"""Converts elementwise operations. They keep the layout of their largest operand."""

import functools
import math

import numpy as np
from onnx import helper

from jaxcov.graph.ops import Activate, Conv, ConvTranspose, Dense, Merge, Op, PRelu, Rescale
from jaxcov.graph.ops.tensor import Apply, PerChannel
from jaxcov.importers.onnx.idioms import match_softmax
from jaxcov.importers.onnx.network import Network, channels_last
from jaxcov.importers.onnx.registry import converts, require
from jaxcov.importers.onnx.views import MIXES, Operand, Unsupported, View, align


def format_activation(name: str, *settings: float) -> str:
    """Returns the spec of an activation with settings, which an ONNX file holds as float32."""
    return f"{name}:{','.join(str(np.float32(each)) for each in settings)}" if settings else name


def activate(net: Network, x: View, name: str, *settings: float) -> View:
    return net.apply(Activate(), x, activation=format_activation(name, *settings))


def combine(net: Network, op: Op, *operands: Operand) -> View:
    values, batch = align(operands)
    shape = np.broadcast_shapes(*(value.shape for value in values))
    views = [value for value in values if isinstance(value, View)] or [net.lift(values[0])]
    if batch and any(view.batch and view.shape[batch.axis] != shape[batch.axis] for view in views):
        raise ValueError(f"{MIXES}, or its operands do not fit")
    axes = max(views, key=lambda view: view.size).axes(also=[i for i, n in enumerate(shape) if n > 1])
    return View.of(net.add(op, *(net.lay_out(value, axes) for value in values)), axes, len(shape), batch)


def _with_constant(net: Network, function: str, x: View, constant: np.ndarray) -> View | None:
    """Converts arithmetic with a scalar or per-channel constant into an operation that can be lowered."""
    varying = [axis for axis, n in enumerate(constant.shape) if n > 1]
    if any(constant.shape[axis] != x.shape[axis] for axis in varying):
        return None
    is_bias = function == "add" and isinstance(x.node.op, Conv | ConvTranspose | Dense)
    number = math.nan if varying or net.learnt or is_bias else float(constant.item())
    if math.isfinite(number) and (number or function != "divide"):
        scale = 1 / number if function == "divide" else number if function == "multiply" else 1.0
        return net.apply(Rescale(scale, {"add": number, "subtract": -number}.get(function, 0.0)), x)
    axes = channels_last(x) if varying == [1] and x.ndim > 3 else x.axes()
    if not axes or varying not in ([], axes[-1:]) or (net.learnt and constant.size != x.shape[axes[-1]]):
        return None
    value = np.broadcast_to(constant.ravel(), x.shape[axes[-1]])
    return net.apply(PerChannel(function, net.learnt), x, axes, value=value)


@converts(Add="add", Sub="subtract", Mul="multiply", Div="divide")
def arithmetic(function: str, net: Network, a: Operand, b: Operand) -> View:
    if a.dtype.kind in "iu" and a.dtype.itemsize < 4:
        raise Unsupported(f"arithmetic in {a.dtype} is not supported")
    if function == "divide" and a.dtype.kind != "f":
        return combine(net, Apply("quotient"), a, b)
    if function == "divide" and net.rounded:
        return apply("divide_exactly", net, a, b)
    (x, y), _ = align((b, a) if isinstance(a, np.ndarray) and function in ("add", "multiply") else (a, b))
    if isinstance(x, View) and isinstance(y, np.ndarray) and (view := _with_constant(net, function, x, y)):
        return view
    if function == "divide" and isinstance(x, View) and isinstance(y, View):
        return match_softmax(net, x, y) or apply(function, net, a, b)
    return combine(net, Apply(function) if function == "divide" else Merge(function), a, b)


@converts(Sum="add", Max="maximum", Min="minimum", Mean="average")
def merge(how: str, net: Network, *operands: Operand) -> View:
    return combine(net, Merge(how), *operands)


_FUNCTIONS = {
    **{name: name.lower() for name in ("Abs", "Reciprocal", "Exp", "Log", "Sqrt", "Erf", "Sign", "IsNaN")},
    **{name: name.lower() for name in ("Floor", "Ceil", "Round", "Equal", "Less", "Greater", "Where")},
    **{name: name.lower() for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh")},
    **{f"A{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: f"logical_{name.lower()}" for name in ("And", "Or", "Xor", "Not")},
    "Neg": "negative",
    "LessOrEqual": "less_equal",
    "GreaterOrEqual": "greater_equal",
}


@converts(**_FUNCTIONS)
def apply(function: str, net: Network, *operands: Operand) -> View:
    return combine(net, Apply(function), *operands)


@converts("IsInf")
def is_infinite(net: Network, x: View, *, detect_negative: int = 1, detect_positive: int = 1) -> View:
    x = apply("abs", net, x) if detect_negative and detect_positive else x
    sought = math.inf if detect_positive else -math.inf if detect_negative else math.nan
    return apply("equal", net, x, np.array(sought))


@converts("Mod")
def remainder(net: Network, a: Operand, b: Operand, *, fmod: int = 0) -> View:
    """Converts Mod. An integer that float32 cannot hold, as in a hash, gives NaN and not a wrong number."""
    name = "fmod" if fmod else "mod"
    return apply(name if a.dtype.kind == "f" else f"whole_{name}", net, a, b)


@converts("Pow")
def power(net: Network, x: Operand, exponent: Operand) -> View:
    require("type", str(x.dtype), "float32", "float64")
    if isinstance(exponent, np.ndarray) and exponent.size == 1 and not net.learnt:
        number = float(exponent.item())  # a whole exponent has a gradient below zero too
        op = Apply("raise", (int(number) if number.is_integer() else number,))
        return net.apply(op, net.lift(x).with_rank(max(x.ndim, exponent.ndim)))
    return apply("power", net, x, exponent)


@converts("Cast")
def cast(net: Network, x: View, *, to: int, saturate: int = 1, round_mode: str = "up") -> View:
    """Converts Cast. Its attributes other than `to` concern types that are refused."""
    return cast_like(net, x, np.zeros((), helper.tensor_dtype_to_np_dtype(to)))


@converts("CastLike")
def cast_like(net: Network, x: View, like: Operand, *, saturate: int = 1, round_mode: str = "up") -> View:
    if like.dtype.kind == "b" and x.dtype.kind != "b":
        return apply("nonzero", net, x)
    if like.dtype.kind in "iu" and x.dtype.kind == "f":
        if like.dtype.itemsize < 4:  # runtimes wrap what is out of range around
            return combine(net, Apply("wrap", (int(np.iinfo(like.dtype).min), 256**like.dtype.itemsize)), x)
        return apply("trunc", net, x)
    if like.dtype.kind in "iu" and like.dtype != np.int32 and not np.can_cast(x.dtype, like.dtype):
        raise Unsupported(f"a cast from {x.dtype} to {like.dtype} is not supported")
    return x


@converts(Relu="relu", Sigmoid="sigmoid", Tanh="tanh", Softplus="softplus", Softsign="softsign")
@converts(HardSwish="hard_swish", Mish="mish")
def plain_activation(name: str, net: Network, x: View) -> View:
    return activate(net, x, name)


@converts(LeakyRelu=("leaky_relu", 0.01), Elu=("elu", 1.0), Celu=("celu", 1.0))
@converts(ThresholdedRelu=("thresholded_relu", 1.0))
def tuned_activation(kind: tuple[str, float], net: Network, x: View, *, alpha: float | None = None) -> View:
    return activate(net, x, kind[0], kind[1] if alpha is None else alpha)


@converts("HardSigmoid")
def hard_sigmoid(net: Network, x: View, *, alpha: float = 0.2, beta: float = 0.5) -> View:
    return activate(net, x, "hard_sigmoid", alpha, beta)


@converts("Selu")
def selu(net: Network, x: View, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> View:
    if np.allclose((alpha, gamma), (1.6732632, 1.050701), rtol=1e-6, atol=0):
        return activate(net, x, "selu")
    return net.apply(Rescale(gamma), activate(net, x, "elu", alpha))


@converts("Gelu")
def gelu(net: Network, x: View, *, approximate: str = "none") -> View:
    require("approximate", approximate, "none", "tanh")
    return activate(net, x, "gelu" if approximate == "none" else "gelu_tanh")


@converts("Swish")
def swish(net: Network, x: View, *, alpha: float = 1.0) -> View:
    require("alpha", alpha, 1.0)
    return activate(net, x, "silu")


@converts("Clip")
def clip(
    net: Network, x: Operand, min: Operand | float | None = None, max: Operand | float | None = None
) -> View:
    if isinstance(min, View) or isinstance(max, View):
        bounds = [(how, bound) for how, bound in (("maximum", min), ("minimum", max)) if bound is not None]
        return net.lift(functools.reduce(lambda y, pair: merge(pair[0], net, y, pair[1]), bounds, x))  # type: ignore[arg-type]
    high = math.inf if max is None else float(np.asarray(max).item())
    low = -math.inf if min is None else float(np.minimum(min, high).item())
    named = {(0.0, 6.0): "relu6", (0.0, math.inf): "relu"}.get((low, high))
    return activate(net, net.lift(x), named) if named else activate(net, net.lift(x), "clip", low, high)


@converts("PRelu")
def parametric_relu(net: Network, x: View, slope: np.ndarray) -> View:
    slopes, axes = np.asarray(align((x, slope))[0][1]), x.axes()
    slopes = slopes.transpose(x.order).reshape([slopes.shape[axis] for axis in axes])
    np.broadcast_to(slopes, [x.shape[axis] for axis in axes])  # raises if they do not fit
    return net.apply(PRelu(slopes.shape), x, alpha=slopes)


@converts("Dropout")
def dropout(
    net: Network, x: View, ratio: float | None = None, training_mode: bool | None = None, *, seed: int = 0
) -> list[Operand]:
    require("training_mode", bool(training_mode and ratio != 0), False)
    return [x, np.broadcast_to(True, x.full_shape)]
