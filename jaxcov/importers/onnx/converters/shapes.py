"""Converts operations that reshape, join, pad and repeat."""

import numpy as np

from jaxcov.graph.ops import Concatenate, Pad
from jaxcov.graph.ops.tensor import Apply, Move
from jaxcov.importers.onnx.converters.elements import combine
from jaxcov.importers.onnx.converters.indexing import slice_view
from jaxcov.importers.onnx.network import Network
from jaxcov.importers.onnx.registry import converts, require
from jaxcov.importers.onnx.views import Operand, View, align, full_shape


@converts("Identity")
def identity(net: Network, x: Operand) -> Operand:
    return x


@converts("Shape")
def shape_of(net: Network, x: Operand, *, start: int = 0, end: int | None = None) -> np.ndarray:
    return np.array(full_shape(x)[start:end], np.int64)


@converts("Size")
def size_of(net: Network, x: Operand) -> np.ndarray:
    return np.array(shape_of(net, x).prod())


@converts("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(
    net: Network,
    x: View,
    shape: list[int] | None = None,
    *,
    allowzero: int = 0,
    axes: list[int] | None = None,
    axis: int = 1,
) -> View:
    """Reshapes to the shape that ONNX has already inferred from the settings."""
    return net.reshape(x, net.result)


@converts("Transpose")
def transpose(net: Network, x: View, *, perm: list[int] | None = None) -> View:
    return x.transpose(perm or range(x.ndim)[::-1])


@converts("DepthToSpace")
def depth_to_space(net: Network, x: View, *, blocksize: int, mode: str = "DCR") -> View:
    require("mode", mode, "DCR", "CRD")
    (n, channels, *extent), block = x.full_shape, (blocksize, blocksize)
    depth = channels // blocksize**2
    x = net.reshape(x, (n, *block, depth, *extent) if mode == "DCR" else (n, depth, *block, *extent))
    x = x.transpose((0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3))
    return net.reshape(net.lay_out_view(x, (0, 2, 3, 4, 5, 1)), net.result)


@converts("SpaceToDepth")
def space_to_depth(net: Network, x: View, *, blocksize: int, mode: str = "DCR") -> View:
    require("mode", mode, "DCR")
    n, channels, height, width = x.full_shape
    x = net.reshape(x, (n, channels, height // blocksize, blocksize, width // blocksize, blocksize))
    return net.reshape(net.lay_out_view(x.transpose((0, 3, 5, 1, 2, 4)), (0, 4, 5, 1, 2, 3)), net.result)


@converts("Concat")
def concat(net: Network, *parts: Operand, axis: int) -> Operand:
    """Converts Concat. On the batch's axis it only extends what lies outside the batch, and mixes nothing."""
    parts = tuple(part for part in parts if part.size)
    if len(parts) == 1:
        return parts[0]
    values, batch = align(parts)
    axis %= values[0].ndim
    lead = max((value for value in values if isinstance(value, View)), key=lambda view: view.size)
    if any(isinstance(part, np.ndarray) or not part.batch for part in parts):
        lead.check_axes(axis)
    axes = lead.axes(also=[axis])
    op = Concatenate(-1 if axis == axes[-1] else axes.index(axis) + 1)
    return View.of(net.add(op, *(net.lay_out(value, axes) for value in values)), axes, lead.ndim, batch)


@converts("Pad")
def pad(
    net: Network,
    x: View,
    pads: list[int],
    value: float | None = None,
    axes: list[int] | None = None,
    *,
    mode: str = "constant",
) -> View:
    require("mode", mode, "constant", "reflect", "edge", "wrap")
    given = zip(axes or range(x.ndim), pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True)
    pairs = {x.check_axes(axis)[0]: (a, b) for axis, a, b in given if a or b}
    x = slice_view(net, x, {i: range(max(-a, 0), x.shape[i] + min(b, 0)) for i, (a, b) in pairs.items()})
    order = x.axes(also=pairs)
    widths = tuple((max(a, 0), max(b, 0)) for a, b in (pairs.get(axis, (0, 0)) for axis in order))
    if not any(map(any, widths)):
        return x
    spatial = mode == "constant" and not value and widths[-1] == (0, 0)
    return net.apply(Pad(widths[:-1]) if spatial else Move("pad", (widths, mode, value or 0.0)), x, order)


@converts("Tile")
def tile(net: Network, x: View, repeats: list[int]) -> View:
    axes = x.axes(also=[axis for axis, n in enumerate(repeats) if n != 1])
    op = Move("tile", (tuple(repeats[axis] for axis in axes),))
    return x if set(repeats) <= {1} else net.apply(op, x, axes)


@converts("Expand")
def expand(net: Network, x: View, shape: list[int]) -> View:
    x = x.with_rank(len(net.result))
    return tile(net, x, [new // old for new, old in zip(net.result, x.full_shape, strict=True)])


@converts("Trilu")
def triangle(net: Network, x: View, k: int | None = None, *, upper: int = 1) -> View:
    x.check_axes(-2, -1)
    net.reserve(x.shape[-2] * x.shape[-1])
    kept = (np.triu if upper else np.tril)(np.ones(x.shape[-2:]), k or 0)
    return combine(net, Apply("where"), kept, x, np.zeros(()))
