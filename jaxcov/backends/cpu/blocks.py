"""Stores the costly values of a transformer's blocks, so that XLA computes each once and with vectors."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import jax

from jaxcov.backends.cpu.tiled import Packed
from jaxcov.graph.activations import activation
from jaxcov.graph.blocks.finding import TransformerBlock
from jaxcov.graph.graph import Graph, Node
from jaxcov.graph.layout import LayoutOp, stored
from jaxcov.graph.ops import Op, Shape, Tensor, Weight, Weights


@jax.custom_vjp
def _softmax(x: Tensor) -> Tensor:
    return stored(jax.nn.softmax(x))


_softmax.defvjp(
    lambda x: (_softmax(x),) * 2, lambda y, slope: (y * (slope - (y * slope).sum(axis=-1, keepdims=True)),)
)


@dataclass(frozen=True)
class Stored(Op):
    """An operation with its activation. XLA would fuse those into each reshape or sum that reads them."""

    op: Op
    activation: str

    def shape(self, *inputs: Shape) -> Shape:
        return self.op.shape(*inputs)

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        return self.op.weights(*inputs)

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        # A gradient keeps one array of each: more would cost more in page faults than computing them again.
        apply = _softmax if self.activation == "softmax" else jax.checkpoint(activation(self.activation))
        return stored(apply(self.op(w, *x)))


def store_blocks(graph: Graph, blocks: Sequence[TransformerBlock]) -> Graph:
    """Returns a lowered graph that stores the feed-forward units and the attention weights of its blocks."""
    within = frozenset().union(*(block.nodes for block in blocks)) - graph.floored
    hidden = {block.hidden for block in blocks}

    def rewrite(node: Node) -> Node:
        is_costly = node.name in hidden or (node.name in within and node.activation == "softmax")
        if not is_costly or isinstance(node.op, Packed | LayoutOp):
            return node
        return dataclasses.replace(node, op=Stored(node.op, node.activation), activation="linear")

    return graph.with_nodes(map(rewrite, graph.nodes)) if blocks else graph
