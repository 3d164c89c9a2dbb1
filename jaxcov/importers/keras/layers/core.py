"""Dense, activation, normalisation and reshaping layers."""

from functools import partial

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.graph import ops
from jaxcov.graph.activations import ACROSS_CHANNELS
from jaxcov.importers.keras.call import AddNodes, Converter, KerasCall, KerasTensor
from jaxcov.importers.keras.container import Arrays
from jaxcov.importers.keras.settings import ACTIVATION_LAYERS, LayerConfig

# They change images in training alone. RandomCrop, RandomHeight and RandomWidth also change their size.
_RANDOM = (
    "Brightness", "ColorDegeneration", "ColorJitter", "Contrast", "ElasticTransform", "Erasing", "Flip",
    "GaussianBlur", "Grayscale", "Hue", "Invert", "Perspective", "Rotation", "Saturation", "Sharpness",
    "Shear", "Translation", "Zoom",
)  # fmt: skip
AUGMENTATIONS = ("AugMix", "CutMix", "MixUp", "RandAugment", *(f"Random{name}" for name in _RANDOM))


def _elementwise(op: ops.Op, activation: str = "linear", *, keeps_mask: bool = True) -> AddNodes:
    def apply(call: KerasCall) -> KerasTensor:
        x = call.input() if activation in ACROSS_CHANNELS else call.inputs[0]
        return call.add(op, x, activation=activation, mask=call.mask if keeps_mask else None)

    return apply


def _stepwise(op: ops.Op, activation: str = "linear") -> AddNodes:
    return lambda call: call.add(op, call.input(), activation=activation, mask=call.mask)


def _reshaping(op: ops.Op, moved: bool = False) -> AddNodes:
    return lambda call: call.add(op, call.input(moved=moved))


def _activation_layer(kind: str, s: LayerConfig) -> AddNodes:
    return _elementwise(ops.Activate(), s.as_activation(kind))


def _dropout(s: LayerConfig) -> AddNodes:
    s.pop("data_format", None)
    return _elementwise(ops.Dropout(s.pop("rate")))


def _identity(s: LayerConfig, *, keeps_mask: bool = True) -> AddNodes:
    for key in set(s) - {"dtype"}:
        del s[key]
    return _elementwise(ops.Dropout(0.0), keeps_mask=keeps_mask)


def _one_axis(s: LayerConfig) -> int:
    if len(axes := s.axes()) != 1:
        raise InputError(f"axis={list(axes)} is not supported, only one axis")
    return axes[0]


def softmax(call: KerasCall, x: KerasTensor, axis: int, activation: str = "softmax") -> KerasTensor:
    axis, order = call.axis(x, axis) - 1, list(range(len(call.shape(x))))
    if axis == order[-1]:
        return call.add(ops.Activate(), x, activation=activation)
    order[axis], order[-1] = order[-1], axis
    swap = ops.Transpose(tuple(order))
    y = call.add(swap, x, activation=activation, inner="shares")
    return call.add(ops.Activate(), call.add(swap, y, inner="axes"))


def _refuse_mask(call: KerasCall) -> None:
    if call.mask:
        raise InputError("a mask on its input is not supported")


def _softmax(s: LayerConfig) -> AddNodes:
    axis = _one_axis(s)
    s.pop("robust_masking", None)

    def apply(call: KerasCall) -> KerasTensor:
        _refuse_mask(call)
        return softmax(call, call.input(), axis)

    return apply


def _with_channels_at(call: KerasCall, axis: int) -> KerasTensor:
    place, last = call.axis(call.inputs[0], axis), len(call.shape(call.inputs[0]))
    if place not in (1, last):
        raise InputError(f"axis={axis} is not supported, only the first or the last")
    return call.input(moved=place != last)


def _batch_norm(s: LayerConfig) -> AddNodes:
    op, axis = ops.BatchNorm(*map(s.pop, ("epsilon", "scale", "center"))), _one_axis(s)
    return lambda call: call.add(op, _with_channels_at(call, axis), mask=call.mask)


def _group_norm(s: LayerConfig) -> AddNodes:
    (groups, *rest), axis = map(s.pop, ("groups", "epsilon", "scale", "center")), _one_axis(s)

    def apply(call: KerasCall) -> KerasTensor:
        _refuse_mask(call)
        x = _with_channels_at(call, axis)
        return call.add(ops.GroupNorm(call.shape(x)[-1] if groups == -1 else groups, *rest), x)

    return apply


