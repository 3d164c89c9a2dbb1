"""Convolution, pooling, padding, cropping and resizing layers, in one to three dimensions."""

import dataclasses
from functools import partial
from typing import Any

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.graph import ops
from jaxcov.importers.keras.call import AddNodes, Converter, KerasCall, KerasTensor
from jaxcov.importers.keras.container import Arrays
from jaxcov.importers.keras.settings import LayerConfig

MAX_SIDE = 2**16  # of what is resized or repeated


def _in_data_format(op: ops.Op, s: LayerConfig, **how: Any) -> AddNodes:
    moved = s.channels_first()
    return lambda call: call.add(op, call.input(moved=moved), **how)


def _read_conv(rank: int, s: LayerConfig, features: int) -> tuple[ops.Conv, bool]:
    """Returns the convolution that a layer configures, and whether its padding is "same"."""
    size, stride, dilation = (s.per_axis(key, rank) for key in ("kernel_size", "strides", "dilation_rate"))
    padding = s.expect("padding", "valid", "same", "causal")
    pads = tuple(((k - 1) * d if padding == "causal" else 0, 0) for k, d in zip(size, dilation, strict=True))
    conv = ops.Conv(size, stride, pads, features, dilation, s.pop("groups", 1), s.pop("use_bias"))
    return conv, padding == "same"


def _conv(rank: int, s: LayerConfig) -> AddNodes:
    conv, same = _read_conv(rank, s, s.pop("filters"))
    return _in_data_format(conv, s, activation=s.activation(), same=same)


def _as_groups(w: Arrays) -> Arrays:
    return w | {"kernel": w["kernel"].reshape(*w["kernel"].shape[:-2], 1, -1)}


def _depthwise(rank: int, s: LayerConfig, *, separable: bool = False) -> AddNodes:
    s.expect("groups", 1)
    conv, same = _read_conv(rank, s, s.pop("filters") if separable else 0)
    multiplier, activation, moved = s.pop("depth_multiplier"), s.activation(), s.channels_first()

    def apply(call: KerasCall) -> KerasTensor:
        x = call.input(moved=moved)
        channels, add = call.shape(x)[-1], partial(call.add, same=same, convert=_as_groups)
        op = dataclasses.replace(conv, features=channels * multiplier, groups=channels)
        if not separable:
            return add(op, x, activation=activation)
        y, ones = add(dataclasses.replace(op, bias=False), x, inner="depthwise"), (1,) * rank
        pointwise = ops.Conv(ones, ones, ((0, 0),) * rank, conv.features, ones, bias=conv.bias)
        return call.add(pointwise, y, activation=activation)

    return apply


