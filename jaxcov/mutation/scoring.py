"""Which rows each mutant gets wrong, exactly as if it had been run plainly."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

from jaxcov.backends.compiling import kernel, on_device
from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.buffers import pad_rows
from jaxcov.core.domain import Batch
from jaxcov.core.errors import InputError
from jaxcov.core.task_names import CLASSES, MULTILABEL
from jaxcov.data.dataset import Dataset
from jaxcov.data.domains import robust
from jaxcov.graph.graph import Graph
from jaxcov.mutation.operators.change import Change
from jaxcov.mutation.routes import Route
from jaxcov.mutation.running import Answers, Runner

Margins = Float[np.ndarray, "mutants rows"]  # above 0 where the answer is the expected one
Bits = UInt8[np.ndarray, "mutants bytes"]  # one for each row, as `np.packbits` has them
Changes = Callable[[int], Change]

ORIGINAL = Change("")

_CLOSE = 2e-5  # of the answers' size, which is 40 times the rewrites' rounding on ResNet-20
_PLAIN_LANES = 8


class Marks(NamedTuple):
    """What is known so far of some mutants. It is changed in place."""

    wrong: Bits
    close: Bits
    done: Bool[np.ndarray, " mutants"]

    def note(self, numbers: list[int], margins: Margins) -> None:
        self.wrong[numbers], self.close[numbers] = np.packbits([margins < 0, margins == 0], axis=2)
        self.done[numbers] = True


def _plainly(subject: BoundModel, x: Batch) -> Float[Array, "outputs b"]:
    trace = subject(x)
    return (trace.logits if subject.meaning.discrete else trace.output).T


def _usual_gap(outputs: Float[np.ndarray, "outputs rows"]) -> float:
    finite = outputs[:, np.isfinite(outputs).all(axis=0)].astype(float)
    if not (deviation := np.sqrt(np.square(robust.moments(finite.T)[1]).mean()) if finite.size else 0):
        raise InputError("the model's outputs do not vary over these rows, so give --max_gap")
    return float(f"{deviation / 5:.3g}")


class Scorer:
    """Holds mutants to the labels or, without any, to the original's classes. In regression it holds them
    to within `max_gap` of the original's outputs."""

    def __init__(
        self, runner: Runner, data: Dataset, labels: Int[np.ndarray, "rows ..."] | None, max_gap: float | None
    ) -> None:
        self.runner, self.data = runner, data
        self.subject = runner.router.subject
        self._plain = functools.lru_cache(2)(self._compile_plain)
        self.classifies = self.subject.task == CLASSES
        ((_, (self.answers,)),) = runner([Route(0)], lambda _: ORIGINAL, data, lambda answers, _: answers)
        self._size = np.abs(self.answers).max(axis=0)
        self.max_gap = 0.0 if self.subject.meaning.discrete else max_gap or _usual_gap(self.answers)
        self.classes = self.subject.classes if self.classifies else 1
        self._label_sets: Bool[np.ndarray, "labels rows"] | None = None
        if self.subject.task == MULTILABEL:
            self._label_sets, labels = self.answers > 0 if labels is None else labels.T > 0, None
        self.labels = self.answers[: self.classes].argmax(axis=0) if labels is None else labels

    def margin(self, answers: Answers, rows: Any) -> Margins:
        """It is 0 where rounding could decide, and −∞ for a NaN."""
        with np.errstate(invalid="ignore", over="ignore"):
            if self.classifies:
                at = np.s_[:, self.labels[rows], np.arange(answers.shape[2])]
                own, others = answers[at], answers.copy()
                others[at] = -np.inf
                rival = others.max(axis=1)
            elif self._label_sets is not None:
                own = np.where(self._label_sets[:, rows], answers, -answers).min(axis=1)
                rival = np.zeros_like(own)
            else:
                rival = np.abs(answers - self.answers[:, rows]).max(axis=1)
                own = np.full_like(rival, self.max_gap)
            margin, size = own - rival, np.maximum(np.maximum(np.abs(own), np.abs(rival)), self._size[rows])
            return np.where(np.isnan(margin), -np.inf, np.where(np.abs(margin) <= _CLOSE * size, 0, margin))

    @property
    def own_margins(self) -> Float[np.ndarray, " rows"]:
        return self.margin(self.answers[None], slice(None))[0]

    def margins(self, routes: Sequence[Route], change: Changes) -> Margins:
        every = np.zeros((len(routes), len(self.data)), np.float32)
        for numbers, margins in self.runner(routes, change, self.data, self.margin):
            every[numbers] = margins
        return every

    def _compile_plain(self, graph: Graph | None) -> tuple[Any, BoundModel]:
        started, params = time.perf_counter(), self.runner.router.params(graph)
        own = on_device(self.subject.replace(params=params, graph=graph or self.subject.graph, layers=()))
        x = jax.ShapeDtypeStruct((_PLAIN_LANES, self.runner.domain.size), np.float32)
        compiled = kernel(_plainly).lower(own, x).compile()
        self.runner.compiling += time.perf_counter() - started
        return compiled, own

    def _wrong_plainly(self, change: Change, rows: Int[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
        plainly, own = self._plain(change.graph)
        own = own.replace(
            params=dataclasses.replace(change, weights=on_device(change.weights)).onto(own.params)
        )
        batches = np.split(rows, range(_PLAIN_LANES, len(rows), _PLAIN_LANES))
        parts = [
            plainly(own, pad_rows(self.runner.domain.view(self.data.take(some)), _PLAIN_LANES))
            for some in batches
        ]
        answers = np.concatenate(parts, axis=1)[:, : len(rows)]
        if self._label_sets is not None:
            return (((answers > 0) != self._label_sets[:, rows]) | np.isnan(answers)).any(axis=0)
        if not self.classifies:
            return ~(np.abs(answers - self.answers[:, rows]).max(axis=0) <= self.max_gap)
        return (answers.argmax(axis=0) != self.labels[rows]) | np.isnan(answers).any(axis=0)

    def blank(self, count: int) -> Marks:
        wrong, close = (np.zeros((count, -(-len(self.data) // 8)), np.uint8) for _ in range(2))
        return Marks(wrong, close, np.zeros(count, bool))

    def _settled(self, marks: Marks, change: Changes) -> Bits:
        """Close calls are decided by the plain graph."""
        for number in np.flatnonzero(marks.close.any(axis=1)).tolist():
            flags = np.unpackbits(marks.close[number]).view(bool)
            flags[flags] = self._wrong_plainly(change(number), np.flatnonzero(flags))
            marks.wrong[number] |= np.packbits(flags)
        return marks.wrong

    def wrong(
        self, routes: Sequence[Route], change: Changes, marks: Marks, noted: Callable[[], None] = lambda: None
    ) -> Bits:
        """Runs the mutants that `marks` lack, and calls `noted` after each batch of rows."""
        left = np.flatnonzero(~marks.done).tolist()
        for some, margins in self.runner(
            [routes[n] for n in left], lambda i: change(left[i]), self.data, self.margin, noted
        ):
            marks.note([left[index] for index in some], margins)
            noted()
        return self._settled(marks, change)

    def right(self, change: Change = ORIGINAL) -> Bool[np.ndarray, " rows"]:
        """For one model."""
        marks = self.blank(1)
        if change is ORIGINAL:
            marks.note([0], self.own_margins[None])
        wrong = self.wrong([self.runner.router.route(change)], lambda _: change, marks)
        return np.unpackbits(wrong[0], count=len(self.data)) == 0
