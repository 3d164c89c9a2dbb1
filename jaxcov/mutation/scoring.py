"""Finds the rows that each mutant gets wrong, exactly as its plain graph would."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt8

from jaxcov.backends.compiling import kernel, on_device
from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.buffers import pad_rows
from jaxcov.core.domain import Batch
from jaxcov.core.errors import InputError
from jaxcov.data.dataset import Dataset, FixedInputs, Rows
from jaxcov.data.domains import robust
from jaxcov.graph.graph import Graph
from jaxcov.graph.trace import Trace
from jaxcov.mutation.operators.change import Change
from jaxcov.mutation.running import Changes, MutantRunner
from jaxcov.mutation.structures import Placement
from jaxcov.tasks.base import Task

Bits = UInt8[np.ndarray, "mutants bytes"]  # one for each row, as `np.packbits` has them
Logits = Float[Any, "b outputs"]  # logits, or a regression's outputs

ORIGINAL = Change("")

_CLOSE = 2e-5  # of the answers' size, which is 40 times the rewrites' rounding on ResNet-20
_PLAIN_ROWS = 16  # in one call of the plain graph


class KillMatrix(NamedTuple):
    """The rows that each mutant gets wrong, as far as that is known. It is filled in place."""

    wrong: Bits
    close: Bits  # the rows on which rounding could decide
    done: Bool[np.ndarray, " mutants"]

    @classmethod
    def empty(cls, mutants: int, rows: int) -> "KillMatrix":
        wrong, close = np.zeros((2, mutants, -(-rows // 8)), np.uint8)
        return cls(wrong, close, np.zeros(mutants, bool))


class Expectation(NamedTuple):
    """The answer that a mutant is held to on each row, and the tolerance."""

    answers: Shaped[Any, "b ..."]
    size: Float[Any, " b"]  # of the original's scores, to which rounding is in proportion
    max_gap: Float[Any, " b"]


def _as_trace(scores: Logits) -> Trace:
    return Trace(scores, scores, {}, {}, {})


def keep_scores(task: Task, scores: Logits, expected: Any) -> Float[Array, "outputs b"]:
    return scores.T


def measure_margins(task: Task, scores: Logits, expected: Expectation) -> Float[Array, "1 b"]:
    """Returns how far each answer is from going wrong: 0 where rounding could decide, and −∞ for a NaN."""
    margin = -task.margins(_as_trace(scores), expected.answers, expected.max_gap[0]).max(axis=1)
    size = jnp.maximum(jnp.abs(scores).max(axis=1), jnp.maximum(expected.size, expected.max_gap))
    margin = jnp.where(jnp.abs(margin) <= _CLOSE * size, 0, margin)
    return jnp.where(jnp.isnan(margin) | jnp.isnan(scores).any(axis=1), -jnp.inf, margin)[None]


def flag_kills(task: Task, scores: Logits, expected: Expectation) -> Bool[Array, "2 b"]:
    """Flags the rows that are surely wrong, and those that are close."""
    margins = measure_margins(task, scores, expected)
    return jnp.concatenate([margins < 0, margins == 0])


def _run_plainly(subject: BoundModel, x: Batch, fixed: FixedInputs, count: Int[Array, ""]) -> Logits:
    """Runs each of the first rows alone, since a row's place in a batch can change its last bit."""

    def run(row: Any, scores: Logits) -> Logits:
        one, own = jax.tree.map(lambda leaf: leaf[row][None], (x, fixed))
        trace = subject(one, fixed=own)
        return scores.at[row].set((trace.logits if subject.meaning.discrete else trace.output)[0])

    return lax.fori_loop(
        np.int32(0),
        count,
        run,
        subject.meaning.scores(jnp.zeros((len(x), subject.graph.outputs), np.float32)),
    )


def _find_usual_gap(outputs: Logits) -> float:
    finite = outputs[np.isfinite(outputs).all(axis=1)].astype(float)
    if not (deviation := np.sqrt(np.square(robust.moments(finite)[1]).mean()) if finite.size else 0):
        raise InputError("the model's outputs do not vary over these rows, so give --max_gap")
    return float(f"{deviation / 5:.3g}")


_measure_margins = jax.jit(measure_margins, static_argnums=0)


