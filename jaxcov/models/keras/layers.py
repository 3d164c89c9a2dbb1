"""One Keras layer's configuration as an operation of the graph."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from jaxcov.errors import InputError
from jaxcov.models import ops
from jaxcov.models.activations import ACTIVATIONS

Config = dict[str, Any]

# Settings with no bearing on what a trained layer computes.
_IRRELEVANT = re.compile(
    r".*_(initializer|regularizer|constraint)|name|trainable|autocast|batch_input_shape|input_shape|input_dim"
    r"|momentum|renorm_momentum|synchronized|fused|seed|noise_shape|stddev"
)


class Layer(NamedTuple):
    op: ops.Op
    activation: str = "linear"
    same: bool = False
    axis: int = -1  # the axis that it takes for the channels


def _expect(config: Config, key: str, *allowed: Any) -> Any:
    value = config.pop(key, allowed[0])
    if value not in allowed:
        raise InputError(f"{key}={value!r} is not supported")
    return value


def _activation(config: Config) -> str:
    return _expect(config, "activation", *ACTIVATIONS)


def _axis(config: Config) -> int:
    axis = config.pop("axis", -1)
    if isinstance(axis, list) and len(axis) > 1:
        raise InputError(f"axis={axis} is not supported")
    return axis[0] if isinstance(axis, list) else axis


def _per_axis(value: int | list[int], rank: int) -> ops.Shape:
    return (value,) * rank if isinstance(value, int) else tuple(value)


def _conv(rank: int, config: Config) -> Layer:
    size, stride, dilation = (
        _per_axis(config.pop(k), rank) for k in ("kernel_size", "strides", "dilation_rate")
    )
    padding = _expect(config, "padding", "valid", "same", "causal")
    pads = tuple(((k - 1) * d * (padding == "causal"), 0) for k, d in zip(size, dilation, strict=True))
    conv = ops.Conv(
        size, stride, pads, config.pop("filters"), dilation, config.pop("groups", 1), config.pop("use_bias")
    )
    return Layer(conv, _activation(config), same=padding == "same")


def _pool(kind: type[ops.Windowed], rank: int, config: Config) -> Layer:
    size = _per_axis(config.pop("pool_size"), rank)
    pool = kind(size, _per_axis(config.pop("strides") or list(size), rank), ((0, 0),) * rank)
    return Layer(pool, same=_expect(config, "padding", "valid", "same") == "same")


def _batch_norm(config: Config) -> Layer:
    return Layer(ops.BatchNorm(*map(config.pop, ("epsilon", "scale", "center"))), axis=_axis(config))


def _rectify(config: Config) -> Layer:
    ceiling = config.pop("max_value", None)
    slope = config.pop("alpha") if "alpha" in config else config.pop("negative_slope", 0.0)
    return Layer(ops.Rectify(float(slope), None if ceiling is None else float(ceiling)))


def _elu(config: Config) -> Layer:
    _expect(config, "alpha", 1.0)
    return Layer(ops.Activate(), "elu")


def _rescale(config: Config) -> Layer:
    scale, offset = config.pop("scale"), config.pop("offset")
    if not isinstance(scale, int | float) or not isinstance(offset, int | float):
        raise InputError("a scale or offset per channel is not supported")
    return Layer(ops.Rescale(scale, offset))


def _dropout(config: Config) -> Layer:
    return Layer(ops.Dropout(config.pop("rate", 0.0)))


def _merge(how: str, config: Config) -> Layer:
    return Layer(ops.Merge(how))


def _global_pool(reduction: str, config: Config) -> Layer:
    return Layer(ops.GlobalPool(reduction, config.pop("keepdims", False)))


_CONVERTERS: dict[str, Callable[[Config], Layer]] = {
    "Activation": lambda c: Layer(ops.Activate(), _activation(c)),
    "BatchNormalization": _batch_norm,
    "Concatenate": lambda c: Layer(ops.Concatenate(c.pop("axis"))),
    "Dense": lambda c: Layer(ops.Dense(c.pop("units"), c.pop("use_bias")), _activation(c)),
    "ELU": _elu,
    "Flatten": lambda c: Layer(ops.Reshape()),
    "LeakyReLU": _rectify,
    "ReLU": _rectify,
    "Rescaling": _rescale,
    "Reshape": lambda c: Layer(ops.Reshape(tuple(c.pop("target_shape")))),
    "Softmax": lambda c: Layer(ops.Activate(), "softmax", axis=_axis(c)),
    "ZeroPadding1D": lambda c: Layer(ops.Pad((tuple(c.pop("padding")),))),
    "ZeroPadding2D": lambda c: Layer(ops.Pad(tuple(map(tuple, c.pop("padding"))))),
}
for _name in ("Add", "Average", "Maximum", "Minimum", "Multiply", "Subtract"):
    _CONVERTERS[_name] = partial(_merge, _name.lower())
for _name in ("Dropout", "AlphaDropout", "GaussianDropout", "GaussianNoise"):
    _CONVERTERS[_name] = _dropout
for _rank in (1, 2):
    _CONVERTERS |= {
        f"Conv{_rank}D": partial(_conv, _rank),
        f"MaxPooling{_rank}D": partial(_pool, ops.MaxPool, _rank),
        f"AveragePooling{_rank}D": partial(_pool, ops.AveragePool, _rank),
        f"GlobalMaxPooling{_rank}D": partial(_global_pool, "max"),
        f"GlobalAveragePooling{_rank}D": partial(_global_pool, "mean"),
        f"SpatialDropout{_rank}D": _dropout,
    }


def convert(class_name: str, config: Config) -> Layer:
    """Refuses any setting that is in force and that it does not understand."""
    if class_name not in _CONVERTERS:
        raise InputError("this kind of layer is not supported")
    config = dict(config)
    if isinstance(config.get("dtype"), dict):
        config["dtype"] = config["dtype"]["config"]["name"]
    _expect(config, "dtype", "float32", "float64", None)
    _expect(config, "data_format", "channels_last", None)
    layer = _CONVERTERS[class_name](config)
    if unknown := [
        f"{key}={value!r}" for key, value in config.items() if value and not _IRRELEVANT.fullmatch(key)
    ]:
        raise InputError(f"{', '.join(unknown)} is not supported")
    return layer
