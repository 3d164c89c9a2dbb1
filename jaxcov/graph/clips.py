"""Rewrites a graph of sound, so that it gives each padded row what it would give the sound alone.

An attention mask is not enough for that: wav2vec 2.0 also normalises over time, and pads its convolutions.
"""

from dataclasses import replace
from typing import NamedTuple

from jaxcov.graph.graph import INPUT, Graph, Node
from jaxcov.graph.ops import (
    Activate,
    GlobalPool,
    GroupNorm,
    LayerNorm,
    MaxPool,
    MultiHeadAttention,
    Op,
    Pad,
    Recurrent,
    Reshape,
    Shape,
    Summarise,
    Windowed,
)
from jaxcov.graph.ops.clips import ClipFill, ClipNorm, ClipSteps
from jaxcov.graph.ops.tensor import Apply

STANDARDISED_SOUND = "(standardised)"
EPSILON = 1e-7  # of wav2vec 2.0's processor

_HIDDEN = -1e9
_FILLS = {"mean": None, "sum": 0.0, "max": _HIDDEN, "min": -_HIDDEN}  # which leave a reduction as it was


class _TimeAxis(NamedTuple):
    axis: int  # counting the batch
    steps: ClipSteps


def _find_time_axes(graph: Graph, shorter: Graph) -> dict[str, _TimeAxis]:
    """Finds each layer's last axis that shrinks with the sound, and how many of its steps are real."""
    samples, fewer = max(graph.input_shape), max(shorter.input_shape)
    found = {INPUT: _TimeAxis(1 + graph.input_shape.index(samples), ClipSteps(samples))}
    for node in graph.nodes:
        sizes = list(zip(node.shape, shorter.shapes.get(node.name, ()), strict=False))
        if not (axes := [axis for axis, (ours, theirs) in enumerate(sizes) if ours != theirs]):
            continue
        steps, short = sizes[axes[-1]]
        for source in (found[name].steps for name in node.inputs if name in found):
            more, stride = steps - source.steps, 1
            if isinstance(op := node.op, Windowed) and (axis := axes[-1]) < len(op.size):
                more, stride = sum(op.padding[axis]) - op.span[axis] + op.stride[axis], op.stride[axis]
            own = ClipSteps(steps, source.offset + more * source.stride, source.stride * stride)
            if (fewer + own.offset) // own.stride == short:
                found[node.name] = _TimeAxis(axes[-1] + 1, own)
    return found


def _find_reduction(op: Op, rank: int) -> tuple[str, set[int]]:
    """Returns how an operation reduces an input of that rank, and over which axes."""
    if isinstance(op, GlobalPool):
        return op.reduction, set(range(1, rank))
    if isinstance(op, Summarise):
        return op.how, {axis % (rank + 1) for axis in op.axes}
    if isinstance(op, Apply) and op.function in _FILLS and op.settings:
        axes = op.settings[0] if isinstance(op.settings[0], tuple) else op.settings[:1]
        return op.function, {axis % rank + 1 for axis in axes}
    return "", set()


class _Rewriter:
    """Collects the nodes of the new graph."""

    def __init__(self, graph: Graph, times: dict[str, _TimeAxis]) -> None:
        self.shapes, self.times = dict(graph.shapes), times
        self.nodes: dict[str, Node] = {}

    def insert(self, name: str, op: Op, shape: Shape, *inputs: str) -> str:
        self.nodes.setdefault(name, Node(name, op, inputs, shape, inner=True))
        return name

    def flag(self, layer: str) -> str:
        op = self.times[layer].steps
        return self.insert(f"(steps {op.offset:+}/{op.stride})", op, (op.steps,), INPUT)

    def fill(self, layer: str, value: float | None, source: str | None = None) -> str:
        op, source = ClipFill(self.times[layer].axis, value), layer if source is None else source
        return self.insert(f"{source}(padded by {value})", op, self.shapes[layer], source, self.flag(layer))

    def _hide_input(self, node: Node, first: str) -> Node:
        """Returns the node without what it learns from the padding of `first`, which it reads."""
        op, (own, *others), axis, rank = node.op, node.inputs, self.times[first].axis, len(self.shapes[first])
        how, reduced = _find_reduction(op, rank)
        if axis in reduced:
            return replace(node, inputs=(self.fill(first, _FILLS[how], own),))
        if isinstance(op, Windowed | Pad) and axis < rank and op.padding[axis - 1][1]:
            return replace(node, inputs=(self.fill(first, _HIDDEN if isinstance(op, MaxPool) else 0.0, own),))
        if isinstance(op, LayerNorm) and axis in (axes := tuple(each % (rank + 1) for each in op.axes)):
            return replace(node, op=ClipNorm(axis, axes, op.epsilon), inputs=(own, self.flag(first)))
        if isinstance(op, GroupNorm):
            norm = ClipNorm(axis, (*range(1, rank), rank + 1), op.epsilon, op.groups, op.scale, op.center)
            return replace(node, op=norm, inputs=(own, self.flag(first)))
        if isinstance(op, Recurrent) and not op.masked:
            return replace(node, op=replace(op, masked=True), inputs=(own, self.flag(first), *others))
        if isinstance(op, MultiHeadAttention) and others[1] in self.times:
            keys = self.flag(others[1]), (1, self.times[others[1]].steps.steps)
            flags = self.insert(f"{keys[0]}/keys", Reshape(keys[1]), keys[1], keys[0])
            return replace(node, inputs=(*node.inputs, flags))
        return node

    def add(self, node: Node, sound: str) -> None:
        """Adds a node of the old graph. It reads `sound` in place of the input."""
        first, time = node.inputs[0], self.times.get(node.name)
        node = replace(node, inputs=tuple(name or sound for name in node.inputs))
        node = self._hide_input(node, first) if first in self.times else node
        if time and node.activation == "softmax" and time.axis == len(node.shape):
            scores = node.inputs[0]
            if not isinstance(node.op, Activate):
                scores = f"{node.name}(scores)"
                self.nodes[scores] = replace(node, name=scores, activation="linear", inner=True)
            node = replace(node, op=Activate(), inputs=(self.fill(node.name, _HIDDEN, scores),))
        if time and time.axis == 1 and len(node.shape) > 1 and not node.mask:
            node = replace(node, mask=self.flag(node.name))
        self.nodes[node.name] = node


def isolate_clips(graph: Graph, shorter: Graph | None, *, standardise: bool) -> Graph:
    """Returns the graph with its padding hidden, as far as the same network for a `shorter` sound shows how.

    `standardise` gives each sound a mean of 0 and a variance of 1. The weights stay as they are.
    """
    new, sound = _Rewriter(graph, _find_time_axes(graph, shorter or graph)), INPUT
    if standardise:
        axis = new.times[INPUT].axis
        norm = ClipNorm(axis, (axis,), EPSILON)
        sound = new.insert(STANDARDISED_SOUND, norm, graph.input_shape, INPUT, new.flag(INPUT))
    if shorter is None:
        new.times.clear()
    for node in graph.nodes:
        new.add(node, sound)
    return graph.with_nodes(new.nodes.values())
