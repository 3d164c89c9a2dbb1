"""Chooses the layers that run in the `Pixels` layout, in a pass that takes no gradient by the weights."""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from jaxcov.backends.cpu.pixel_layout import RASTER, keeps_pixels_apart
from jaxcov.backends.cpu.pixels import PixelConv, PixelDepthwise, PixelGlobalPool, PixelPad, PixelPool
from jaxcov.backends.cpu.shifts import MOST_PLACES, Depthwise
from jaxcov.backends.cpu.tiled import TiledConv
from jaxcov.backends.cpu.winograd import TILE, Winograd
from jaxcov.graph.graph import Graph, Node
from jaxcov.graph.layout import tile_counts
from jaxcov.graph.module import Params
from jaxcov.graph.ops import AveragePool, BatchNorm, Conv, GlobalPool, MaxPool, Op, Pad, Shape

_WIDE = 16  # channels that fill a row
_MOSTLY = 0.5
_MOST_GATHERED = 2**21  # rows of one gather's table


def _keeps_zeros(graph: Graph, node: Node, params: Params) -> bool:
    """Tells whether a blank window gives 0 in some channel, after any batch normalisation that follows.

    Winograd's rounding leaks from the rest of a tile into such places, and would wake a dead ReLU.
    """
    level = np.asarray(params[node.owner].get("bias", 0.0))
    readers = [other for other in graph.nodes if node.name in other.inputs]
    if node.activation == "linear" and len(readers) == 1 and isinstance(readers[0].op, BatchNorm):
        w = params[readers[0].owner]
        return bool(np.any((level == w["moving_mean"]) & (w.get("beta", 0.0) == 0)))
    return not level.all()


def _convolution(conv: Conv, shape: Shape, batch: int, exact: bool) -> Op | None:
    settings, output = dataclasses.asdict(conv), conv.shape(shape)
    if conv.groups > 1 or conv.features < _WIDE:
        return None
    tiles = math.prod(tile_counts(output, TILE))
    usual = (conv.size, conv.stride, conv.dilation) == ((3, 3), RASTER, RASTER) and shape[-1] >= _WIDE
    # It pays if the tiles are mostly full, and if enough of them share a kernel of four times the size.
    pays = 16 * tiles < 1.7 * math.prod(output[:-1]) and tiles * batch >= min(32, shape[-1] // 8)
    if usual and pays and not exact:
        return Winograd(**settings)
    gathered = math.prod((*conv.size, *output[:-1], batch))
    return PixelConv(**settings) if gathered <= _MOST_GATHERED else None


def _on_pixels(node: Node, lowered: Op, shape: Shape, batch: int, arriving: bool, exact: bool) -> Op | None:
    """Returns a layer's form for `Pixels`, if any. `arriving` says that its input is in that layout."""
    op = node.op
    if isinstance(lowered, Depthwise):
        return PixelDepthwise(**dataclasses.asdict(op)) if shape[-1] >= _WIDE else None
    if type(op) is Conv:
        sharing = isinstance(lowered, TiledConv) and lowered.tile != RASTER and min(op.size) >= 5
        return None if sharing else _convolution(op, shape, batch, exact)
    if not arriving:
        return None
    if isinstance(op, MaxPool | AveragePool) and math.prod(op.size) <= MOST_PLACES:
        return PixelPool(op.size, op.stride, op.padding, isinstance(op, AveragePool))
    kinds = {Pad: PixelPad, GlobalPool: PixelGlobalPool}
    return kinds[type(op)](**dataclasses.asdict(op)) if type(op) in kinds else None


def forward_only(graph: Graph, lowered: Graph, batch: int, params: Params | None) -> Graph:
    """Returns `lowered` with its layers of many channels in the form that is fastest without a gradient."""
    ops: dict[str, Op] = {}
    on_pixels: set[str] = set()
    for node, general in zip(graph.nodes, lowered.nodes, strict=True):
        shape, arriving = graph.shapes[node.inputs[0]], bool(on_pixels & set(node.inputs))
        exact = params is not None and type(node.op) is Conv and _keeps_zeros(graph, node, params)
        if len(shape) == 3 and (op := _on_pixels(node, general.op, shape, batch, arriving, exact)):
            ops[node.name] = op
        if len(node.shape) == 3 and (node.name in ops or (arriving and keeps_pixels_apart(node.op))):
            on_pixels.add(node.name)
    # A layer that gathers anyway may as well write the tiles that Winograd's layers of that size read.
    tiled = {
        graph.shapes[name][:-1]
        for name, op in ops.items()
        if isinstance(op, Winograd) and op.aligned(graph.shapes[name])
    }
    for name, op in ops.items():
        if isinstance(op, PixelConv) and graph.shapes[name][:-1] in tiled:
            ops[name] = dataclasses.replace(op, tile=TILE)
    return lowered.with_ops(ops)


def _do_most_work(graph: Graph, layers: Iterable[str]) -> bool:
    """Tells whether these convolutions make most of the multiplications of all."""
    work = {
        node.name: math.prod((*node.shape, *node.op.size, graph.shapes[node.inputs[0]][-1])) / node.op.groups
        for node in graph.nodes
        if isinstance(node.op, Conv)
    }
    return sum(map(work.__getitem__, layers)) > _MOSTLY * sum(work.values())


def is_mostly_wide(graph: Graph) -> bool:
    """Tells whether most multiplications are in 3×3 convolutions whose channels fill a vector."""
    wide = (
        node.name
        for node in graph.nodes
        if isinstance(node.op, Conv)
        and node.op.size == (3, 3)
        and min(node.op.features, graph.shapes[node.inputs[0]][-1] // node.op.groups) >= _WIDE
    )
    return _do_most_work(graph, wide)


def for_input_gradients(graph: Graph, lowered: Graph, batch: int, params: Params | None) -> Graph:
    """Applies `forward_only` if most multiplications are in layers whose gradient is as fast."""
    forward = forward_only(graph, lowered, batch, params)
    fast: dict[str, Op] = {
        node.name: dataclasses.replace(node.op, both_ways=True)
        for node in forward.nodes
        if isinstance(node.op, Winograd) and node.op.aligned(graph.shapes[node.inputs[0]])
    }
    return forward.with_ops(fast) if _do_most_work(graph, fast) else lowered