def _axes(call: KerasCall, axes: ops.Shape) -> ops.Shape:
    return tuple(sorted(call.axis(call.inputs[0], axis) for axis in axes))


def _layer_norm(s: LayerConfig) -> AddNodes:
    epsilon, scale, center = map(s.pop, ("epsilon", "scale", "center"))
    axes = s.axes()

    def apply(call: KerasCall) -> KerasTensor:
        if _axes(call, axes) != tuple(call.axis(call.inputs[0], axis) for axis in axes):
            raise InputError(f"axis={list(axes)} is not supported, only axes in rising order")
        return call.add(
            ops.LayerNorm(epsilon, _axes(call, axes), scale, center), call.input(), mask=call.mask
        )

    return apply


def _unit_norm(s: LayerConfig) -> AddNodes:
    axes = s.axes()
    return lambda call: _stepwise(ops.UnitLength(_axes(call, axes)))(call)


def _normalization(s: LayerConfig) -> AddNodes:
    axes, invert = s.per_axis("axis", 1, ()), s.pop("invert", False)
    stated = {key: value for key in ("mean", "variance") if (value := s.pop(key, None)) is not None}

    def apply(call: KerasCall) -> KerasTensor:
        x, kept = call.input(), _axes(call, axes)
        size = tuple(n if axis in kept else 1 for axis, n in enumerate(call.shape(x), 1))

        def convert(w: Arrays) -> Arrays:
            ones = np.ones([call.shape(x)[axis - 1] for axis in kept], np.float32)
            return {key: (ones * np.float32(w[key])).reshape(size) for key in ("mean", "variance")}

        mask, given = call.mask if s.version >= (3,) else None, convert(stated) if stated else None
        return call.add(
            ops.Standardise(size, invert), x, mask=mask, given=given, spare=("count",), convert=convert
        )

    return apply


def _rescaling(s: LayerConfig) -> AddNodes:
    scale, offset, keeps_mask = (
        np.array(s.pop("scale"), float),
        np.array(s.pop("offset"), float),
        s.version >= (3,),
    )
    if scale.size == offset.size == 1:
        return _elementwise(ops.Rescale(scale.item(), offset.item()), keeps_mask=keeps_mask)

    def apply(call: KerasCall) -> KerasTensor:
        if call.inputs[0].moved:
            raise InputError("a scale or offset per channel is not supported on channels-first data")
        x = call.input()
        y = call.add(ops.Merge("multiply"), x, call.constant(scale, x), inner="scaled")
        return call.add(ops.Merge("add"), y, call.constant(offset, x), mask=call.mask if keeps_mask else None)

    return apply


def _prelu(s: LayerConfig) -> AddNodes:
    shared = s.per_axis("shared_axes", 1, ())

    def apply(call: KerasCall) -> KerasTensor:
        x = call.input()
        slopes = tuple(1 if axis in shared else n for axis, n in enumerate(call.shape(x), 1))
        return call.add(ops.PRelu(slopes), x, mask=call.mask)

    return apply


CONVERTERS: dict[str, Converter] = {
    "Activation": lambda s: _elementwise(ops.Activate(), s.activation()),
    "BatchNormalization": _batch_norm,
    "BatchNormalizationV1": _batch_norm,
    "Dense": lambda s: _stepwise(ops.Dense(s.pop("units"), s.pop("use_bias")), s.activation()),
    "Flatten": lambda s: _reshaping(ops.Reshape(), s.channels_first()),
    "GroupNormalization": _group_norm,
    "Identity": lambda s: _identity(s, keeps_mask=s.version >= (3,)),
    "LayerNormalization": _layer_norm,
    "Normalization": _normalization,
    "Permute": lambda s: _reshaping(ops.Transpose(tuple(axis - 1 for axis in s.pop("dims")))),
    "PReLU": _prelu,
    "Rescaling": _rescaling,
    "Reshape": lambda s: _reshaping(ops.Reshape(tuple(s.pop("target_shape")))),
    "Softmax": _softmax,
    "UnitNormalization": _unit_norm,
    **{kind: partial(_activation_layer, kind) for kind in ACTIVATION_LAYERS},
    **dict.fromkeys(("ActivityRegularization", "GaussianNoise"), _identity),
    **dict.fromkeys(AUGMENTATIONS, lambda s: _identity(s, keeps_mask=s.version < (3,))),
    **dict.fromkeys(
        ("Dropout", "AlphaDropout", "GaussianDropout", *(f"SpatialDropout{rank}D" for rank in (1, 2, 3))),
        _dropout,
    ),
}
