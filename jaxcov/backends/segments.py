"""Runs a part of a lowered graph, with each value in the layout that the device's rewrites give it."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcov.backends.compiling import backend
from jaxcov.backends.cpu.corrected import Corrected
from jaxcov.backends.cpu.pixel_layout import Pixels
from jaxcov.backends.cpu.rules import lower
from jaxcov.graph.graph import Graph, Node
from jaxcov.graph.layout import Value
from jaxcov.graph.module import Params, activate, operate
from jaxcov.graph.ops import Shape, Tensor, Weights


def lower_forward(graph: Graph, batch_size: int, params: Params) -> Graph:
    """Returns the graph as the device runs it fastest without gradients."""
    return lower(graph, backend(), batch_size, gradients=False, params=params)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LayerOutput:
    """A layer's output between two segments, as a pytree that knows its layout."""

    array: Tensor
    shape: Shape = dataclasses.field(metadata={"static": True})
    tile: Shape | None = dataclasses.field(default=None, metadata={"static": True})
    pixels: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, x: Value | Pixels) -> "LayerOutput":
        return cls(x.array, x.shape, x.tile, isinstance(x, Pixels))

    @property
    def value(self) -> Value | Pixels:
        if self.pixels and self.tile:
            return Pixels.kept(self.array, self.shape, self.tile)
        return Value(self.array, self.shape, self.tile)

    def arrange_like(self, other: "LayerOutput") -> "LayerOutput":
        """Returns the same numbers in the other's layout."""
        if (self.tile, self.pixels) == (other.tile, other.pixels):
            return self
        if other.pixels and other.tile:
            return self.of(Pixels.of(self.value).retiled(other.tile))
        return self.of(self.value.tiled(other.tile))

    def flatten(self) -> Float[Array, "b values"]:
        return self.value.tiled(None).array.reshape(-1, math.prod(self.shape)).astype(jnp.float32)


Outputs = Mapping[str, LayerOutput]  # by layer


def find_inputs(nodes: Sequence[Node]) -> tuple[str, ...]:
    """Returns the values that these layers read and do not make."""
    made = {node.name for node in nodes}
    return tuple(dict.fromkeys(name for node in nodes for name in node.inputs if name not in made))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(
    nodes: tuple[Node, ...], wanted: tuple[str, ...], weights: Sequence[Weights], given: Sequence[LayerOutput]
) -> list[LayerOutput]:
    values = {str(index): output.value for index, output in enumerate(given)}
    for node, w in zip(nodes, weights, strict=True):
        inputs: Any = [values[name] for name in node.inputs]
        y = node.op.corrected(w, *inputs) if isinstance(node.op, Corrected) else operate(node.op, w, inputs)
        values[node.name] = activate(node.activation, y)
    return [LayerOutput.of(values[name]) for name in wanted]


class Segment(NamedTuple):
    """Consecutive layers, and those of them whose outputs are read later."""

    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]

    @classmethod
    def create(cls, nodes: Sequence[Node], wanted: Collection[str]) -> "Segment":
        return cls(tuple(nodes), tuple(node.name for node in nodes if node.name in wanted))

    def run(self, weights: Sequence[Weights], values: Outputs) -> dict[str, LayerOutput]:
        """Returns its outputs, given the weights of each layer and the values that those read."""
        inputs = find_inputs(self.nodes)
        # With numbers for names, the equal blocks of a network are traced once.
        number = {name: str(i) for i, name in enumerate([*inputs, *(node.name for node in self.nodes)])}
        nodes = tuple(
            Node(number[n.name], n.op, tuple(number[name] for name in n.inputs), n.shape, n.activation)
            for n in self.nodes
        )
        wanted = tuple(number[name] for name in self.outputs)
        results = _run(nodes, wanted, list(weights), [values[name] for name in inputs])
        return dict(zip(self.outputs, results, strict=True))
