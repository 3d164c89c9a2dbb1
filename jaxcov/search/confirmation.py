"""Turns the changes that a search claims into findings. Nothing that it claims is taken on trust."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxcov.backends.execution import Execution
from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.buffers import join_rows
from jaxcov.core.domain import TABLE, TEXT, Batch, Domain
from jaxcov.core.motion import Motion
from jaxcov.coverage.tracker import SuiteCoverage
from jaxcov.data.dataset import Dataset, Rows
from jaxcov.graph.ops.base import FULL_PRECISION
from jaxcov.search.driver import Driver, Findings
from jaxcov.search.judging import ALWAYS, IF_FAILING, NEVER, Judge, RowNumbers, Verdicts
from jaxcov.search.oracles import Expected, Oracle
from jaxcov.search.subwords.texts import Parts, RawTexts

NOT_FINITE = "not_finite"

_CHUNK_VALUES = 2**20  # realised at once, in float64


def is_exact_on_device(domain: Domain) -> bool:
    """Tells whether a kernel can make the very bytes of a finding. Other data needs float64, on the host."""
    plain = domain.kind not in (TABLE, TEXT) and np.size(domain.unit) == 1
    return domain.eight_bit and plain and bool(np.all(domain.integer))


def realise_bytes(domain: Domain, seed: Batch, change: Batch) -> Shaped[Array, "b values"]:
    """Does inside a kernel what `Domain.realise` does, for a domain that `is_exact_on_device`."""
    reach = jnp.floor(domain.linf * domain.unit * domain.scale / domain.grid + 1e-4) * domain.grid
    return domain.apply(seed, jnp.clip(domain.snap(change), -reach, reach)).round().astype(jnp.uint8)


def _measure_raw_change(
    domain: Domain, seeds: Rows, x: Rows, change: Float[np.ndarray, "b values"]
) -> Float[np.ndarray, "b values"]:
    """Returns the change in raw units. One that rounding took past a bound is read from 64-bit rows."""
    at_bound = ((x == domain.low) | (x == domain.high)) & (x.dtype.itemsize > 4)
    return np.where(at_bound, domain.snap(domain.difference(seeds, x) * domain.scale), domain.exact(change))


def realise_changes(domain: Domain, seeds: Rows, change: Float[np.ndarray, "b values"]) -> Findings:
    """Returns the changed seeds as they would be stored, with their distances."""
    x = domain.realise(seeds, change)
    exact = {"raw_change": _measure_raw_change(domain, seeds, x, change)} if domain.kind == TABLE else {}
    return {"x": x, **domain.distances(seeds, x), **exact}


def tabulate_answers(
    oracle: Oracle, expected: Expected, got: np.ndarray, finite: Bool[np.ndarray, " b"]
) -> Findings:
    """Returns the columns of findings that hold the expected and the actual answers."""
    kind = np.where(finite, oracle.kind, NOT_FINITE)
    return oracle.columns(expected) | {"got": got, "odd_model": oracle.odd_model(got), "kind": kind}


class Confirmer(Judge):
    """A judge that makes findings, with the models lowered for the search's batch size."""

    def __init__(
        self,
        subjects: Sequence[BoundModel],
        oracle: Oracle,
        trackers: Sequence[SuiteCoverage],
        data: Dataset,
        domain: Domain,
        execution: Execution,
        rows: int | None = None,
        *,
        tells_novelty: bool = False,
    ) -> None:
        lowered = [subject.lowered(execution.batch_size, gradients=False) for subject in subjects]
        rows, self._raw = rows or 2 * execution.under_way, RawTexts.of(data)
        super().__init__(
            lowered, oracle, data, domain, rows, execution, trackers, tells_novelty=tells_novelty
        )

    def _realise(self, rows: RowNumbers, changes: Shaped[np.ndarray, "b values"]) -> Findings:
        if changes.dtype == np.uint8:
            return {"x": self.domain.restore(changes, self.data.take(slice(0)))}
        parts = max(1, changes.size // _CHUNK_VALUES)
        pieces = zip(np.array_split(rows, parts), np.array_split(changes, parts), strict=True)
        return join_rows(realise_changes(self.domain, self.data.take(some), own) for some, own in pieces)

    def confirm(
        self,
        rows: RowNumbers,
        changes: Shaped[np.ndarray, "b values"],
        margin: Any,
        expected: Expected,
        tests: Any = False,
        motion: Motion | None = None,
        texts: Mapping[int, Parts] | None = None,
    ) -> tuple[Findings, Verdicts]:
        """Judges the changed seeds from the bytes that would be stored. Returns their columns and verdicts.

        Those that fail, and those flagged as `tests`, are added to the coverage. `changes` may instead be
        the inputs that `realise_bytes` gives, which spares the host all work on their values.
        """
        columns, fair = self._realise(rows, changes), np.ones(len(rows), bool)
        if self._raw:  # what is judged is what the real tokenizer makes of a text
            written, fair = self._raw.confirm(rows, columns["x"], texts or {})
            columns |= written | self.domain.distances(self.data.take(rows), written["x"])
        if self.execution.precision != FULL_PRECISION:  # so the search's answer to a seed may be wrong too
            seeds = self.judge_seeds(rows)
            expected, fair = seeds.expected, fair & (~seeds.fails | (np.asarray(margin) == 0))
        covers = np.where(tests, ALWAYS, np.where(fair, IF_FAILING, NEVER))
        verdicts = self.judge(rows, columns["x"], expected, margin, covers, motion)
        if motion is not None:
            expected, columns["motion"] = verdicts.expected, motion
        if verdicts.distances and changes.dtype == np.uint8:
            columns |= verdicts.distances.columns(float(np.asarray(self.domain.unit).item()))
        columns |= {"seed_row": self.data.first_row + rows.astype(int)}
        columns |= tabulate_answers(self.oracle, expected, verdicts.answers, verdicts.finite)
        return columns, verdicts._replace(fails=verdicts.fails & fair)


class ConfirmingDriver(Driver):
    """A driver whose `confirmer` also judges the seeds."""

    confirmer: Confirmer

    def check_seeds(
        self, rows: Int[np.ndarray, " n"]
    ) -> tuple[Shaped[np.ndarray, "n models ..."], list[np.ndarray]]:
        verdicts = self.confirmer.judge_seeds(rows)
        return verdicts.answers, verdicts.counted
