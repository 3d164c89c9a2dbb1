"""Which kernels run a mutant. It starts from the original's values before its first changed layer."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcov.backends import mesh
from jaxcov.backends.compiling import backend
from jaxcov.backends.cpu.rules import lower, packed
from jaxcov.binding.bound_model import BoundModel
from jaxcov.graph.graph import Graph, Node
from jaxcov.graph.module import Params
from jaxcov.graph.ops import Weights
from jaxcov.mutation import stages
from jaxcov.mutation.operators.change import Change
from jaxcov.mutation.shortcuts import Shortcut, shortcut
from jaxcov.mutation.stages import BUNDLE, InTurn, Leg

_LIGHT = 2**20  # bytes of weights, below which the call of a kernel is a good part of its time


class Route(NamedTuple):
    """A graph has few of these, however many its mutants are."""

    start: int  # the place of the first layer that is run
    graph: Graph | None = None
    shortcut: Shortcut | None = None


class Step(NamedTuple):
    leg: Leg
    kernel: Any
    weights: list[Weights]  # for each of its layers
    more: tuple[int, ...] = ()  # how many mutants those weights hold, if they are stacked


class Way(NamedTuple):
    """A route with the original's weights."""

    before: list[Step]  # what the original works out for a shortcut
    legs: list[Leg]
    weights: dict[str, Weights]  # by layer
    most: int  # mutants in one call


def _kernel(stretch: Callable[..., Any]) -> Any:
    """All devices have the same weights, and each its own rows."""
    return mesh.across(stretch, (0, 2))


def _bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


class Router:
    def __init__(self, subject: BoundModel, lanes: int) -> None:
        self.subject, self.lanes, self.cuts = subject, lanes, stages.cuts(subject.graph)
        self._lowered = functools.cache(self._lower)
        self.way, self.onwards = functools.cache(self._way), functools.cache(self._onwards)
        self._nodes: Sequence[Node] = self._lowered(None)[0]
        self._first_use = {node.owner: place for place, node in reversed(list(enumerate(self._nodes)))}
        self._shared: dict[Any, Weights] = {}

    def _lower(self, graph: Graph | None) -> tuple[Sequence[Node], Params]:
        """With the original's weights, and zeros for those that each such mutant brings along."""
        graph, old = graph or self.subject.graph, self.subject.params
        params: Any = {
            layer: {
                name: old.get(layer, {}).get(name, np.zeros(w.shape, np.float32)) for name, w in own.items()
            }
            for layer, own in graph.weights.items()
        }
        graph = stages.before_head(graph, self.subject.meaning)
        return lower(graph, backend(), self.lanes, gradients=False, params=params).nodes, params

    def params(self, graph: Graph | None) -> Params:
        return self._lowered(graph)[1]

    def route(self, change: Change) -> Route:
        places = [self._first_use.get(layer, 0) for layer in change.weights]
        if change.graph:
            pairs = zip(self._nodes, self._lowered(change.graph)[0], strict=False)
            places.append(next((place for place, (a, b) in enumerate(pairs) if a != b), 0))
        start = max(cut for cut in self.cuts if cut <= min(places, default=0))
        if change.graph or backend() != "cpu":
            return Route(start, change.graph)
        return Route(start, None, shortcut(self._nodes[start:], self.subject.params, change.weights))

    def _original(self, node: Node, params: Params) -> Weights:
        """Packed and put on the device once, for all routes."""
        if (node.owner, node.op) not in self._shared:
            self._shared[node.owner, node.op] = mesh.shared(packed(node, params))
        return self._shared[node.owner, node.op]

    def _step(self, nodes: Sequence[Node], later: Sequence[Node]) -> Step:
        leg = stages.leg(nodes, later, None)
        return Step(leg, _kernel(leg.stretch), [self._original(node, self.subject.params) for node in nodes])

    def _onwards(self, start: int, stop: int) -> list[Step]:
        """Takes the original from one cut to another."""
        cuts = [cut for cut in self.cuts if start <= cut <= stop]
        return [self._step(self._nodes[a:b], self._nodes[b:]) for a, b in itertools.pairwise(cuts)]

    def _way(self, route: Route) -> Way:
        whole, params = self._lowered(route.graph)
        nodes, before, own = whole[route.start :], [], {}
        cuts = {whole[cut].name for cut in (stages.cuts(route.graph) if route.graph else self.cuts)}
        if route.shortcut:
            first, nodes = route.shortcut.rewritten(nodes)
            before, own = [self._step(first, nodes)], route.shortcut.weights(nodes, params, params)
        starts = [place for place, node in enumerate(nodes) if place == 0 or node.name in cuts]
        legs = stages.legs(nodes, starts, self.subject.meaning)
        weights = {node.name: own.get(node.name) or self._original(node, params) for node in nodes}
        if len(legs) == 1 and 0 < _bytes(weights) <= _LIGHT:
            return Way(before, legs, jax.device_get(weights), BUNDLE)
        return Way(before, legs, weights, 1)

    def _own(self, route: Route, change: Change) -> dict[str, Weights]:
        """The weights of the layers that it changes, as their kernels take them."""
        params = change.onto(self.subject.params)
        nodes = [n for leg in self.way(route).legs for n in leg.nodes]
        own = route.shortcut.weights(nodes, self.subject.params, params) if route.shortcut else {}
        return own | {
            n.name: packed(n, params) for n in nodes if n.owner in change.weights and n.name not in own
        }

    def steps(self, route: Route, changes: Sequence[Change]) -> tuple[list[Step], int]:
        """For as many mutants as one call takes, with the bytes that their weights take up."""
        way, each = self.way(route), [self._own(route, change) for change in changes]
        if way.most == 1:
            weights = way.weights | mesh.shared(each[0])
            return [
                Step(leg, _kernel(leg.stretch), [weights[n.name] for n in leg.nodes]) for leg in way.legs
            ], _bytes(each)
        (leg,), stacked = way.legs, list[Any]()
        for node in leg.nodes:
            layers = [own.get(node.name, way.weights[node.name]) for own in each]
            layers += layers[:1] * (BUNDLE - len(each))
            stacked.append({name: np.stack([w[name] for w in layers]) for name in layers[0]})
        return [Step(leg, _kernel(InTurn(leg.stretch)), mesh.shared(stacked), (len(each),))], _bytes(stacked)
