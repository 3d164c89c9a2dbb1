"""Estimates the work of a forward pass, so that batches can be sized without timing anything."""

import math

from jaxcov.graph.graph import Graph, Node
from jaxcov.graph.ops import Recurrent

_PER_ACTIVATION = 32  # storing and reading a number takes about as long as this many multiplications


def _count_multiplications(graph: Graph, node: Node) -> int:
    if hasattr(node.op, "vocabulary"):  # an embedding only looks its weights up
        return 0
    inputs = [graph.shapes[name] for name in node.inputs]
    matrices = [weight.shape for weight in node.op.weights(*inputs).values() if len(weight.shape) > 1]
    uses = inputs[0][0] if isinstance(node.op, Recurrent) else math.prod(node.shape[:-1])
    return uses * sum(map(math.prod, matrices))


def estimate_work(*graphs: Graph) -> int:
    """Returns roughly how many multiplications one input takes in all these graphs, before lowering."""
    return sum(
        _PER_ACTIVATION * graph.activations + sum(_count_multiplications(graph, node) for node in graph.nodes)
        for graph in graphs
    )
