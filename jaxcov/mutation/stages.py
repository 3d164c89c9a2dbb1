"""A lowered graph cut into stretches, so that a mutant can start where it first differs from the original."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcov.backends.cpu.corrected import Corrected
from jaxcov.backends.cpu.pixel_layout import Pixels
from jaxcov.graph.graph import Graph, Node
from jaxcov.graph.layout import Value
from jaxcov.graph.module import activate, operate
from jaxcov.graph.ops import Shape, Tensor, Weights
from jaxcov.mutation.operators.weights import kernels
from jaxcov.tasks.base import Task

BUNDLE = 16  # mutants in one call of a light kernel
_SHORT = 16  # layers to the end that are one kernel, since several calls would cost more than they do


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Held:
    """A layer's output between two kernels, in the layout that it has."""

    array: Tensor
    shape: Shape = dataclasses.field(metadata={"static": True})
    tile: Shape | None = dataclasses.field(default=None, metadata={"static": True})
    pixels: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, x: Value | Pixels) -> "Held":
        return cls(x.array, x.shape, x.tile, isinstance(x, Pixels))

    def value(self) -> Value | Pixels:
        if self.pixels and self.tile:
            return Pixels.kept(self.array, self.shape, self.tile)
        return Value(self.array, self.shape, self.tile)


@dataclass(frozen=True)
class Stretch:
    """A function of its layers' weights and the values that it takes. Names are numbers, so that equal
    blocks share a kernel. The last stretch of a graph gives the answers, with the batch last."""

    nodes: tuple[Node, ...]
    gives: tuple[str, ...]
    task: Task | None  # if it is the last

    def __call__(
        self, weights: Sequence[Weights], given: Sequence[Held]
    ) -> list[Held] | Float[Array, "outputs b"]:
        values = {str(index): held.value() for index, held in enumerate(given)}
        for node, w in zip(self.nodes, weights, strict=True):
            inputs: Any = [values[name] for name in node.inputs]
            y = (
                node.op.corrected(w, *inputs)
                if isinstance(node.op, Corrected)
                else operate(node.op, w, inputs)
            )
            values[node.name] = activate(node.activation, y)
        if self.task is None:
            return [Held.of(values[name]) for name in self.gives]
        last = values[self.nodes[-1].name]
        flat = last.tiled(None).array.reshape(-1, math.prod(last.shape)).astype(jnp.float32)
        return self.task.scores(flat).T


@dataclass(frozen=True)
class InTurn:
    """The last stretch for the first `count` of some mutants, whose weights are stacked."""

    stretch: Stretch

    def __call__(
        self, weights: Sequence[Weights], given: Sequence[Held], count: int
    ) -> Float[Array, "mutants outputs b"]:
        def one(index: Any) -> Any:
            return self.stretch(
                jax.tree.map(lambda w: lax.dynamic_index_in_dim(w, index, 0, False), weights), given
            )

        blank = jnp.zeros((BUNDLE, *jax.eval_shape(one, 0).shape), jnp.float32)
        return lax.fori_loop(
            0, count, lambda i, done: lax.dynamic_update_index_in_dim(done, one(i), i, 0), blank
        )


class Leg(NamedTuple):
    """A stretch at its place in a graph."""

    stretch: Stretch
    nodes: tuple[Node, ...]
    takes: tuple[str, ...]
    gives: tuple[str, ...]
    passes: tuple[str, ...]  # earlier values that later layers still read


def leg(nodes: Sequence[Node], later: Sequence[Node], task: Task | None) -> Leg:
    own = [node.name for node in nodes]
    takes = tuple(dict.fromkeys(name for node in nodes for name in node.inputs if name not in own))
    made = {node.name for node in later}
    wanted = dict.fromkeys(name for node in later for name in node.inputs if name not in made)
    gives, number = tuple(n for n in own if n in wanted), {n: str(i) for i, n in enumerate([*takes, *own])}
    renamed = tuple(
        Node(number[n.name], n.op, tuple(map(number.__getitem__, n.inputs)), n.shape, n.activation)
        for n in nodes
    )
    stretch = Stretch(renamed, tuple(number[name] for name in gives), None if later else task)
    return Leg(stretch, tuple(nodes), takes, gives, tuple(name for name in wanted if name not in own))


def before_head(graph: Graph, task: Task) -> Graph:
    """A classifier is judged by its logits."""
    head = graph.head if task.discrete else None
    return graph.with_nodes(
        dataclasses.replace(n, activation="linear") if n is head else n for n in graph.nodes
    )


def cuts(graph: Graph) -> list[int]:
    """The places of the layers with a kernel, where all that crosses is an array."""
    last_read = {name: place for place, node in enumerate(graph.nodes) for name in node.inputs}
    heavy, found, blocked = kernels(graph), [0], 0
    for place, node in enumerate(graph.nodes):
        if place > blocked and node.owner in heavy:
            found.append(place)
        if not node.shape:
            blocked = max(blocked, last_read.get(node.name, 0))
    return found


def legs(nodes: Sequence[Node], starts: Sequence[int], task: Task) -> list[Leg]:
    """From the first of `starts` to the end."""
    starts = [start for i, start in enumerate(starts) if i == 0 or len(nodes) - starts[i - 1] > _SHORT]
    spans = zip(starts, [*starts[1:], len(nodes)], strict=True)
    return [leg(nodes[start:stop], nodes[stop:], task) for start, stop in spans]