class Scorer:
    """Holds mutants to the labels or, without any, to the original's answers.

    In regression it holds them to within `max_gap` of the original's outputs. Wherever rounding could decide,
    the plain graph does, so that no kill depends on the loop, the batch size or the devices.
    """

    def __init__(
        self, runner: MutantRunner, data: Dataset, labels: Rows | None, max_gap: float | None
    ) -> None:
        self.runner, self.data, self.model = runner, data, runner.model
        self.task = self.model.subject.meaning
        self._get_plain = functools.lru_cache(2)(self._compile_plain)
        ((_, (scores,)),) = runner.run([self.model.place(ORIGINAL)], lambda _: ORIGINAL, data, keep_scores)
        self.scores: Logits = scores.T
        self.max_gap = 0.0 if self.task.discrete else max_gap or _find_usual_gap(self.scores)
        answers = np.array(self._decode(self.scores) if labels is None else labels)
        gaps = np.full(len(data), self.max_gap, np.float32)
        self.expected = Expectation(answers, np.abs(self.scores).max(axis=1), gaps)
        self.own_margins: Float[np.ndarray, " rows"] = jax.device_get(
            _measure_margins(self.task, *on_device((self.scores, self.expected)))
        )[0]
        if labels is None and self.task.discrete and len(close := np.flatnonzero(self.own_margins == 0)):
            answers[close] = self._decode(self._score_plainly(ORIGINAL, close))
        # An answer that is no single class counts as the only one.
        self.classes = self.model.subject.classes if self.task.single_class else 1
        self.labels = answers if self.task.single_class else np.zeros(len(data), int)

    def _decode(self, scores: Logits) -> Shaped[np.ndarray, "b ..."]:
        return np.asarray(self.task.answers(_as_trace(scores)))

    def measure_margins(
        self, placements: Sequence[Placement], changes: Changes
    ) -> Float[np.ndarray, "mutants rows"]:
        every = np.zeros((len(placements), len(self.data)), np.float32)
        for numbers, margins in self.runner.run(
            placements, changes, self.data, measure_margins, self.expected
        ):
            every[numbers] = margins[:, 0]
        return every

    def _compile_plain(self, graph: Graph | None) -> tuple[Any, BoundModel]:
        started, subject = time.perf_counter(), self.model.subject
        own = subject.replace(params=self.model.get_params(graph), graph=graph or subject.graph, layers=())
        own, batch = on_device(own), self._take_batch(np.arange(1))
        compiled = kernel(_run_plainly).lower(own, *batch).compile()
        self.runner.compile_seconds += time.perf_counter() - started
        return compiled, own

    def _take_batch(self, rows: Int[np.ndarray, " rows"]) -> Any:
        batch = self.runner.domain.view(self.data.take(rows)), self.data.take_fixed(rows)
        return on_device((*pad_rows(batch, _PLAIN_ROWS), np.int32(len(rows))))

    def _score_plainly(self, change: Change, rows: Int[np.ndarray, " rows"]) -> Logits:
        run, own = self._get_plain(change.graph)
        own = own.replace(
            params=dataclasses.replace(change, weights=on_device(change.weights)).onto(own.params)
        )
        batches = np.split(rows, range(_PLAIN_ROWS, len(rows), _PLAIN_ROWS))
        return np.concatenate([jax.device_get(run(own, *self._take_batch(b))) for b in batches])[: len(rows)]

    def _flag_wrong_plainly(
        self, change: Change, rows: Int[np.ndarray, " rows"]
    ) -> Bool[np.ndarray, " rows"]:
        scores = self._score_plainly(change, rows)
        if not self.task.discrete:
            return ~(np.abs(scores - self._score_plainly(ORIGINAL, rows)).max(axis=1) <= self.max_gap)
        differs = (self._decode(scores) != self.expected.answers[rows]).reshape(len(rows), -1)
        return differs.any(axis=1) | np.isnan(scores).any(axis=1)

    def _decide_close(self, matrix: KillMatrix, changes: Changes) -> Bits:
        for number in np.flatnonzero(matrix.close.any(axis=1)).tolist():
            flags = np.unpackbits(matrix.close[number]).view(bool)
            flags[flags] = self._flag_wrong_plainly(changes(number), np.flatnonzero(flags))
            matrix.wrong[number] |= np.packbits(flags)
        return matrix.wrong

    def find_wrong(
        self,
        placements: Sequence[Placement],
        changes: Changes,
        matrix: KillMatrix,
        pause: Callable[[], None] = lambda: None,
    ) -> Bits:
        """Runs the mutants that the matrix lacks, and calls `pause` whenever that could be saved."""
        left = np.flatnonzero(~matrix.done)
        own = [placements[number] for number in left.tolist()]
        for some, flags in self.runner.run(
            own, lambda index: changes(int(left[index])), self.data, flag_kills, self.expected, pause
        ):
            matrix.wrong[left[some]], matrix.close[left[some]] = flags.swapaxes(0, 1)
            matrix.done[left[some]] = True
            pause()
        return self._decide_close(matrix, changes)

    def flag_right(self, change: Change = ORIGINAL) -> Bool[np.ndarray, " rows"]:
        """Flags the rows that one model gets right."""
        matrix = KillMatrix.empty(1, len(self.data))
        if change is ORIGINAL:
            matrix.wrong[0], matrix.close[0] = np.packbits(
                [self.own_margins < 0, self.own_margins == 0], axis=1
            )
            matrix.done[0] = True
        wrong = self.find_wrong([self.model.place(change)], lambda _: change, matrix)
        return np.unpackbits(wrong[0], count=len(self.data)) == 0
