"""Judges inputs for good: their stored bytes go through every model in float32, and the oracle decides."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxcov.backends.execution import Execution, ExecutionOptions
from jaxcov.backends.streaming import Pass, Stream
from jaxcov.binding.batch_size import default_batch_size
from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.buffers import select_rows, take_rows
from jaxcov.core.domain import Domain
from jaxcov.core.motion import Motion, make_still
from jaxcov.coverage.criterion import Criterion, State
from jaxcov.coverage.reading import FINITE, Probe
from jaxcov.coverage.tracker import SuiteCoverage, all_have_room, reserve_all, update_all
from jaxcov.data.dataset import Dataset, FixedInputs, Rows
from jaxcov.search.oracles import Expected, Oracle, finite

NEVER, IF_FAILING, ALWAYS = range(3)  # when a case adds to the coverage

RowNumbers = Int[np.ndarray, " b"]


class Cases(NamedTuple):
    """A batch of inputs to judge, with what each is held to."""

    x: Shaped[Any, "b values"]  # as `Domain.pack` gives them
    seed: Shaped[Any, "b values"] | None  # if the data is bytes
    fixed: FixedInputs
    expected: Expected
    is_seed: Bool[Any, " b"]  # so that its own answer completes what is expected
    margin: Float[Any, " b"]
    covers: Int[Any, " b"]
    motion: Motion | None  # that the expected answer has yet to follow


class ByteDistances(NamedTuple):
    """Exact distances between rows of bytes. The sum of squares is in two parts, which fit 32 bits."""

    largest: Int[Any, " b"]
    changed: Int[Any, " b"]
    squares_high: Int[Any, " b"]
    squares_low: Int[Any, " b"]

    @classmethod
    def between(cls, seed: Shaped[Array, "b values"], x: Shaped[Array, "b values"]) -> "ByteDistances":
        size = jnp.abs(x.astype(jnp.int32) - seed.astype(jnp.int32))
        sums = (part.sum(axis=1, dtype=jnp.int32) for part in (size > 0, size**2 >> 8, size**2 & 255))
        return cls(size.max(axis=1), *sums)

    def columns(self, unit: float) -> dict[str, np.ndarray]:
        """Returns what `Domain.distances` would."""
        l2 = np.sqrt(256.0 * self.squares_high + self.squares_low)
        return {"distance": self.largest / unit, "l2": l2 / unit, "l0": self.changed.astype(int)}


class Verdicts(NamedTuple):
    """The oracle's decision on each input, with the answers behind it."""

    fails: Bool[Any, " b"]
    finite: Bool[Any, " b"]
    answers: Shaped[Any, "b models ..."]
    expected: Expected
    counted: list[Bool[Any, " b"]]  # its neurons are finite, in each model whose coverage is measured
    distances: ByteDistances | None
    novel: Bool[Any, " b"] | None = None  # to a criterion that guides


class JudgingPass(Pass):
    """Judges cases, and adds those that ask for it to each model's coverage."""

    subjects: Sequence[BoundModel]
    oracle: Oracle
    criteria: list[list[Criterion]]  # by model
    tells_novelty: bool = struct.field(pytree_node=False)

    def observe(self, batch: Cases) -> tuple[Verdicts, list[list[Any]], Bool[Array, " b"]]:
        x, oracle = batch.x.astype(jnp.float32), self.oracle
        probe = Probe.of(need for own in self.criteria for criterion in own for need in criterion.needs)
        traces = [subject(x, reductions=probe.reductions, fixed=batch.fixed) for subject in self.subjects]
        activations = [probe(trace) for trace in traces[: len(self.criteria)]]
        expected = select_rows(batch.is_seed, oracle.expectation(traces, batch.expected), batch.expected)
        expected = expected if batch.motion is None else oracle.move(expected, batch.motion)
        fails = oracle.fails(traces, batch.margin, expected)
        verdicts = Verdicts(
            fails,
            finite(traces),
            oracle.answers(traces, expected),
            expected,
            [own[FINITE] for own in activations],
            None if batch.seed is None else ByteDistances.between(batch.seed, batch.x),
        )
        seen = [[c.observe(own) for c in each] for each, own in zip(self.criteria, activations, strict=True)]
        return verdicts, seen, (batch.covers == ALWAYS) | ((batch.covers == IF_FAILING) & fails)

    def absorb(
        self, carry: list[list[State]], observed: Any, valid: Bool[Array, " b"]
    ) -> tuple[list[list[State]], Verdicts]:
        verdicts, seen, covers = observed
        each = zip(self.criteria, carry, seen, verdicts.counted, strict=True)
        updates = [
            update_all(own, states, new, valid & covers & counted) for own, states, new, counted in each
        ]
        novel = jnp.stack([new for _, new in updates]).any(axis=0) if self.tells_novelty else None
        return [states for states, _ in updates], verdicts._replace(novel=novel)

    def has_room(self, carry: list[list[State]], rows: int) -> Bool[Array, ""]:
        each = zip(self.criteria, carry, strict=True)
        return jnp.array([True, *(all_have_room(own, states, rows) for own, states in each)]).all()

    def reserve(self, carry: list[list[State]], rows: int) -> list[list[State]]:
        return [reserve_all(own, states, rows) for own, states in zip(self.criteria, carry, strict=True)]


