"""Decides which layers to rewrite, from their shapes alone."""

import dataclasses
import math
from collections.abc import Sequence

from jaxcov.backends.cpu.blocks import lower_blocks
from jaxcov.backends.cpu.dense import FewRowsDense
from jaxcov.backends.cpu.forward import for_input_gradients, forward_only
from jaxcov.backends.cpu.recurrent import BatchLast
from jaxcov.backends.cpu.shifts import MOST_PLACES, Depthwise
from jaxcov.backends.cpu.tiled import GatherPool, Packed, TiledConv
from jaxcov.backends.cpu.transposed import BothWaysConv
from jaxcov.backends.cpu.volumes import FramewiseConv, FramewiseConvTranspose
from jaxcov.graph.blocks.finding import TransformerBlock
from jaxcov.graph.graph import Graph, Node
from jaxcov.graph.module import Params
from jaxcov.graph.ops import AveragePool, Conv, ConvTranspose, Dense, MaxPool, Op, Recurrent, Shape, Weights

# From this many channels in and out, XLA's own convolution runs near the processor's peak.
_WIDE = 16
_WIDE_STEPS = 256
_VECTOR = 8  # tiled layouts vectorise over the batch, so it must fill a vector
_MOST_GATHERED = 2**20  # rows of one gather's table


def _reader(graph: Graph, node: Node) -> Op | None:
    """Returns the first operation after `node` that is not elementwise, if there is a single one."""
    while len(readers := [other for other in graph.nodes if node.name in other.inputs]) == 1:
        node = readers[0]
        if not node.op.elementwise:
            return node.op
    return None


def _tile(graph: Graph, node: Node, conv: Conv, channels: int) -> Shape:
    pair, reader = (2,) * len(conv.size), _reader(graph, node)
    pooled = isinstance(reader, MaxPool | AveragePool) and reader.size == reader.stride == pair
    # Neighbours share most of their windows if the kernel is large. If it is small, a tile pays only
    # by sparing the pool its gather, and only while the product is cheap.
    overlap = max(conv.stride + conv.dilation) == 1 and min(conv.size) > 1
    large = min(conv.size) >= 5 and (pooled or conv.features < _WIDE)
    return pair if overlap and (large or (pooled and channels <= 4)) else (1,) * len(pair)


def _lowered(graph: Graph, node: Node, batch: int) -> Op:
    op, shape = node.op, graph.shapes[node.inputs[0]]
    if isinstance(op, Conv):
        if op.groups == shape[-1] > 1 and math.prod(op.size) <= MOST_PLACES:
            return Depthwise(**dataclasses.asdict(op))
        gathered = math.prod((*op.span, shape[-1], *node.shape[:-1]))
        narrow = min(shape[-1], op.features) < _WIDE and op.groups == 1
        if narrow and batch >= _VECTOR and gathered <= _MOST_GATHERED:
            return TiledConv(**dataclasses.asdict(op), tile=_tile(graph, node, op, shape[-1]))
        if len(op.size) == 3:
            return FramewiseConv(**dataclasses.asdict(op))
    if isinstance(op, ConvTranspose) and len(op.size) == 3:
        return FramewiseConvTranspose(**dataclasses.asdict(op))
    if isinstance(op, MaxPool | AveragePool) and math.prod(op.size) <= MOST_PLACES:
        average = isinstance(op, AveragePool)
        if not (average and any(map(any, op.padding))):
            return GatherPool(op.size, op.stride, op.padding, average)
    if type(op) is Dense and len(shape) <= 2:
        # A transformer's layers are wide enough to gain on some hundred steps too.
        width, rows = min(shape[-1], op.features), batch * math.prod(shape[:-1])
        if rows < width / 2 or (len(shape) == 2 and width >= _WIDE_STEPS and rows <= 2 * width):
            return FewRowsDense(**dataclasses.asdict(op))
    return op


def _gains_by_turning(op: Op) -> bool:
    return type(op) is Conv and op.groups == max(op.dilation) == 1 < max(op.size + op.stride)


def lower(
    graph: Graph,
    backend: str,
    batch: int,
    *,
    gradients: bool = True,
    params: Params | None = None,
    blocks: Sequence[TransformerBlock] = (),
) -> Graph:
    """Returns an equivalent graph that runs faster on `backend`, for batches of about this size.

    Given its `params`, it keeps exact the zeros that they make, and need have no gradient by them.
    """
    if backend != "cpu":
        return graph
    lowered = graph.with_ops({node.name: _lowered(graph, node, batch) for node in graph.nodes})
    plain = (node for node in graph.nodes if type(node.op) is Recurrent and params is not None)
    lowered = lowered.with_ops(
        {n.name: BatchLast(**dataclasses.asdict(n.op), gradients=gradients) for n in plain}
    )
    if gradients and params is not None:
        lowered = for_input_gradients(graph, lowered, batch, params)
        turned = (node for node in lowered.nodes if _gains_by_turning(node.op))
        lowered = lowered.with_ops({n.name: BothWaysConv(**dataclasses.asdict(n.op)) for n in turned})
    lowered = lowered if gradients else forward_only(graph, lowered, batch, params)
    return lower_blocks(lowered, blocks, gradients=gradients)


def packed(node: Node, params: Params) -> Weights:
    """Returns one layer's weights as `pack` arranges them."""
    w = params.get(node.owner, {})
    return node.op.pack(w) if w and isinstance(node.op, Packed) else w


def pack(graph: Graph, params: Params) -> Params:
    """Arranges the weights of a plain graph for its lowered form `graph`."""
    return {node.name: packed(node, params) for node in graph.nodes if params.get(node.owner)}
