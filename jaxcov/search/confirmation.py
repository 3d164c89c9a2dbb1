"""Turns the lanes that a round ended into findings. Nothing that the search claims is taken on trust."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcov.core.buffers import join_rows, take_rows
from jaxcov.core.domain import TABLE, Domain
from jaxcov.data.dataset import Dataset, Rows
from jaxcov.search.driver import Findings, Round
from jaxcov.search.gradient.step import Search
from jaxcov.search.gradient.update_rules import FAILED, RUNNING, SPENT, STALLED
from jaxcov.search.judge import Judge
from jaxcov.search.oracles import TIE, Expected, Oracle

NOT_FINITE = "not_finite"
ENDINGS = ("findings", "already_failing", "unconfirmed", "out_of_steps", "stalled")
COUNTS = ("seeds", "evaluations", *ENDINGS, "not_finite", "cut_short", "queued", "changed")

_CHUNK_VALUES = 2**20  # realised at once, in float64


class Outcome(NamedTuple):
    row: Int[np.ndarray, " b"]  # of the seed in the data set
    status: Int[np.ndarray, " b"]
    evaluations: Int[np.ndarray, " b"]
    steps: Int[np.ndarray, " b"]
    expected: Expected
    change: Float[np.ndarray, "kept ..."]  # of the lanes that failed or may be queued

    @classmethod
    def of(cls, row: Int[np.ndarray, " b"], progress: Any, search: Search) -> "Outcome":
        change = progress.change[_keeps_change(progress, search)]
        return cls(row, progress.status, progress.evaluations, progress.steps, progress.expected, change)


def _keeps_change(lanes: Any, search: Search) -> Bool[np.ndarray, " b"]:
    status = lanes.status
    tested = (status == SPENT) | ((status == STALLED) & (lanes.steps > 0) & search.every_test)
    return (status == FAILED) | (tested & (search.queue_l2 is not None or search.every_test))


class Queued(NamedTuple):
    """Searches to take up again."""

    row: Int[np.ndarray, " b"]
    expected: Expected
    change: Float[np.ndarray, "b values"]


def _raw_change(
    domain: Domain, seeds: Rows, x: Rows, change: Float[np.ndarray, "b values"]
) -> Float[np.ndarray, "b values"]:
    """A large change may pass a bound by its rounding to float32. 64-bit rows show where it was cut."""
    at_bound = ((x == domain.low) | (x == domain.high)) & (x.dtype.itemsize > 4)
    return np.where(at_bound, domain.snap(domain.difference(seeds, x) * domain.scale), domain.exact(change))


def realised(domain: Domain, seeds: Rows, change: Float[np.ndarray, "b values"]) -> Findings:
    x = domain.realise(seeds, change)
    exact = {"raw_change": _raw_change(domain, seeds, x, change)} if domain.kind == TABLE else {}
    return {"x": x, **domain.distances(seeds, x), **exact}


def answered(oracle: Oracle, expected: Expected, got: np.ndarray, finite: Bool[np.ndarray, " b"]) -> Findings:
    kind = np.where(finite, oracle.kind, NOT_FINITE)
    return oracle.columns(expected) | {"got": got, "odd_model": oracle.odd_model(got), "kind": kind}


def _close(search: Search, seeds: Rows, l2: Float[np.ndarray, " b"]) -> Bool[np.ndarray, " b"]:
    return l2 < (search.queue_l2 or 0) * np.linalg.norm(
        search.domain.view(seeds) / search.domain.unit, axis=1
    )


def settle(
    outcomes: Sequence[Outcome],
    resumed: Int[np.ndarray, " _"],
    data: Dataset,
    search: Search,
    judge: Judge,
    budget: float,
) -> tuple[Round, Queued]:
    """Spends `budget` on the seeds in their order, as a loop over one seed at a time would."""
    ended, domain = join_rows(outcomes), search.domain
    order, change_row = np.argsort(ended.row), np.cumsum(_keeps_change(ended, search)) - 1
    row, status, wanted, steps, expected, change_row = take_rows((*ended[:-1], change_row), order)
    again = np.isin(row, resumed)
    wanted = wanted - again  # such a lane starts at 1, to show that it is no seed
    evaluations = np.clip(budget - (np.cumsum(wanted) - wanted), 0, wanted).astype(int)
    # A search that goes on after a failure keeps it, if the budget reaches that far.
    status = np.where((evaluations < wanted) & ~((status == FAILED) & (steps < evaluations)), RUNNING, status)

    kept = _keeps_change(ended._replace(status=status, steps=steps), search)
    expected = take_rows(expected, kept)
    failed, at_once = status[kept] == FAILED, ((status == FAILED) & (wanted == 1) & ~again)[kept]
    parts = max(1, kept.sum() * domain.size // _CHUNK_VALUES)
    pieces = zip(np.array_split(row[kept], parts), np.array_split(change_row[kept], parts), strict=True)
    inputs = join_rows(realised(domain, data.take(seeds), ended.change[changes]) for seeds, changes in pieces)
    # Half the search's margin, so that rounding alone rejects nothing that the search accepted.
    verdicts, readings = judge(inputs["x"], np.where(at_once, 0, TIE / 2), expected)
    counted, queued = verdicts.fails | ~failed, np.zeros_like(failed)
    for meter, reading in zip(judge.meters, readings, strict=True):
        queued[counted] |= meter.add([take_rows(reading, counted)])
    queued &= ~failed & (search.queue_l2 is not None)
    if search.queue_l2 is not None:
        queued[queued] = _close(search, data.take(row[kept][queued]), inputs["l2"][queued])
    findings = inputs | {"seed_row": data.first_row + row[kept], "steps": steps[kept]}
    findings |= answered(search.oracle, expected, verdicts.answers, verdicts.finite)
    real = verdicts.fails & failed & ~at_once
    counts = {
        "seeds": (evaluations > 0) & ~again,
        "evaluations": evaluations,
        "findings": real,
        "not_finite": real & ~verdicts.finite,
        "already_failing": at_once,
        "unconfirmed": failed & ~verdicts.fails & ~at_once,
        "out_of_steps": status == SPENT,
        "stalled": status == STALLED,
        "cut_short": (status == RUNNING) & (evaluations > 0),
        "queued": queued,
        "changed": (evaluations > 1) & ~again,
    }
    totals = Counter({name: int(counts[name].sum()) for name in COUNTS})
    resumable = Queued(row[kept][queued], take_rows(expected, queued), ended.change[change_row[kept][queued]])
    tested = {name: findings[name][~failed] for name in ("seed_row", "got")} if search.every_test else None
    return Round(take_rows(findings, real), totals, tested=tested), resumable