class Judge:
    """Streams seeds of `data`, or inputs that were made from them, through a `JudgingPass`.

    The models run as they are given. `rows` is about how many inputs one call brings.
    """

    def __init__(
        self,
        subjects: Sequence[BoundModel],
        oracle: Oracle,
        data: Dataset,
        domain: Domain,
        rows: int,
        execution: Execution | None = None,
        trackers: Sequence[SuiteCoverage] = (),
        *,
        tells_novelty: bool = False,
    ) -> None:
        self.oracle, self.data, self.domain, self.trackers = oracle, data, domain, trackers
        self.execution = execution or ExecutionOptions().resolve(default_batch_size(subjects, rows))
        self.given = oracle.given(data, subjects[0].graph.outputs)
        subjects = [subject.for_verdicts() for subject in subjects]
        job = JudgingPass(subjects, oracle, [tracker.criteria for tracker in trackers], tells_novelty)
        like = self._cases(np.arange(0), None, take_rows(self.given, slice(0)), 0, NEVER)
        self._stream = Stream(job, like, self.execution, rows, [tracker.states for tracker in trackers])

    def compile(self) -> None:
        self._stream.compile()

    def _cases(
        self,
        rows: RowNumbers,
        x: Rows | None,
        expected: Expected,
        margin: Any,
        covers: Any,
        motion: Any = None,
    ) -> Cases:
        domain, count = self.domain, len(rows)
        seed = domain.pack(self.data.take(rows)) if x is None or domain.eight_bit else None
        return Cases(
            seed if x is None else domain.pack(x),
            seed if domain.eight_bit else None,
            self.data.take_fixed(rows),
            expected,
            np.full(count, x is None),
            np.full(count, margin, np.float32),
            np.full(count, covers, np.int8),
            make_still(count) if motion is None and self.oracle.moves else motion,
        )

    def _run(self, take: Callable[[slice], Cases], count: int) -> Verdicts:
        self._stream.carry = [tracker.states for tracker in self.trackers]
        verdicts = self._stream.collect(take, count)
        for tracker, states in zip(self.trackers, self._stream.carry, strict=True):
            tracker.states = states
        return verdicts

    def judge_seeds(self, rows: RowNumbers, *, cover: bool = False) -> Verdicts:
        """Judges these rows of the data as they are. `expected` is then what their changes are held to."""

        def take(part: slice) -> Cases:
            return self._cases(
                rows[part], None, take_rows(self.given, rows[part]), 0, ALWAYS if cover else NEVER
            )

        return self._run(take, len(rows))

    def judge(
        self,
        rows: RowNumbers,
        x: Rows,
        expected: Expected,
        margin: Any = 0,
        covers: Any = NEVER,
        motion: Motion | None = None,
    ) -> Verdicts:
        """Judges the inputs `x`, which have the data's type and layout and were made from these rows."""
        columns = rows, x, expected, np.broadcast_to(margin, len(x)), np.broadcast_to(covers, len(x)), motion
        return self._run(lambda part: self._cases(*take_rows(columns, part)), len(x))
