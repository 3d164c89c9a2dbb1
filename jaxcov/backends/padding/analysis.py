"""Follows the values that skipped steps would spoil through a graph, to show that nothing reads them."""

import math
from collections.abc import Collection

import numpy as np

from jaxcov.graph.activations import ACROSS_CHANNELS
from jaxcov.graph.graph import Graph, Node
from jaxcov.graph.module import Params
from jaxcov.graph.ops import (
    Activate,
    Concatenate,
    Dense,
    Dropout,
    LayerNorm,
    Merge,
    Reshape,
    Slice,
    Transpose,
)
from jaxcov.graph.ops.arithmetic import Formula
from jaxcov.graph.ops.norm import UnitLength
from jaxcov.graph.ops.tensor import Apply, Constant

Axes = frozenset[int]  # counted back from the last, which is -1, as broadcasting counts them

STEPS, SCORES = frozenset({-2}), frozenset({-2, -1})
_NONE: Axes = frozenset()
_NOT_POINTWISE = ("matmul", "cumsum", "flip", "sum", "mean", "max", "min", "prod", "argmax", "argmin")


class StepsAreReadError(Exception):
    """An operation may carry a skipped step's value to another step."""


def _require(condition: object) -> None:
    if not condition:
        raise StepsAreReadError


def _function(node: Node) -> str:
    return node.op.function if isinstance(node.op, Apply) else ""


def is_pointwise(node: Node) -> bool:
    if not isinstance(op := node.op, Apply):
        return op.elementwise or isinstance(op, Formula)
    plain = not op.settings and op.function not in (*_NOT_POINTWISE, "logsumexp")
    return plain or op.function in ("raise", "broadcast_to")


class SpoiledSteps:
    """Finds what is wrong if the `skipping` dense layers compute only the needed steps.

    A value can be wrong only if its index on one of its node's `axes` is a step that is not needed. The
    search raises `StepsAreReadError` unless it can tell from the masks which steps the other values need.
    """

    def __init__(
        self, graph: Graph, params: Params, skipping: Collection[str], live: Collection[str]
    ) -> None:
        self._graph, self._params = graph, params
        self._nodes = {node.name: node for node in graph.nodes}
        self.axes: dict[str, Axes] = dict.fromkeys(graph.shapes, _NONE)
        self.later: set[str] = set()  # the nodes that depend on a skipping one
        self.picked: set[int] = set()  # the steps that slices take
        self.places: list[str] = []  # the nodes that hold the numbers of steps that are taken,
        self.flags: list[str] = []  # and those that weigh the steps of a sum
        self.maskings: list[Node] = []  # the nodes that hide scores from a softmax
        self._shares: set[str] = set()  # those that are 0 for the keys that a masking hides
        for node in (node for node in graph.nodes if node.name in live):
            if node.name in skipping or not self.later.isdisjoint(node.inputs):
                self.later.add(node.name)
            axes = self._follow(node) if any(self.axes[name] for name in node.inputs) else _NONE
            if -1 in axes and node.activation in ACROSS_CHANNELS:
                axes = self._follow_softmax(node, axes)
            self.axes[node.name] = axes | STEPS if node.name in skipping else axes

    def _follow(self, node: Node) -> Axes:
        op, rank = node.op, len(self._graph.shapes[node.inputs[0]])
        axes = _NONE.union(*(self.axes[name] for name in node.inputs))
        if isinstance(op, Constant):  # which reads only the size of the batch
            return _NONE
        if is_pointwise(node):
            self._keep_shares(node)
            return axes
        if type(op) is Reshape:
            return frozenset(self._follow_reshape(node, axis) for axis in axes)
        if isinstance(op, Transpose):
            return frozenset(op.axes.index(axis % rank) - rank for axis in axes)
        if isinstance(op, Slice):
            return frozenset(axis for axis in axes if self._follow_slice(node, op, axis))
        if isinstance(op, Apply):
            return self._follow_function(node, op, axes)
        # These count the batch among their axes.
        if isinstance(op, LayerNorm | UnitLength | Concatenate):
            mixed = (op.axis,) if isinstance(op, Concatenate) else op.axes
            _require(axes.isdisjoint(axis % (rank + 1) - rank - 1 for axis in mixed))
        else:
            _require(isinstance(op, Dense) and -1 not in axes)
        return axes

    def _follow_reshape(self, node: Node, axis: int) -> int:
        old, new = self._graph.shapes[node.inputs[0]], node.shape
        after, size = math.prod(old[axis:]), old[axis]
        places = [i for i in range(-len(new), 0) if (math.prod(new[i:]), new[i]) == (after, size)]
        _require(places)
        return places[0]

    def _follow_slice(self, node: Node, op: Slice, axis: int) -> bool:
        """Tells whether an axis keeps all its steps. Otherwise those that are left are needed."""
        shape = self._graph.shapes[node.inputs[0]]
        steps, ranges = range(shape[axis]), op.ranges[axis % len(shape) :]
        taken = steps[slice(*ranges[0])] if ranges else steps
        self.picked.update(() if taken == steps else taken)
        return taken == steps

    def _follow_function(self, node: Node, op: Apply, axes: Axes) -> Axes:
        first, rank = self._nodes.get(node.inputs[0]), len(self._graph.shapes[node.inputs[0]])
        if op.function == "matmul":
            left, right = (self.axes[name] for name in node.inputs)
            _require(min(len(self._graph.shapes[name]) for name in node.inputs) > 1)
            _require(-1 not in left and (-2 not in right or node.inputs[0] in self._shares))
            return left | (right - STEPS)
        if op.function in ("take", "take_along"):
            axis, at = op.settings[0] % rank - rank, node.inputs[1]
            _require(at not in self.later and (len(node.shape) == rank or axes == {axis}))
            self.places += [at] if axis in axes else []
            return axes - {axis}
        _require(op.function in ("sum", "mean", "max", "min") and op.settings)
        if axes.isdisjoint(np.atleast_1d(op.settings[0]) % rank - rank):
            return axes
        # A sum over the steps, such as a sentence's embedding, reads those that its mask weighs.
        _require(first and first.op == Merge("multiply") and first.activation == "linear")
        assert first
        flags = [name for name in first.inputs if name not in self.later]
        _require(flags and axes == {-rank} and self._graph.shapes[flags[0]][0] == first.shape[0])
        self.flags.append(flags[0])
        return _NONE

    def _follow_softmax(self, node: Node, axes: Axes) -> Axes:
        masking = self._nodes[node.inputs[0]]
        _require(node.activation == "softmax" and isinstance(node.op, Activate))
        _require(axes == SCORES and masking.activation == "linear")
        scores = [name for name in masking.inputs if name in self.later]
        adds = masking.op == Merge("add") or (
            masking.op == Merge("subtract") and scores[0] == masking.inputs[0]
        )
        chooses = _function(masking) == "where" and masking.inputs[0] not in scores
        _require(len(scores) == 1 and (adds or chooses))
        self.maskings.append(masking)
        self._shares.add(node.name)
        return STEPS

    def _keep_shares(self, node: Node) -> None:
        """Follows a softmax through dropout, and through the step that sets a blind query's NaNs to 0."""
        if node.activation != "linear" or node.inputs[-1] not in self._shares:
            return
        other = self._nodes.get(node.inputs[1]) if _function(node) == "where" else None
        is_zero = other and isinstance(other.op, Constant) and not self._params[other.owner]["value"].any()
        if is_zero or isinstance(node.op, Dropout):
            self._shares.add(node.name)
