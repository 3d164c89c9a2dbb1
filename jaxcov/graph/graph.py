"""The graph into which every model is imported: a list of named layers in the order in which they run."""

import dataclasses
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jaxcov.core.errors import InputError
from jaxcov.core.inputs import Input
from jaxcov.graph.activations import HEADS
from jaxcov.graph.activations import activation as parse_activation
from jaxcov.graph.host_call import HostCall
from jaxcov.graph.ops import (
    Constant,
    Dropout,
    Embedding,
    Mask,
    OneHot,
    Op,
    Recurrent,
    Reshape,
    Shape,
    Slice,
    Transpose,
    Weight,
    Windowed,
)

INPUT = ""  # how a node names the input that a search varies; no layer can have this name
MAX_LAYERS = 10_000
MAX_WEIGHTS = 2**31
MAX_ACTIVATIONS = 2**31  # for one input


def source_name(name: str) -> str:
    """Returns the name by which nodes read a model input other than `INPUT`."""
    return f"<{name}>"


class MisfitError(InputError):
    """The network cannot take an input of the shape tried. It may take another."""


@dataclass(frozen=True)
class Node:
    """One layer of a graph, which computes `activation(op(*inputs))`."""

    name: str
    op: Op
    inputs: tuple[str, ...]
    shape: Shape
    activation: str = "linear"
    inner: bool = False  # a step within or between the user's layers, which has no neurons
    mask: str | None = None  # the node that flags the steps of this one that are not padding
    tied: str | None = None  # the node whose weights it shares

    @property
    def owner(self) -> str:
        """The name under which the node's weights are stored."""
        return self.tied or self.name


