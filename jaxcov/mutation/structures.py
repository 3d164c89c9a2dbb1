"""Finds the layers that a mutant must run. It starts from the original's values before its first change."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcov.backends.cpu.rules import packed
from jaxcov.backends.cpu.shortcuts import Shortcut, find_shortcut
from jaxcov.backends.segments import find_inputs, lower_forward
from jaxcov.binding.bound_model import BoundModel
from jaxcov.graph.graph import Graph, Node
from jaxcov.graph.module import Params
from jaxcov.graph.ops import Op, Weights
from jaxcov.mutation.operators.change import Change
from jaxcov.mutation.operators.weights import kernels

_TAIL = 16  # so many last layers are one stage, since choosing between their variants would cost more
_BLOCK = 4  # layers with a kernel that a residual connection passes by


class Structure(NamedTuple):
    """All that decides a mutant's code. A graph has few structures, however many its mutants are."""

    start: int  # the place of the first layer that is run
    graph: Graph | None = None
    shortcut: Shortcut | None = None


class Placement(NamedTuple):
    """A mutant's structure, and the layers for which it brings weights."""

    structure: Structure
    layers: frozenset[str] = frozenset()


class Branch(NamedTuple):
    """The layers of a structure up to the end of a stage, after which they are the original's again."""

    nodes: tuple[Node, ...]
    stage: int
    setup: tuple[Node, ...]  # what the original works out for a shortcut
    shortcut_weights: dict[str, Weights]  # of a mutant that changes nothing


def _drop_head(graph: Graph) -> Graph:
    nodes = (dataclasses.replace(n, activation="linear") if n is graph.head else n for n in graph.nodes)
    return graph.with_nodes(nodes)


def _find_cuts(graph: Graph) -> list[int]:
    """Returns the places of the layers with a kernel, where all that crosses is an array."""
    last_read = {name: place for place, node in enumerate(graph.nodes) for name in node.inputs}
    heavy, found, blocked = kernels(graph), [0], 0
    for place, node in enumerate(graph.nodes):
        if place > blocked and node.owner in heavy:
            found.append(place)
        if not node.shape:
            blocked = max(blocked, last_read.get(node.name, 0))
    return found


def _find_ends(nodes: Sequence[Node], cuts: Sequence[int]) -> list[int]:
    """Returns where the stages end: at cuts that few values cross, since each that passes is copied."""
    crossing, ends = [len(find_inputs(nodes[cut:])) for cut in cuts], [0]
    for index in range(1, len(cuts)):
        if len(nodes) - ends[-1] > _TAIL and crossing[index] == min(crossing[index : index + _BLOCK]):
            ends.append(cuts[index])
    return [*ends[1:], len(nodes)]


def _count_alike(ours: Sequence[Node], theirs: Sequence[Node]) -> int:
    """Returns how many layers at the front of both are the same."""
    pairs = list(zip(ours, theirs, strict=False))
    return next((place for place, (a, b) in enumerate(pairs) if a != b), len(pairs))


class StagedModel:
    """The lowered original, with the `cuts` at which a mutant may start and the `ends` of its stages."""

    def __init__(self, subject: BoundModel, batch_size: int) -> None:
        self.subject, self.batch_size = subject, batch_size
        self._lower, self.find_branch = functools.cache(self._lower_graph), functools.cache(self._find_branch)
        self._packed: dict[tuple[str, Op], Weights] = {}
        self.nodes, self.cuts = self._lower(None)[0], _find_cuts(subject.graph)
        self.ends = _find_ends(self.nodes, self.cuts)
        self._first_use = {node.owner: place for place, node in reversed(list(enumerate(self.nodes)))}

    def _lower_graph(self, graph: Graph | None) -> tuple[tuple[Node, ...], Params]:
        graph, old = graph or self.subject.graph, self.subject.params
        params: Any = {
            layer: {
                name: old.get(layer, {}).get(name, np.zeros(w.shape, np.float32)) for name, w in own.items()
            }
            for layer, own in graph.weights.items()
        }
        graph = _drop_head(graph) if self.subject.meaning.discrete else graph  # which leaves the logits
        return lower_forward(graph, self.batch_size, params).nodes, params

    def get_params(self, graph: Graph | None) -> Params:
        """Returns the original's weights for that graph, with zeros for those that its mutants bring."""
        return self._lower(graph)[1]

    def pack_original(self, node: Node, graph: Graph | None) -> Weights:
        """Returns the original's weights as the lowered layer takes them, and always the same object."""
        if (key := (node.owner, node.op)) not in self._packed:
            self._packed[key] = packed(node, self.get_params(graph))
        return self._packed[key]

    def place(self, change: Change) -> Placement:
        places = [self._first_use.get(layer, 0) for layer in change.weights]
        if change.graph:
            places.append(_count_alike(self.nodes, self._lower(change.graph)[0]))
        first = min(places, default=0)
        start = max(cut for cut in self.cuts if cut <= first)
        shortcut = (
            None if change.graph else find_shortcut(self.nodes[start:], self.subject.params, change.weights)
        )
        return Placement(Structure(start, change.graph, shortcut), frozenset(change.weights))

    def _find_branch(self, structure: Structure) -> Branch:
        start, graph, shortcut = structure
        whole, params = self._lower(graph)
        setup, nodes = shortcut.rewrite(whole[start:]) if shortcut else ((), whole[start:])
        alike = min(_count_alike(nodes[::-1], self.nodes[::-1]), len(nodes) - 1)
        stage, end = next(
            (stage, end)
            for stage, end in enumerate(self.ends)
            if end > start and len(self.nodes) - end <= alike
        )
        nodes = nodes[: len(nodes) - (len(self.nodes) - end)]
        neutral = shortcut.make_weights(nodes, params, params) if shortcut else {}
        return Branch(tuple(nodes), stage, tuple(setup), neutral)