def _conv_transpose(rank: int, s: LayerConfig) -> AddNodes:
    s.expect("groups", 1)
    conv, same = _read_conv(rank, s, s.pop("filters"))
    span, stride = np.array(conv.span), np.array(conv.stride)
    if (extra := s.pop("output_padding", None)) is None:
        cuts = span - stride if same else np.minimum(span - stride, 0)
    else:
        cuts = (span // 2 * 2 if same else np.zeros_like(span)) - np.array(extra)
    padding = tuple((max(cut // 2, 0), cut - max(cut // 2, 0)) for cut in cuts.tolist())
    op = ops.ConvTranspose(conv.size, conv.stride, padding, conv.features, conv.dilation, bias=conv.bias)
    return _in_data_format(op, s, activation=s.activation())


def _pool(kind: type[ops.Windowed], rank: int, s: LayerConfig) -> AddNodes:
    size = s.per_axis("pool_size", rank)
    pool = kind(size, s.per_axis("strides", rank, size), ((0, 0),) * rank)
    return _in_data_format(pool, s, same=s.expect("padding", "valid", "same") == "same")


def _global_pool(reduction: str, rank: int, s: LayerConfig) -> AddNodes:
    op, moved = ops.GlobalPool(reduction, s.pop("keepdims", False)), s.channels_first()

    def apply(call: KerasCall) -> KerasTensor:
        x = call.input(moved=moved)
        if (reduction, rank) != ("mean", 1) or not call.mask:
            return call.add(op, x)
        flags = call.add(ops.Reshape((-1, 1)), call.mask, inner="flags")
        real = call.add(ops.FillPadding(), x, call.mask, inner="real")
        return call.add(ops.Formula("divide"), *(call.add(op, y, inner="mean") for y in (real, flags)))

    return apply


def _margins(rank: int, s: LayerConfig, key: str) -> ops.Padding:
    margins = np.array(s.pop(key), int)
    pairs = np.broadcast_to(margins[:, None] if margins.ndim == 1 < rank else margins, (rank, 2))
    return tuple((before, after) for before, after in pairs.tolist())


def _pad(rank: int, s: LayerConfig) -> AddNodes:
    return _in_data_format(ops.Pad(_margins(rank, s, "padding")), s)


def _crop(rank: int, s: LayerConfig) -> AddNodes:
    return _in_data_format(
        ops.Slice(tuple((a, -b or None, None) for a, b in _margins(rank, s, "cropping"))), s
    )


def _center_crop(s: LayerConfig) -> AddNodes:
    size, moved = (s.pop("height"), s.pop("width")), s.channels_first()

    def apply(call: KerasCall) -> KerasTensor:
        x = call.input(moved=moved)
        starts = [(have - want) // 2 for have, want in zip(call.shape(x)[:-1], size, strict=True)]
        if min(starts) < 0:
            raise ValueError(f"an input of shape {call.shape(x)} is too small for it")
        return call.add(ops.Slice(tuple((a, a + n, None) for a, n in zip(starts, size, strict=True))), x)

    return apply


def _add_resize(call: KerasCall, x: KerasTensor, size: ops.Shape, interpolation: str) -> KerasTensor:
    """Adds a resize in which pixels are squares, and each new one reads the old image at its centre."""
    if max(size) > MAX_SIDE:
        raise InputError(f"a side of more than {MAX_SIDE:,} is not supported")
    centres = ((np.arange(new) + 0.5) * old / new for old, new in zip(call.shape(x)[:-1], size, strict=True))
    positions = (np.floor(each) if interpolation == "nearest" else each - 0.5 for each in centres)
    return call.add(ops.Resample(tuple(tuple(each.tolist()) for each in positions)), x)


def _upsampling(rank: int, s: LayerConfig) -> AddNodes:
    # Earlier versions align the corners or the centres of pixels, depending on TensorFlow's version.
    interpolation = s.expect("interpolation", "nearest", *(["bilinear"] if s.version >= (2, 4) else []))
    factors, moved = s.per_axis("size", rank), s.channels_first()

    def apply(call: KerasCall) -> KerasTensor:
        x = call.input(moved=moved)
        size = tuple(n * factor for n, factor in zip(call.shape(x)[:-1], factors, strict=True))
        return _add_resize(call, x, size, interpolation)

    return apply


def _resizing(s: LayerConfig) -> AddNodes:
    size, moved = (s.pop("height"), s.pop("width")), s.channels_first()
    interpolation = s.expect("interpolation", "bilinear", "nearest")
    s.pop("fill_mode", None), s.pop("fill_value", None)  # for pad_to_aspect_ratio, which is refused
    return lambda call: _add_resize(call, call.input(moved=moved), size, interpolation)


def _repeat_vector(s: LayerConfig) -> AddNodes:
    size = (s.pop("n"),)
    return lambda call: _add_resize(
        call, call.add(ops.Reshape((1, -1)), call.input(), inner="step"), size, "nearest"
    )


CONVERTERS: dict[str, Converter] = {
    "CenterCrop": _center_crop,
    "RepeatVector": _repeat_vector,
    "Resizing": _resizing,
}
for _rank in (1, 2, 3):
    CONVERTERS |= {
        f"AveragePooling{_rank}D": partial(_pool, ops.AveragePool, _rank),
        f"Conv{_rank}D": partial(_conv, _rank),
        f"Conv{_rank}DTranspose": partial(_conv_transpose, _rank),
        f"Cropping{_rank}D": partial(_crop, _rank),
        f"DepthwiseConv{_rank}D": partial(_depthwise, _rank),
        f"GlobalAveragePooling{_rank}D": partial(_global_pool, "mean", _rank),
        f"GlobalMaxPooling{_rank}D": partial(_global_pool, "max", _rank),
        f"MaxPooling{_rank}D": partial(_pool, ops.MaxPool, _rank),
        f"SeparableConv{_rank}D": partial(_depthwise, _rank, separable=True),
        f"UpSampling{_rank}D": partial(_upsampling, _rank),
        f"ZeroPadding{_rank}D": partial(_pad, _rank),
    }
