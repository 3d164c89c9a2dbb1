"""Runs many mutants on the same inputs, which the original takes through its layers once for all of them."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxcov.backends import mesh
from jaxcov.backends.batches import spread, workers
from jaxcov.backends.compiling import backend
from jaxcov.binding.bound_model import BoundModel, default_batch_size
from jaxcov.core.buffers import pad_rows
from jaxcov.core.domain import Batch, Domain
from jaxcov.data.dataset import Dataset, Rows
from jaxcov.graph.cost import estimate_work
from jaxcov.graph.graph import INPUT
from jaxcov.mutation.operators.change import Change
from jaxcov.mutation.routes import Route, Router, Step
from jaxcov.mutation.stages import Held

Answers = Float[np.ndarray, "mutants outputs b"]  # logits, or a regression's outputs
Call = Callable[..., Any]  # of a kernel with its arguments

_LEAST_LANES, _LARGEST = 4, 2**22  # but no layer of a batch is larger than this
_TASKS = 8  # for each core, so that none waits long for the last
_MOST_MUTANTS = 256  # of a group, which shares one pass of the original
_TASK_WORK = 2**39  # multiplications of a group on one batch, since a signal waits for that
_MOST_BYTES = 2**29  # of the weights of all groups under way


class Bundle(NamedTuple):
    """Mutants that go through their kernels together."""

    numbers: list[int]
    route: Route
    steps: list[Step]


def _fed(subject: BoundModel, x: Batch) -> Held:
    return Held(subject.preprocess(x.astype(jnp.float32)), subject.graph.input_shape)


def _run(steps: Sequence[Step], values: dict[str, Held], call: Call) -> Any:
    """The answers, or what later layers read."""
    for leg, function, weights, more in steps:
        result = call(function, weights, [values[name] for name in leg.takes], *more)
        if leg.stretch.task:
            return result
        values = {name: values[name] for name in leg.passes} | dict(zip(leg.gives, result, strict=True))
    return values


def _lanes(subject: BoundModel, rows: int) -> int:
    """Every mutant runs every batch, so those are of one size, and full."""
    most = default_batch_size([subject], gradients=False)
    # Most of the work is in late layers, which need a few rows to pay for reading their weights.
    most = max(most, min(_LEAST_LANES, _LARGEST // max(map(math.prod, subject.graph.shapes.values()))))
    return min(most, 8 * math.ceil(rows / math.ceil(rows / most) / 8))


class Runner:
    def __init__(self, subject: BoundModel, domain: Domain, rows: int) -> None:
        self.domain, self.lanes = domain, _lanes(subject, rows)
        self.router = Router(subject, self.lanes)
        affordable = _TASK_WORK // (self.lanes * estimate_work(subject.graph))
        self._group_size = min(max(affordable, 8), _MOST_MUTANTS) if backend() == "cpu" else _MOST_MUTANTS
        self._compiled: set[Route] = set()
        self.compiling = 0.0  # seconds so far

    @functools.cached_property
    def _scaling(self) -> BoundModel:
        """Not before it is needed: a job that is only being checked must take no accelerator's memory."""
        return mesh.shared(self.router.subject.replace(params={}))

    def _walk(self, group: Iterable[Bundle], x: Any, call: Call) -> list[Any]:
        values, reached, answers = {INPUT: call(mesh.across(_fed, (0,)), self._scaling, x)}, 0, []
        for route, bundles in itertools.groupby(group, lambda bundle: bundle.route):
            values, reached = _run(self.router.onwards(reached, route.start), values, call), route.start
            known = _run(self.router.way(route).before, values, call)
            answers += [_run(bundle.steps, known, call) for bundle in bundles]
        return answers

    def _compile(self, routes: Iterable[Route]) -> None:
        """Traces in order, since a layout follows from the one before, and then compiles on all cores."""
        new = sorted(set(routes) - self._compiled, key=lambda route: route.start)
        started = time.perf_counter()
        traced: dict[Any, Any] = {}

        def trace(function: Any, *arguments: Any) -> Any:
            leaves, tree = jax.tree.flatten(arguments)
            if (key := (function, tree, tuple(map(np.shape, leaves)))) not in traced:
                traced[key] = function.lower(*arguments)
            return mesh.described(traced[key].out_info)

        if new:
            x = mesh.dealt([self.domain.blank(self.lanes)])
            self._walk(
                (Bundle([], route, self.router.steps(route, [Change("")])[0]) for route in new), x, trace
            )
            list(spread(lambda lowered: lowered.compile(), traced.values()))
            self._compiled.update(new)
        self.compiling += time.perf_counter() - started

    def _answers(self, group: Sequence[Bundle], batches: Sequence[Rows]) -> Iterator[Answers]:
        x = mesh.dealt([pad_rows(self.domain.packed(rows), self.lanes) for rows in batches])
        every = mesh.collected(self._walk(group, x, lambda function, *given: function(*given)), len(batches))
        for rows, answers in zip(batches, every, strict=True):
            parts = (np.asarray(each).reshape(-1, *each.shape[-2:]) for each in answers)
            yield np.concatenate(
                [part[: len(b.numbers), :, : len(rows)] for part, b in zip(parts, group, strict=True)]
            )

    def _groups(
        self, routes: Sequence[Route], change: Callable[[int], Change], batches: int
    ) -> Iterator[list[Bundle]]:
        # Few rows would leave cores idle, unless the mutants are parted too.
        most = min(self._group_size, math.ceil(len(routes) / math.ceil(_TASKS * workers() / batches)))
        room = _MOST_BYTES / (2 + math.ceil(2 * workers() / batches))
        members: dict[Route, list[int]] = {}
        for number, route in enumerate(routes):
            members.setdefault(route, []).append(number)
        group, count, size = list[Bundle](), 0, 0
        for route in sorted(members, key=lambda route: route.start):
            step = min(self.router.way(route).most, most)
            for first in range(0, len(members[route]), step):
                numbers = members[route][first : first + step]
                steps, own = self.router.steps(route, list(map(change, numbers)))
                group, count, size = [*group, Bundle(numbers, route, steps)], count + len(numbers), size + own
                if count >= most or size > room:
                    yield group
                    group, count, size = [], 0, 0
        yield from filter(None, [group])

    def __call__(
        self,
        routes: Sequence[Route],
        change: Callable[[int], Change],
        data: Dataset,
        reduce: Callable[[Answers, slice], np.ndarray],
        pause: Callable[[], None] = lambda: None,
    ) -> Iterator[tuple[list[int], np.ndarray]]:
        """Some mutants' numbers at a time, and their answers to all rows after `reduce`, which keeps the
        mutants first and the rows last. A mutant is made when its turn comes, and then dropped.
        It calls `pause` between the batches of one group."""
        self._compile(routes)
        calls = list(mesh.chunked(slice(row, row + self.lanes) for row in range(0, len(data), self.lanes)))

        def job(task: tuple[list[Bundle], list[slice]]) -> tuple[list[int], list[np.ndarray]]:
            group, batches = task
            answers = self._answers(group, list(map(data.take, batches)))
            return [n for bundle in group for n in bundle.numbers], list(map(reduce, answers, batches))

        results = mesh.each(
            job, ((g, some) for g in self._groups(routes, change, len(calls)) for some in calls)
        )
        parts = []
        for numbers, some in results:
            parts.append(some)
            if len(parts) < len(calls):
                pause()
            else:
                yield numbers, np.concatenate([part for each in parts for part in each], axis=-1)
                parts = []