@dataclass(frozen=True)
class Graph:
    """A network's structure without its weights. Its output is that of the last node.

    Its nodes read `INPUT` and, if the model has several `inputs`, the others under their `source_name`.
    """

    input_shape: Shape
    nodes: tuple[Node, ...]
    channels_first: bool = False  # the source framework takes (channels, height, width)
    logits_at: str | None = None  # the head, if it is not the closing activation
    floored: frozenset[str] = frozenset()  # softmaxes whose logarithms are taken, so they must not reach 0
    inputs: tuple[Input, ...] = ()  # all of the model's, in its order, if it has several
    varied: str = ""  # the name of the one among them that is `INPUT`

    @cached_property
    def further(self) -> dict[str, Input]:
        """The inputs other than `INPUT`, by name."""
        return {each.name: each for each in self.inputs if each.name != self.varied}

    @cached_property
    def sources(self) -> dict[str, Shape]:
        """The shapes of all inputs, under the names by which nodes read them."""
        others = {source_name(name): each.graph_shape for name, each in self.further.items()}
        return {INPUT: self.input_shape} | others

    def with_varied_input(self, name: str) -> "Graph":
        """Returns the same network with the input of that name as `INPUT`."""
        if name not in self.further:
            return self
        chosen, names = self.further[name], {INPUT: source_name(self.varied), source_name(name): INPUT}

        def rewire(node: Node) -> Node:
            if isinstance(node.op, Constant) and node.inputs[0] in self.sources:  # which only gives its size
                return dataclasses.replace(node, inputs=(INPUT,))
            return dataclasses.replace(node, inputs=tuple(names.get(each, each) for each in node.inputs))

        return dataclasses.replace(
            self.with_nodes(map(rewire, self.nodes)),
            input_shape=chosen.graph_shape,
            channels_first=chosen.channels_first,
            varied=name,
        )

    @cached_property
    def reached(self) -> tuple[Node, ...]:
        """The nodes that depend on `INPUT`."""
        if not self.inputs:
            return self.nodes
        names = {INPUT}
        for node in self.nodes:
            if names.intersection(node.inputs) and not isinstance(node.op, Constant):
                names.add(node.name)
        return tuple(node for node in self.nodes if node.name in names)

    def looks_up(self, source: str) -> bool:
        """Tells whether an input is only reshaped and used as indices, so that it can stay in integers."""
        names = {source}
        for node in self.nodes:
            if names.isdisjoint(node.inputs) or isinstance(node.op, Embedding | OneHot | Mask | Constant):
                continue
            if not isinstance(node.op, Reshape | Transpose | Slice) or node.activation != "linear":
                return False
            names.add(node.name)
        return self.nodes[-1].name not in names

    @property
    def source_shape(self) -> Shape:
        """The input's shape in the source framework."""
        return (self.input_shape[-1], *self.input_shape[:-1]) if self.channels_first else self.input_shape

    @property
    def source_sizes(self) -> Shape | tuple[Input, ...]:
        """What an importer needs to build this graph again: the `source_shape`, or its several inputs."""
        return tuple(each._replace(channels_first=False) for each in self.inputs) or self.source_shape

    @cached_property
    def embedding(self) -> Node | None:
        """The layer that looks the input up in a table, if the input holds token ids."""
        tokens = {INPUT}
        for node in self.nodes:
            if node.inputs[0] in tokens and hasattr(node.op, "vocabulary"):
                return node
            if node.inputs[0] in tokens and isinstance(node.op, Reshape | Transpose):
                tokens.add(node.name)
        return None

    @property
    def host_call(self) -> HostCall | None:
        """The one operation of a black box."""
        return op if isinstance(op := self.nodes[-1].op, HostCall) else None

    @property
    def vocabulary(self) -> int | None:
        """The size of the vocabulary, if the input holds token ids."""
        return getattr(self.embedding and self.embedding.op, "vocabulary", None)

    @cached_property
    def recurrent(self) -> dict[str, Node]:
        """One node for each direction of each recurrent layer, though others may expose its states."""
        runs: dict[Any, Node] = {}
        for node in self.nodes:
            if isinstance(node.op, Recurrent):
                runs.setdefault((node.owner, node.inputs, node.op.reverse), node)
        return {node.name: node for node in runs.values()}

    @cached_property
    def stepwise(self) -> frozenset[str]:
        """The layers whose first axis is the input's time steps, from the input or its embedding on."""
        first = self.embedding.name if self.embedding else INPUT
        return self.in_step_with(first) if self.shapes[first][:1] == self.input_shape[:1] else frozenset()

    def in_step_with(self, first: str) -> frozenset[str]:
        """Returns the layer `first` and the layers after it that keep its time axis."""
        found, steps = {first}, self.shapes[first][:1]
        for node in self.nodes:
            keeps = (
                len(node.shape) > 1 and node.shape[:1] == steps and not isinstance(node.op, Slice | Transpose)
            )
            if keeps and found.intersection(node.inputs):
                found.add(node.name)
        return frozenset(found)

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return self.sources | {node.name: node.shape for node in self.nodes}

    @cached_property
    def weights(self) -> dict[str, dict[str, Weight]]:
        """The weights that each layer needs, for the layers that have any."""
        every = {
            node.name: node.op.weights(*map(self.shapes.__getitem__, node.inputs))
            for node in self.nodes
            if not node.tied
        }
        return {name: weights for name, weights in every.items() if weights}

    @cached_property
    def head(self) -> Node | None:
        """The final softmax or similar activation, whose input is the logits."""
        by_name = {node.name: node for node in self.nodes}
        if self.logits_at:
            return by_name[self.logits_at]
        node = self.nodes[-1]
        while isinstance(node.op, Reshape | Dropout) and node.inputs[0] in by_name:
            node = by_name[node.inputs[0]]
        return node if node.activation in HEADS else None

    @property
    def outputs(self) -> int:
        return math.prod(self.nodes[-1].shape)

    @property
    def activations(self) -> int:
        """The number of values that one input produces in all layers together."""
        return sum(map(math.prod, self.shapes.values()))

    @property
    def size(self) -> int:
        """The number of weights."""
        return sum(map(self.weight_count, self.weights))

    def weight_count(self, layer: str) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights.get(layer, {}).values())

    def neurons(self, layers: str | None = None, exclude_layers: str | None = None) -> dict[str, int]:
        """Returns the layers that count for coverage, each with its number of neurons (channels).

        By default reshapes, padding and dropout are left out, as are layers that hold a single number,
        which cannot be scaled. Both arguments are regular expressions searched in layer names.
        """
        try:
            keep, drop = re.compile(layers or ""), re.compile(exclude_layers or "(?!)")
        except re.error as error:
            raise InputError(f"{error.pattern!r} is not a regular expression: {error}") from None
        counted = {
            node.name: node.shape[-1]
            for node in self.nodes
            if not node.inner
            and (keep.search(node.name) if layers else node.op.has_neurons and math.prod(node.shape) > 1)
            and not drop.search(node.name)
        }
        if not counted and (layers or exclude_layers):
            names = ", ".join(node.name for node in self.nodes if not node.inner)
            raise InputError(f"--layers and --exclude_layers leave no layer of: {names}")
        return counted

    def with_nodes(self, nodes: Iterable[Node]) -> "Graph":
        return dataclasses.replace(self, nodes=tuple(nodes))

    def with_ops(self, ops: dict[str, Op]) -> "Graph":
        """Returns the graph with the operations of some nodes replaced by equivalent ones."""
        return self.with_nodes(dataclasses.replace(n, op=ops.get(n.name, n.op)) for n in self.nodes)


