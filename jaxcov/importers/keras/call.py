"""One call of a Keras layer, and the means by which it adds its nodes to the graph."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.graph import ops
from jaxcov.graph.activations import ACROSS_CHANNELS
from jaxcov.graph.graph import GraphBuilder
from jaxcov.importers.keras.architecture import Layer, leaves
from jaxcov.importers.keras.container import Arrays
from jaxcov.importers.keras.settings import LayerConfig
from jaxcov.importers.keras.supplied import SuppliedLayer

# These treat all axes before the last alike, so they need no loop over steps.
_ANY_RANK = ops.Activate | ops.BatchNorm | ops.Dense | ops.Dropout | ops.Embedding | ops.Merge | ops.Rescale


@dataclass
class KerasTensor:
    """A Keras tensor: the node that gives it, and what Keras knows about it."""

    node: str
    mask: "KerasTensor | None" = None  # the one that Keras attaches to it
    moved: bool = False  # Keras has its channels first, and the node has them last
    flags: bool = False  # it is worked out from truth values alone, and so has no neurons
    is_bool: bool = False  # Keras holds it as truth values, which are 0 and 1 here


class Part(NamedTuple):
    """The arrays of a layer that one node takes."""

    node: str
    names: tuple[str, ...]
    convert: Callable[[Arrays], Arrays]


@dataclass
class GraphDraft:
    """A graph that is being built, with a record of where each node's weights will come from."""

    net: GraphBuilder
    stored: Mapping[Layer, Arrays]  # the file's, for layers whose settings do not tell what weights they have
    parts: dict[Layer, dict[str, Part]] = field(default_factory=dict)  # in the order of the layer's arrays
    given: dict[str, Arrays] = field(default_factory=dict)  # weights that the configuration states
    uses: Counter[str] = field(default_factory=Counter)

    def unique(self, name: str) -> str:
        self.uses[name] += 1
        return name if self.uses[name] == 1 else f"{name}#{self.uses[name]}"


@dataclass
class KerasCall:
    """One call of a Keras layer, through which the layer's converter adds nodes to the graph.

    Shapes and axes here are those that the layer sees, without the steps of a TimeDistributed.
    """

    draft: GraphDraft
    layer: Layer
    name: str
    args: list[Any]
    options: dict[str, Any]
    steps: int = 0  # how many TimeDistributed layers it lies in
    padding: KerasTensor | None = None  # the mask of their steps

    @property
    def inputs(self) -> list[KerasTensor]:
        return leaves(self.args or [self.options.get("inputs"), self.options.get("sequences")], KerasTensor)

    @property
    def mask(self) -> KerasTensor | None:
        """The mask of the first input, unless the call names another."""
        return next(iter(leaves(self.options.get("mask"), KerasTensor)), self.inputs[0].mask)

    def input(self, *, moved: bool = False) -> KerasTensor:
        return self.lay_out(self.inputs[0], moved=moved)

    def shape(self, x: KerasTensor) -> ops.Shape:
        return self.draft.net.shapes[x.node][self.steps :]

    def axis(self, x: KerasTensor, axis: int) -> int:
        """Returns an axis as a positive number, counted from the batch. The batch axis is refused."""
        rank = len(self.shape(x)) + 1
        if not 0 < abs(axis) < rank:
            raise InputError(f"axis={axis} is not supported on inputs of shape {self.shape(x)}")
        return axis % rank

    def lay_out(self, x: KerasTensor, *, moved: bool = False) -> KerasTensor:
        """Returns `x` with its axes in Keras's order or, if `moved`, with its first axis last."""
        if x.moved == moved or (rank := len(self.shape(x))) < 2:
            return x
        order = tuple(np.roll(range(rank), -1 if moved else 1).tolist())
        return dataclasses.replace(self.add(ops.Transpose(order), x, inner="axes"), mask=x.mask, moved=moved)

    def constant(self, value: Any, like: KerasTensor) -> KerasTensor:
        """Adds a constant node with as many axes as `like`."""
        array = np.array(value, np.float32, ndmin=len(self.shape(like)) + 1)
        if array.ndim > len(self.shape(like)) + 1 or len(array) > 1:
            raise InputError(f"a constant of shape {array.shape} reaches into the batch axis")
        return self.add(ops.Constant(array.shape[1:]), like, inner="constant", given={"value": array[0]})

    def add(
        self,
        op: ops.Op,
        *inputs: KerasTensor,
        inner: str = "",
        activation: str = "linear",
        mask: KerasTensor | None = None,
        same: bool = False,
        given: Arrays | None = None,
        part: str | None = None,
        spare: tuple[str, ...] = (),
        convert: Callable[[Arrays], Arrays] = dict,
    ) -> KerasTensor:
        """Adds the layer's own node or, under the label `inner`, a step towards it.

        The node's weights are `given`, or are the layer's next arrays and `spare` more, put through
        `convert`. Nodes of one layer share them if they have the same `part`, which is `inner` by default.
        """
        net, moved = self.draft.net, inputs[0].moved
        if moved and activation in ACROSS_CHANNELS:
            raise InputError(f"{activation} over the last axis of channels-first data is not supported")
        if same and isinstance(op, ops.Windowed):
            op = op.pad_same(self.shape(inputs[0]))
        for _ in range(0 if isinstance(op, _ANY_RANK | SuppliedLayer) else self.steps):
            op = ops.EachStep.of(op)
        name = self.draft.unique(f"{self.name}:{inner}") if inner else self.name
        sources = [x.node for x in inputs]
        net.add(name, op, *sources, activation=activation, inner=bool(inner))
        shape, marks = net.shapes[name], dict[str, Any]()
        if given:
            self.draft.given[name] = given
        elif weights := op.weights(*map(net.shapes.__getitem__, sources)):
            parts, new = self.draft.parts.setdefault(self.layer, {}), Part(name, (*weights, *spare), convert)
            if (first := parts.setdefault(inner if part is None else part, new)) is not new:
                marks["tied"] = first.node
        if (real := mask or self.padding) and (steps := net.shapes[real.node]) == shape[:-1][: len(steps)]:
            marks["mask"] = real.node
        net.nodes[-1] = dataclasses.replace(net.nodes[-1], **marks)
        return KerasTensor(name, mask, moved and len(shape) - self.steps > 1)


AddNodes = Callable[[KerasCall], KerasTensor | list[KerasTensor]]
# It reads a layer's settings, which needs no shapes, so that all refusals can be made at once.
Converter = Callable[[LayerConfig], AddNodes]
