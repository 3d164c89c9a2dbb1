"""Computes an answer that reads a few steps, such as [CLS], from those steps alone."""

import dataclasses
from collections import defaultdict

from jaxcov.backends.padding.analysis import is_pointwise
from jaxcov.backends.padding.rules import LEAST_WEIGHTS
from jaxcov.graph.graph import Graph, Node
from jaxcov.graph.ops import Dense, LayerNorm, Slice

_MOST_PICKED = 0.25  # of the steps


def _keeps_steps_apart(graph: Graph, node: Node, steps: int) -> bool:
    op, shapes = node.op, [node.shape, *(graph.shapes[name] for name in node.inputs)]
    by_step = type(op) is Dense or (isinstance(op, LayerNorm) and op.axes in ((-1,), (2,)))
    fits = all(len(shape) == 2 and shape[0] == steps for shape in shapes)
    is_special = node is graph.head or node.name in graph.floored or node is graph.embedding
    return fits and not is_special and (by_step or (is_pointwise(node) and not getattr(op, "settings", ())))


def _find_tail(graph: Graph, picking: Node) -> list[Node]:
    """Returns the nodes whose steps stay apart until `picking` takes some, and which nothing else reads."""
    readers, tail = defaultdict[str, set[str]](set), {picking.name: picking}
    for node in reversed(graph.nodes):
        is_private = readers[node.name] and readers[node.name] <= tail.keys()
        if is_private and _keeps_steps_apart(graph, node, graph.shapes[picking.inputs[0]][0]):
            tail[node.name] = node
        for name in node.inputs:
            readers[name].add(node.name)
    return list(tail.values())[:0:-1]


def _narrow(graph: Graph, picking: Node, op: Slice) -> list[Node]:
    """Returns the nodes that replace `picking`: copies of its tail on the steps that it takes, and itself."""
    tail = _find_tail(graph, picking)
    if not any(type(node.op) is Dense and graph.weight_count(node.owner) >= LEAST_WEIGHTS for node in tail):
        return [picking]
    copies: dict[str, Node] = {}

    def copy(name: str, node: Node) -> str:
        shape, new_name = (picking.shape[0], graph.shapes[name][1]), f"{name} (for {picking.name})"
        return copies.setdefault(name, dataclasses.replace(node, name=new_name, shape=shape, inner=True)).name

    for node in tail:
        inputs = tuple(copy(name, Node(name, Slice(op.ranges[:1]), (name,), ())) for name in node.inputs)
        copy(node.name, dataclasses.replace(node, inputs=inputs, mask=None, tied=node.owner))
    channels = Slice(((None, None, None), *op.ranges[1:]))
    return [*copies.values(), dataclasses.replace(picking, op=channels, inputs=(copies[tail[-1].name].name,))]


def narrow_to_picked_steps(graph: Graph) -> Graph:
    """Returns a graph in which the layers before a slice of a few steps have copies that compute only those.

    The layers themselves stay for their neurons, and XLA drops them from a kernel that reads none.
    """

    def rewrite(node: Node) -> list[Node]:
        shape = graph.shapes[node.inputs[0]]
        if isinstance(node.op, Slice) and len(shape) == 2 and node.shape[0] <= _MOST_PICKED * shape[0]:
            return _narrow(graph, node, node.op)
        return [node]

    nodes = [each for node in graph.nodes for each in rewrite(node)]
    return graph.with_nodes(nodes) if len(nodes) > len(graph.nodes) else graph
