"""Which layers to rewrite, decided from their shapes alone."""

import dataclasses

from jaxcov.models.graph import Graph
from jaxcov.models.lowering.tiled import Lowered, TiledConv, TiledMaxPool
from jaxcov.models.module import Params
from jaxcov.models.ops import Conv, MaxPool, Op, Shape


def _gathered(conv: Conv, shape: Shape) -> TiledConv | None:
    return TiledConv(**dataclasses.asdict(conv), tile=(2, 2))


def lower(graph: Graph, backend: str) -> Graph:
    """An equivalent graph that runs faster on `backend`."""
    if backend != "cpu":
        return graph
    ops: dict[str, Op] = {}
    for node in graph.nodes:
        shape = graph.shapes[node.inputs[0]]
        if isinstance(node.op, Conv) and (conv := _gathered(node.op, shape)):
            ops[node.name] = conv
        elif isinstance(node.op, MaxPool):
            ops[node.name] = TiledMaxPool(**dataclasses.asdict(node.op))
    return graph.with_ops(ops)


def pack(graph: Graph, params: Params) -> Params:
    """The weights of a plain graph, arranged for its lowered form `graph`."""
    lowered = {node.name: node.op for node in graph.nodes if isinstance(node.op, Lowered)}
    return {name: lowered[name].pack(w) if name in lowered else w for name, w in params.items()}
