"""The last word on an input: its stored bytes go through every model, and the oracle decides."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, Shaped

from jaxcov.backends import mesh
from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.buffers import join_rows, pad_rows, take_rows
from jaxcov.core.domain import Batch, Domain
from jaxcov.coverage.reading import FINITE, Activations, Probe
from jaxcov.coverage.tracker import CoverageTracker
from jaxcov.data.dataset import Rows
from jaxcov.search.oracles import Expected, Margin, Oracle, finite


class Verdicts(NamedTuple):
    fails: Bool[ArrayLike, " b"]
    finite: Bool[ArrayLike, " b"]
    answers: Shaped[ArrayLike, "b models ..."]


def judge(
    subjects: Sequence[BoundModel], oracle: Oracle, probe: Probe, x: Batch, margin: Margin, expected: Expected
) -> tuple[Verdicts, list[Activations]]:
    traces = [subject(x, reductions=probe.reductions) for subject in subjects]
    verdicts = Verdicts(
        oracle.fails(traces, margin, expected), finite(traces), oracle.answers(traces, expected)
    )
    return verdicts, [probe(trace) for trace in traces]


def _expectation(subjects: Sequence[BoundModel], oracle: Oracle, seeds: Batch, given: Expected) -> Expected:
    return oracle.expectation([subject(seeds) for subject in subjects], given)


class Judge:
    """Runs `judge` over any number of rows of data. It reads what `meters` need, one for each model."""

    def __init__(
        self,
        subjects: Sequence[BoundModel],
        oracle: Oracle,
        meters: Sequence[CoverageTracker],
        domain: Domain,
        lanes: int,
    ) -> None:
        probe = Probe.of(need for meter in meters for need in meter.needs)
        self._parts = list(subjects), oracle
        self._judge = mesh.Batched(judge, *self._parts, probe)
        self.meters, self.domain, self.lanes = meters, domain, lanes
        # A run sets this. Once it is true, callers leave out the judgements that a finding can do without.
        self.is_overdue: Callable[[], bool] = lambda: False

    def compile(self, expected: Expected) -> None:
        blank = (
            np.zeros((0, self.domain.size), np.float32),
            np.zeros(0, np.float32),
            take_rows(expected, slice(0)),
        )
        _, readings = self._judge.lower(*pad_rows(blank, self.lanes))
        self._judge.compile()
        for meter, reading in zip(self.meters, readings, strict=False):
            meter.compile(reading)

    def _over(self, function: mesh.Batched, x: Rows, *rest: Any) -> Any:
        def batch(start: int) -> tuple[Any, ...]:
            part, *others = take_rows((x, *rest), slice(start, start + self.lanes))
            return pad_rows((self.domain.view(part), *others), self.lanes)

        def some(starts: Sequence[int]) -> list[Any]:
            return jax.tree.map(np.asarray, function(map(batch, starts)))

        return take_rows(join_rows(mesh.spread(some, range(0, max(len(x), 1), self.lanes))), slice(len(x)))

    def __call__(self, x: Rows, margin: ArrayLike, expected: Expected) -> tuple[Any, list[Activations]]:
        """`Verdicts` of NumPy arrays, and each model's reading."""
        return self._over(self._judge, x, np.broadcast_to(margin, len(x)).astype(np.float32), expected)

    def counted(self, x: Rows, expected: Expected) -> list[np.ndarray]:
        """Flags the rows whose neurons are finite, for each model that has a meter."""
        return [reading[FINITE] for reading in self(x, 0, expected)[1][: len(self.meters)]]

    def expectation(self, seeds: Rows, given: Expected) -> Expected:
        """What these models' answers to the seeds hold their changed inputs to."""
        return self._over(mesh.Batched(_expectation, *self._parts), seeds, given)
