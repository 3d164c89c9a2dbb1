"""The last word on an input: its stored bytes go through every model, and the oracle decides."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Shaped

from jaxcov.coverage.criterion import Criterion, Table
from jaxcov.data.dataset import Rows
from jaxcov.data.domain import Batch, Domain
from jaxcov.devices.compiling import kernel, on_device
from jaxcov.devices.lanes import joined, padded, rows_of, spread
from jaxcov.models.subject import Subject
from jaxcov.search.oracles import Margin, Oracle, finite

Tables = list[list[Table]]  # by model, then by criterion


class Verdicts(NamedTuple):
    fails: Bool[ArrayLike, " b"]
    finite: Bool[ArrayLike, " b"]
    answers: Shaped[ArrayLike, "b models ..."]


def judge(
    subjects: Sequence[Subject],
    oracle: Oracle,
    criteria: Sequence[Criterion],
    x: Batch,
    margin: Margin,
    real: Bool[Array, " b"],
) -> tuple[Verdicts, Tables]:
    """The verdicts, and what the failing rows cover."""
    traces = [subject(x) for subject in subjects]
    fails = oracle.fails(traces, margin) & real
    tables = [
        [criterion.update(criterion.init(subject.neurons), trace, fails)[0] for criterion in criteria]
        for subject, trace in zip(subjects, traces, strict=True)
    ]
    return Verdicts(fails, finite(traces), oracle.answers(traces)), tables


class Judge:
    """Runs `judge` over any number of rows of data."""

    def __init__(
        self,
        subjects: Sequence[Subject],
        oracle: Oracle,
        criteria: Sequence[Criterion],
        domain: Domain,
        lanes: int,
    ) -> None:
        self.parts = on_device((list(subjects), oracle, list(criteria)))
        self.criteria, self.domain, self.lanes = criteria, domain, lanes
        self.empty: Tables = jax.device_get(
            [[c.init(subject.neurons) for c in criteria] for subject in subjects]
        )

    def compile(self) -> None:
        blank = np.zeros((0, self.domain.size), np.float32), np.zeros(0, np.float32), np.zeros(0, bool)
        self._kernel = kernel(judge).lower(*self.parts, *padded(blank, self.lanes)).compile()

    def merge(self, tables: Iterable[Tables]) -> Tables:
        merged = self.empty
        for other in tables:
            merged = [
                [criterion.merge(*pair) for criterion, *pair in zip(self.criteria, *model, strict=True)]
                for model in zip(merged, other, strict=True)
            ]
        return merged

    def __call__(self, x: Rows, margin: ArrayLike) -> tuple[Any, Tables]:
        """`Verdicts` of NumPy arrays, and what the failing rows cover."""
        rows = x, np.broadcast_to(margin, len(x)).astype(np.float32), np.ones(len(x), bool)

        def batch(start: int) -> tuple[Verdicts, Tables]:
            part, *rest = rows_of(rows, slice(start, start + self.lanes))
            return jax.tree.map(
                np.asarray, self._kernel(*self.parts, *padded((self.domain.view(part), *rest), self.lanes))
            )

        verdicts, tables = zip(*spread(batch, range(0, max(len(x), 1), self.lanes)), strict=True)
        return rows_of(joined(verdicts), slice(len(x))), self.merge(tables)
