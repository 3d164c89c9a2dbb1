"""Converts resizing into the positions at which each axis is read."""

from collections.abc import Callable

import numpy as np

from jaxcov.graph.ops import Resample
from jaxcov.importers.onnx.network import Network
from jaxcov.importers.onnx.registry import converts, require
from jaxcov.importers.onnx.views import Unsupported, View

_LONGEST = 2**20  # the positions are settings of the layer
_PYTHON_NUMBER = 16  # each takes the memory of so many in an array
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _positions(transformation: str, old: int, new: int, scale: np.float32) -> np.ndarray:
    """Computes positions in float32, as runtimes do, since that decides the nearest pixel at a tie."""
    if new > _LONGEST:
        raise Unsupported(f"resizing to more than {_LONGEST:,} places is not supported")
    at = np.arange(new, dtype=np.float32)
    centred = (at + 0.5) / scale - 0.5
    rules = {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + old / 2 * (1 - new / (scale * old)),
        "pytorch_half_pixel": centred if new > 1 else np.zeros_like(centred),
        "align_corners": at * (old - 1) / max(new - 1, 1),
        "asymmetric": at / scale,
        "tf_half_pixel_for_nn": (at + 0.5) / scale,
    }
    require("coordinate_transformation_mode", transformation, *rules)
    return rules[transformation]


@converts("Resize")
def resize(
    net: Network,
    x: View,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    # These concern only modes that are refused.
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> View:
    require("mode", mode, "nearest", "linear", "bilinear")
    require("antialias", antialias, 0)
    require("keep_aspect_ratio_policy", keep_aspect_ratio_policy, "stretch")
    require("nearest_mode", nearest_mode, *_ROUNDINGS)
    old = net.opset < 11  # when the second input was the scales, and there was one way to read
    scales, transformation = (roi, "asymmetric") if old else (scales, coordinate_transformation_mode)
    is_copy = net.results[0] == x.full_shape  # runtimes then ignore the scales
    positions = {}
    for axis, given in zip(axes or range(x.ndim), sizes or scales or [], strict=True):
        length = x.full_shape[axis]
        scale = np.float32(given) / np.float32(length if sizes else 1)
        if scale != 1 and not is_copy:
            at = _positions(transformation, length, int(given if sizes else scale * length), scale)
            rounding = _ROUNDINGS[("floor" if scale > 1 else "ceil") if old else nearest_mode]
            positions[x.check_axes(axis)[0]] = tuple((rounding(at) if mode == "nearest" else at).tolist())
    order = x.axes(also=positions)
    resized = order[: max(map(order.index, positions), default=-1) + 1]
    net.reserve(_PYTHON_NUMBER * sum(len(positions.get(axis, ())) or x.shape[axis] for axis in resized))
    op = Resample(tuple(positions.get(axis) or tuple(range(x.shape[axis])) for axis in resized))
    return net.apply(op, x, order)


@converts("Upsample")
def upsample(net: Network, x: View, scales: list[float], *, mode: str = "nearest") -> View:
    return resize(net, x, scales, mode=mode)