class GraphBuilder:
    """Builds a graph layer by layer, and checks each layer as it is added."""

    def __init__(self, input_shape: Shape, inputs: Sequence[Input] = (), varied: str = "") -> None:
        """Starts an empty graph. `input_shape` is that of the input `varied`, by default the first."""
        self.inputs = tuple(inputs) if len(inputs) > 1 else ()
        self.varied = varied or self.inputs[0].name if self.inputs else ""
        if not input_shape or not all(isinstance(n, int) and n > 0 for n in input_shape):
            raise InputError(f"the input needs a fixed size on every axis but the batch, got {input_shape}")
        self.shapes: dict[str, Shape] = {INPUT: tuple(input_shape)}
        for each in self.inputs:
            if not all(isinstance(n, int) and n > 0 for n in each.graph_shape):
                raise InputError(f"the input {each.name!r} needs a fixed size, got {each.shape}")
            self.shapes[self.source(each.name)] = each.graph_shape
        self.nodes: list[Node] = []
        self.last = INPUT

    def source(self, name: str) -> str:
        """Returns the name by which nodes read that input of the model."""
        return source_name(name) if self.inputs and name != self.varied else INPUT

    def add(
        self, name: str, op: Op, *inputs: str, activation: str = "linear", same: bool = False, **marks: Any
    ) -> str:
        """Appends a layer fed by `inputs`, or by the layer before. `same` pads a window as Keras does.

        `marks` are a node's `inner`, `mask` and `tied`.
        """
        inputs = inputs or (self.last,)
        if len(self.nodes) >= MAX_LAYERS:
            raise InputError(f"the model has more than {MAX_LAYERS:,} layers")
        try:
            if name in self.shapes:
                raise InputError("the name is used twice")
            parse_activation(activation)
            if missing := [source for source in inputs if source not in self.shapes]:
                raise InputError(f"it reads {missing[0]!r}, which no earlier layer gives")
            shapes = [self.shapes[source] for source in inputs]
            if same and isinstance(op, Windowed):
                op = op.pad_same(shapes[0])
            shape = op.shape(*shapes)
            if min(shape, default=1) < 1:
                raise InputError(f"an input of shape {shapes[0]} is too small for it")
        except (ValueError, TypeError, IndexError, ZeroDivisionError) as error:
            raise MisfitError(f"layer {name!r}: {error}") from None
        self.shapes[name] = shape
        self.nodes.append(Node(name, op, inputs, shape, activation, **marks))
        self.last = name
        return name

    def graph(self, *, channels_first: bool = False) -> Graph:
        if not self.nodes:
            raise InputError("the model has no layers")
        graph = Graph(
            self.shapes[INPUT], tuple(self.nodes), channels_first, inputs=self.inputs, varied=self.varied
        )
        if graph.size > MAX_WEIGHTS:
            raise InputError(f"the model has more than {MAX_WEIGHTS:,} weights")
        if graph.activations > MAX_ACTIVATIONS:
            raise InputError(f"the model makes more than {MAX_ACTIVATIONS:,} numbers from one input")
        return graph
