"""Runs many mutants on the same inputs. Each starts from the original's values before its first change."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxcov.data.dataset import Dataset
from jaxcov.data.domain import Batch, Domain
from jaxcov.devices.compiling import backend, kernel, on_device
from jaxcov.devices.lanes import padded, spread, workers
from jaxcov.models.graph import INPUT, Graph, Node
from jaxcov.models.lowering.corrected import Corrected, differing_rows
from jaxcov.models.lowering.rules import lower
from jaxcov.models.lowering.tiled import Packed, TiledConv
from jaxcov.models.module import Params
from jaxcov.models.ops import Weights
from jaxcov.models.subject import Subject, lanes_for
from jaxcov.mutants import stages
from jaxcov.mutants.change import Change
from jaxcov.mutants.stages import Held, Leg

Answers = Float[np.ndarray, "mutants outputs b"]  # logits, or a regression's outputs
Values = dict[str, Held]

_BEFORE = "\0before"  # the original's value of a corrected layer; no layer has such a name
_MOST_MUTANTS, _MOST_BYTES = 256, 2**27  # that share one pass of the original
_FEW_ROWS = 1 / 3  # of a kernel, up to which a correction is quicker than the whole layer


class Route(NamedTuple):
    """All that decides which kernels run a mutant."""

    start: int  # the place of the first layer that it runs
    graph: Graph | None = None
    rows: int = 0  # if that layer is corrected


class Step(NamedTuple):
    leg: Leg
    kernel: Any
    weights: list[Weights]  # for each of its layers


def _fed(subject: Subject, x: Batch) -> Held:
    return Held(subject.preprocess(x.astype(jnp.float32)), subject.graph.input_shape)


def _packed(node: Node, params: Params) -> Weights:
    w = params.get(node.owner, {})
    return node.op.pack(w) if w and isinstance(node.op, Packed) else w


def _run(steps: Sequence[Step], values: Values, call: Callable[..., Any] | None = None) -> Any:
    """The answers, or what later layers read."""
    for leg, compiled, weights in steps:
        given = [values[name] for name in leg.takes]
        result = compiled(weights, given) if call is None else call(leg.stretch, weights, given)
        if leg.stretch.task:
            return result
        values = {name: values[name] for name in leg.passes} | dict(zip(leg.gives, result, strict=True))
    return values


class Runner:
    """The kernels depend on the routes, and a graph has few of those however many its mutants are."""

    def __init__(self, subject: Subject, domain: Domain, rows: int) -> None:
        self.subject, self.domain = subject, domain
        self.lanes = lanes_for([subject], backend(), rows, gradients=False)
        self._lowered = functools.cache(self._lower)
        self._nodes, self._cuts = self._lowered(None)[0], stages.cuts(subject.graph)
        self._first_use = {node.owner: place for place, node in reversed(list(enumerate(self._nodes)))}
        self._scaling = on_device(subject.replace(params={}))
        self._kernels: dict[Any, Any] = {}
        self._steps: dict[Route, list[Step]] = {}
        self._onwards: dict[int, list[Step]] = {}  # takes the original from a cut to the next
        self._before: dict[
            int, list[Step]
        ] = {}  # gives its value of the layer at a cut, before the activation
        self._weights: dict[tuple[str, Any], Weights] = {}

    def _lower(self, graph: Graph | None) -> tuple[Sequence[Node], Params]:
        """With the original's weights, and zeros for those that every such mutant brings along."""
        graph, old = graph or self.subject.graph, self.subject.params
        params: Any = {
            layer: {
                name: old.get(layer, {}).get(name, np.zeros(w.shape, np.float32)) for name, w in own.items()
            }
            for layer, own in graph.weights.items()
        }
        graph = stages.before_head(graph, self.subject.task)
        return lower(graph, backend(), self.lanes, gradients=False, params=params).nodes, params

    def route(self, change: Change) -> Route:
        places = [self._first_use.get(layer, 0) for layer in change.weights]
        if change.graph:
            pairs = zip(self._nodes, self._lowered(change.graph)[0], strict=False)
            places.append(next((place for place, (a, b) in enumerate(pairs) if a != b), 0))
        start = max(cut for cut in self._cuts if cut <= min(places, default=0))
        node = self._nodes[start]
        if (
            change.graph is None
            and isinstance(node.op, TiledConv)
            and list(change.weights.get(node.owner, ())) == ["kernel"]
        ):
            old, new = (
                np.asarray(params[node.owner]["kernel"]) for params in (self.subject.params, change.weights)
            )
            count = len(differing_rows(old, new))
            step = 1 << max(count.bit_length() - 2, 1)  # a few sizes serve all
            if (rows := -(-count // step) * step) <= _FEW_ROWS * math.prod(old.shape[:-1]):
                return Route(start, None, rows)
        return Route(start, change.graph)

    def _legs(self, route: Route) -> list[Leg]:
        nodes = list(self._lowered(route.graph)[0])
        if route.rows:
            node = nodes[route.start]
            op = Corrected(**dataclasses.asdict(node.op), rows=route.rows)
            nodes[route.start] = dataclasses.replace(node, op=op, inputs=(node.inputs[0], _BEFORE))
        later = [
            cut for cut in (stages.cuts(route.graph) if route.graph else self._cuts) if cut > route.start
        ]
        return stages.legs(nodes, [route.start, *later], self.subject.task)

    def _own_weights(self, node: Node, params: Params) -> Weights:
        if isinstance(node.op, Corrected):
            return node.op.difference(
                *(np.asarray(p[node.owner]["kernel"]) for p in (self.subject.params, params))
            )
        return _packed(node, params)

    def compile(self, routes: Iterable[Route]) -> None:
        """Traces in order, since a layout follows from the one before, and then compiles on all cores."""
        routes = [route for route in dict.fromkeys(routes) if route not in self._steps]
        traced: dict[Any, Any] = {}
        unfinished: list[tuple[list[Step], list[Any]]] = []

        def trace(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
            leaves, tree = jax.tree.flatten(arguments)
            key = function, tree, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
            if key not in traced:
                traced[key] = self._kernels.get(key) or kernel(function).lower(*arguments)
            return key, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), traced[key].out_info)

        def planned(legs: Sequence[Leg], params: Params, values: Values) -> tuple[list[Step], Any]:
            keys = []

            def call(*arguments: Any) -> Any:
                key, result = trace(*arguments)
                keys.append(key)
                return result

            for node in (node for leg in legs for node in leg.nodes):
                if (node.owner, node.op) not in self._weights:
                    self._weights[node.owner, node.op] = on_device(self._own_weights(node, params))
            steps = [Step(leg, None, [self._weights[n.owner, n.op] for n in leg.nodes]) for leg in legs]
            unfinished.append((steps, keys))
            return steps, _run(steps, values, call)

        blank = jax.ShapeDtypeStruct(
            (self.lanes, self.domain.size), np.uint8 if self.domain.eight_bit else np.float32
        )
        feeding, fed = trace(_fed, self._scaling, blank)
        values, nodes, last = {INPUT: fed}, self._nodes, max((route.start for route in routes), default=0)
        for start, stop in itertools.pairwise([*self._cuts, len(nodes)]):
            for route in (route for route in routes if route.start == start):
                known, legs = values, self._legs(route)
                if route.rows:
                    linear = dataclasses.replace(
                        nodes[start], name=_BEFORE, activation="linear", tied=nodes[start].owner
                    )
                    readers = [node for leg in legs for node in leg.nodes]
                    self._before[start], known = planned(
                        [stages.leg([linear], readers, None)], self.subject.params, values
                    )
                self._steps[route] = planned(legs, self._lowered(route.graph)[1], known)[0]
            if start >= last:
                break
            self._onwards[start], values = planned(
                [stages.leg(nodes[start:stop], nodes[stop:], None)], self.subject.params, values
            )
        new = [key for key in traced if key not in self._kernels]
        self._kernels |= zip(new, spread(lambda key: traced[key].compile(), new), strict=True)
        self._feed = self._kernels[feeding]
        for steps, keys in unfinished:
            steps[:] = (
                step._replace(kernel=self._kernels[key]) for step, key in zip(steps, keys, strict=True)
            )

    def _loaded(self, route: Route, change: Change) -> tuple[list[Step], int]:
        """The steps with a mutant's own weights, and the bytes that those take."""
        params, steps = change.onto(self.subject.params), self._steps[route]
        own = jax.device_put(
            {
                n.name: self._own_weights(n, params)
                for step in steps
                for n in step.leg.nodes
                if n.owner in change.weights
            }
        )
        steps = [
            step._replace(
                weights=[own.get(n.name, w) for n, w in zip(step.leg.nodes, step.weights, strict=True)]
            )
            for step in steps
        ]
        return steps, sum(leaf.nbytes for leaf in jax.tree.leaves(own))

    def _answers(self, group: Sequence[tuple[Route, list[Step]]], x: np.ndarray) -> Answers:
        rows = self.domain.arranged(x) if self.domain.eight_bit else self.domain.view(x)
        values, reached, answers = {INPUT: self._feed(self._scaling, padded(rows, self.lanes))}, 0, []
        for (start, corrected), members in itertools.groupby(
            group, lambda each: (each[0].start, each[0].rows > 0)
        ):
            for cut in self._cuts[self._cuts.index(reached) : self._cuts.index(start)]:
                values = _run(self._onwards[cut], values)
            known, reached = _run(self._before[start], values) if corrected else values, start
            answers += [np.asarray(_run(steps, known)) for _, steps in members]
        return np.stack(answers)[..., : len(x)]

    def __call__(
        self,
        routes: Sequence[Route],
        change: Callable[[int], Change],
        data: Dataset,
        reduce: Callable[[Answers, slice], np.ndarray],
    ) -> Iterator[tuple[list[int], np.ndarray]]:
        """Some mutants' numbers at a time, with their answers to all rows through `reduce`, which keeps
        mutants first and rows last. A mutant is made when its turn comes, and then dropped."""
        batches = [slice(start, start + self.lanes) for start in range(0, len(data), self.lanes)]
        # Few rows leave cores idle unless the mutants are parted too.
        most = min(_MOST_MUTANTS, -(-len(routes) // -(-4 * workers() // len(batches))))

        def groups() -> Iterator[dict[int, tuple[Route, list[Step]]]]:
            group, size = {}, 0
            for index in sorted(range(len(routes)), key=lambda i: (routes[i].start, routes[i].rows)):
                steps, own = self._loaded(routes[index], change(index))
                group[index], size = (routes[index], steps), size + own
                if len(group) == most or size > _MOST_BYTES:
                    yield group
                    group, size = {}, 0
            yield from filter(None, [group])

        def job(task: tuple[dict[int, Any], slice]) -> tuple[list[int], np.ndarray]:
            group, rows = task
            return list(group), reduce(self._answers(list(group.values()), data.take(rows)), rows)

        results = spread(job, ((group, rows) for group in groups() for rows in batches))
        while parts := list(itertools.islice(results, len(batches))):
            yield parts[0][0], np.concatenate([part for _, part in parts], axis=-1)
