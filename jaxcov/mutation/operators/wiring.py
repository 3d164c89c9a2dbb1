"""Finds a neuron's outgoing weights, by following its number through the layers that leave channels apart."""

from typing import Any

import numpy as np
from jaxtyping import Int

from jaxcov.graph import ops
from jaxcov.graph.activations import ACROSS_CHANNELS
from jaxcov.graph.graph import Graph, Node
from jaxcov.mutation.operators.change import unwrap_op

Sources = Int[np.ndarray, "..."]  # for each value, the neuron that it comes from, or -1

_BY_CHANNEL = (
    ops.MaxPool
    | ops.AveragePool
    | ops.GlobalPool
    | ops.Pad
    | ops.Resample
    | ops.PRelu
    | ops.LastStep
    | ops.FillPadding
)


def has_own_neurons(op: ops.Op) -> bool:
    return isinstance(op, ops.Dense | ops.Conv)


def _reads_by_row(op: ops.Op) -> bool:
    """Tells whether row i of its kernel holds all the weights of input channel i."""
    return isinstance(op, ops.Dense | ops.Recurrent) or (isinstance(op, ops.Conv) and op.groups == 1)


def _by_channel(sources: Sources) -> Sources | None:
    """Returns the neuron of each channel, or None if the channel alone does not determine it."""
    first = sources[(0,) * (sources.ndim - 1)]
    return first if sources.ndim and (sources == first).all() else None


def _propagate(graph: Graph, node: Node, held: dict[str, Sources]) -> Sources | None:
    op = unwrap_op(node.op)
    given = [held.get(name, np.broadcast_to(-1, graph.shapes[name])) for name in node.inputs]
    first: Any = given[0] if op is not node.op else given[0][None]
    if node.activation in ACROSS_CHANNELS:
        return None
    if type(node.op) is ops.Concatenate:
        return np.concatenate([each[None] for each in given], node.op.axis)[0]
    if held.keys() & node.inputs[1:] or (op.elementwise and len(given) > 1):
        return None  # in a sum, neurons of several layers share their outgoing weights
    if type(op) in (ops.Reshape, ops.Transpose):
        return np.reshape(op({}, first), node.shape)
    if op.elementwise or isinstance(op, ops.PRelu):
        return given[0]
    keeps = isinstance(op, _BY_CHANNEL) and node.shape[-1:] == given[0].shape[-1:]
    return np.broadcast_to(row, node.shape) if keeps and (row := _by_channel(given[0])) is not None else None


def outgoing(graph: Graph, layer: str) -> dict[str, Sources]:
    """Maps each layer that reads this one's neurons to the neuron behind each row of its kernel.

    It is empty if they reach the output in any other way, or if those weights serve other values too.
    """
    place, own = next((i, node) for i, node in enumerate(graph.nodes) if node.name == layer)
    held, readers = {layer: np.broadcast_to(np.arange(own.shape[-1]), own.shape)}, dict[str, Sources]()
    for node in graph.nodes[place + 1 :]:
        if not held.keys() & node.inputs:
            continue
        weighs = _reads_by_row(unwrap_op(node.op)) and not held.keys() & node.inputs[1:]
        sources = _by_channel(held[node.inputs[0]]) if weighs else _propagate(graph, node, held)
        if sources is None:
            return {}
        if weighs:
            readers[node.owner] = sources
        else:
            held[node.name] = sources
    shared = any(
        len({node.inputs for node in graph.nodes if node.owner == name}) > 1 for name in (layer, *readers)
    )
    return {} if shared or graph.nodes[-1].name in held or own.activation in ACROSS_CHANNELS else readers
