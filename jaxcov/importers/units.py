"""Detects a model that scales its own input, so that 8-bit data must not be divided by 255 first."""

import itertools

import numpy as np

from jaxcov.graph.graph import INPUT, Graph, Node
from jaxcov.graph.model import Model
from jaxcov.graph.module import Params
from jaxcov.graph.ops import Constant

_LEVELS = np.array([0, 64, 128], np.float32)


def takes_raw_values(graph: Graph, params: Params) -> bool:
    """Tells whether a model takes token ids, or shrinks or centres grey levels before its first kernel."""

    def prepares(node: Node) -> bool:
        is_alone = not graph.inputs or own.issuperset(node.inputs)
        return is_alone and node.activation == "linear" and "kernel" not in graph.weights.get(node.name, {})

    if graph.vocabulary:
        return True
    constants = [node for node in graph.nodes if isinstance(node.op, Constant) and node.inputs == (INPUT,)]
    own = {INPUT, *(node.name for node in (*graph.reached, *constants))}
    leading = tuple(itertools.takewhile(prepares, (node for node in graph.nodes if node.name in own)))
    if not any(node.op.has_neurons or node.name in graph.weights for node in leading):
        return False
    flat = np.multiply.outer(_LEVELS, np.ones(graph.input_shape, np.float32))
    y = np.asarray(Model(Graph(graph.input_shape, leading), params)(flat)).reshape(len(_LEVELS), -1)
    black, dark, grey = np.median(y, axis=1)
    gain = abs(grey - black) / _LEVELS[2]
    affine = gain > 0 and abs(dark - (black + grey) / 2) < gain
    return bool(affine and y.shape[1] >= flat[0].size / 16 and (gain < 0.05 or abs(grey) < abs(black) / 2))
