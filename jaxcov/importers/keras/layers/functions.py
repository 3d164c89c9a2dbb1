"""Functions called on tensors between layers, under the names that `keras.ops` and TensorFlow share."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.graph import ops
from jaxcov.importers.keras.call import KerasCall, KerasTensor
from jaxcov.importers.keras.layers.activations import name_rectifier
from jaxcov.importers.keras.layers.core import softmax


def _binary(op: ops.Op, call: KerasCall, x: Any, y: Any) -> KerasTensor:
    tensor, other = (x, y) if isinstance(x, KerasTensor) else (y, x)
    if isinstance(other, int | float):
        rescalings = {
            ops.Merge("add"): (1.0, other),
            ops.Merge("multiply"): (other, 0.0),
            ops.Merge("subtract"): (1.0, -other) if tensor is x else (-1.0, other),
        } | ({ops.Formula("divide"): (1 / other, 0.0)} if tensor is x and other else {})
        if op in rescalings:
            return call.add(ops.Rescale(*map(float, rescalings[op])), tensor)
    x, y = (each if isinstance(each, KerasTensor) else call.constant(each, tensor) for each in (x, y))
    if len(call.shape(x)) != len(call.shape(y)):
        raise InputError(f"inputs of shapes {call.shape(x)} and {call.shape(y)} would mix the batch")
    return call.add(op, x, y)


def _unary(op: ops.Op, activation: str, call: KerasCall, x: KerasTensor) -> KerasTensor:
    return call.add(op, x, activation=activation)


def _softmax(activation: str, call: KerasCall, x: KerasTensor, axis: Any = -1) -> KerasTensor:
    if len(axes := _axes(call, x, axis)) != 1:
        raise InputError(f"axis={axis} is not supported, only one axis")
    return softmax(call, x, axes[0], activation)


def _axes(call: KerasCall, x: KerasTensor, axis: Any) -> tuple[int, ...]:
    if axis is None:
        raise InputError("axis=None would mix the inputs of a batch")
    return tuple(call.axis(x, each) for each in np.ravel(axis).tolist())


def _summarise(
    how: str, call: KerasCall, x: KerasTensor, axis: Any = None, keepdims: bool = False
) -> KerasTensor:
    return call.add(ops.Summarise(how, _axes(call, x, axis), bool(keepdims)), x)


def _insert_axis(call: KerasCall, x: KerasTensor, axis: int) -> ops.Reshape:
    batch, *shape = np.expand_dims(np.empty((0, *call.shape(x))), axis).shape
    if batch:
        raise InputError(f"axis={axis} would move the batch")
    return ops.Reshape(tuple(shape))


def _squeeze(call: KerasCall, x: KerasTensor, axis: Any = None) -> KerasTensor:
    return call.add(ops.Reshape(np.empty((0, *call.shape(x))).squeeze(_axes(call, x, axis)).shape[1:]), x)


def _concatenate(call: KerasCall, x: list[KerasTensor], axis: int = 0) -> KerasTensor:
    return call.add(ops.Concatenate(call.axis(x[0], axis)), *x)


def _stack(call: KerasCall, x: list[KerasTensor], axis: int = 0) -> KerasTensor:
    return _concatenate(
        call, [call.add(_insert_axis(call, each, axis), each, inner="axes") for each in x], axis
    )


def _reshape(call: KerasCall, x: KerasTensor, shape: list[int]) -> KerasTensor:
    if shape[0] != -1 or math.prod(shape[1:]) != math.prod(call.shape(x)):
        raise InputError(f"a reshape to {shape} would mix the inputs of a batch")
    return call.add(ops.Reshape(tuple(shape[1:])), x)


def _transpose(call: KerasCall, x: KerasTensor, axes: Any = None) -> KerasTensor:
    if not axes or axes[0]:
        raise InputError(f"axes={axes} would move the batch")
    return call.add(ops.Transpose(tuple(axis - 1 for axis in _axes(call, x, axes[1:]))), x)


def _broadcast(call: KerasCall, x: KerasTensor, shape: list[int | None]) -> KerasTensor:
    return _binary(ops.Merge("multiply"), call, x, np.ones([n or 1 for n in shape[1:]]))


def _get_item(call: KerasCall, x: KerasTensor, key: Any) -> KerasTensor:
    keys, shape = key if isinstance(key, list) else [key], (2, *call.shape(x))
    if not all(isinstance(each, int | slice | None) or each is ... for each in keys):
        raise InputError("only numbers and slices are supported as indices")
    if ... in keys:
        at, free = keys.index(...), len(shape) - sum(each is not None for each in keys) + 1
        keys = [*keys[:at], *[slice(None)] * free, *keys[at + 1 :]]
    if keys[0] != slice(None):
        raise InputError("an index into the batch is not supported")
    slices = (slice(k, k + 1 or None) if isinstance(k, int) else k for k in keys[1:] if k is not None)
    y = call.add(ops.Slice(tuple((k.start, k.stop, k.step) for k in slices)), x, inner="slice")
    return call.add(ops.Reshape(np.broadcast_to(0, shape)[tuple(keys)].shape[1:]), y)


def to_bool(call: KerasCall, x: Any) -> Any:
    """Returns 1 wherever a tensor or a constant is not 0."""
    if not isinstance(x, KerasTensor):
        return np.not_equal(x, 0)
    if x.is_bool:
        return x
    zeros = call.add(ops.Rescale(0.0), x, inner="zeros")
    return dataclasses.replace(call.add(ops.Formula("not_equal"), x, zeros, inner="truth"), is_bool=True)


def _cast(call: KerasCall, x: KerasTensor, dtype: str | None = None) -> KerasTensor:
    if dtype in ("int32", "int64") and not x.is_bool:
        return call.add(ops.Whole(), x)
    if dtype not in (None, "bool", "float32", "float64") and not x.is_bool:
        raise InputError(f"dtype={dtype!r} is not supported")
    y = call.add(ops.Reshape(call.shape(x)), to_bool(call, x) if dtype == "bool" else x)
    y.is_bool = dtype == "bool" or (dtype is None and x.is_bool)
    if dtype in (None, "float32") and not x.is_bool:  # Keras gets the very same tensor back
        y.mask = x.mask
    return y


def _one_hot(
    call: KerasCall, x: KerasTensor, depth: int, axis: int | None = -1, dtype: str | None = None
) -> KerasTensor:
    if axis not in (None, -1, len(call.shape(x)) + 1):
        raise InputError(f"axis={axis} is not supported, only the last")
    return call.add(ops.OneHot(depth, wraps=False), x)


def _fill_like(value: float, call: KerasCall, x: KerasTensor, dtype: str | None = None) -> KerasTensor:
    is_bool = dtype == "bool" or (dtype is None and x.is_bool)
    return dataclasses.replace(call.add(ops.Rescale(0.0, value), x), is_bool=is_bool)


def _gelu(call: KerasCall, x: KerasTensor, approximate: bool = False) -> KerasTensor:
    return call.add(ops.Activate(), x, activation="gelu_tanh" if approximate else "gelu")


def _activate_with_alpha(
    name: str, default: float, call: KerasCall, x: KerasTensor, alpha: float | None = None
) -> KerasTensor:
    return call.add(ops.Activate(), x, activation=f"{name}:{float(default if alpha is None else alpha)}")


def _relu(
    call: KerasCall, x: KerasTensor, alpha: float = 0, max_value: float | None = None, threshold: float = 0
) -> KerasTensor:
    return call.add(ops.Activate(), x, activation=name_rectifier(alpha, max_value, threshold))


def _clip(call: KerasCall, x: KerasTensor, low: float | None, high: float | None) -> KerasTensor:
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    if low > high:  # TensorFlow and Keras differ in which of the two they give
        raise InputError(f"a lower bound of {low} above the upper bound of {high} is not supported")
    return call.add(ops.Activate(), x, activation=f"clip:{float(low)},{float(high)}")


_ACTIVATIONS = ("relu6", "selu", "sigmoid", "silu", "softplus", "softsign", "tanh")
_MERGES = {"logicalor": "maximum", "logicaland": "minimum"} | {
    how: how for how in ("add", "subtract", "multiply", "maximum", "minimum")
}
_SUMMARIES = {"any": "max", "all": "min"} | {how: how for how in ("mean", "sum", "max", "min")}

# In lower case and without underscores.
FUNCTIONS: dict[str, Callable[..., KerasTensor]] = {
    **{name: partial(_binary, ops.Merge(how)) for name, how in _MERGES.items()},
    **{
        name.replace("_", ""): partial(_binary, ops.Formula(name))
        for name in ("divide", "power", "equal", "not_equal")
    },
    **{
        name: partial(_unary, ops.Formula(name), "linear")
        for name in ("abs", "cos", "log", "rsqrt", "sin", "sqrt", "square")
    },
    **{name: partial(_unary, ops.Activate(), name) for name in _ACTIVATIONS},
    **{name: partial(_summarise, how) for name, how in _SUMMARIES.items()},
    "broadcastto": _broadcast,
    "cast": _cast,
    "clip": _clip,
    "concatenate": _concatenate,
    "elu": partial(_activate_with_alpha, "elu", 1.0),
    "exp": partial(_unary, ops.Activate(), "exponential"),
    "expanddims": lambda call, x, axis: call.add(_insert_axis(call, x, axis), x),
    "gelu": _gelu,
    "getitem": _get_item,
    "hardsigmoid": partial(_unary, ops.Activate(), "hard_sigmoid"),
    "hardsilu": partial(_unary, ops.Activate(), "hard_silu"),
    "leakyrelu": partial(_activate_with_alpha, "leaky_relu", 0.2),
    "logicalnot": partial(_unary, ops.Rescale(-1.0, 1.0), "linear"),
    "logsoftmax": partial(_softmax, "log_softmax"),
    "negative": partial(_unary, ops.Rescale(-1.0), "linear"),
    "onehot": _one_hot,
    "oneslike": partial(_fill_like, 1.0),
    "relu": _relu,
    "reshape": _reshape,
    "softmax": partial(_softmax, "softmax"),
    "squeeze": _squeeze,
    "stack": _stack,
    "transpose": _transpose,
    "zeroslike": partial(_fill_like, 0.0),
}
