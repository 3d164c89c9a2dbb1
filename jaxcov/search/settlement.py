"""Turns the lanes that a round ended into findings. Nothing that the search claims is taken on trust."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from jaxcov.data.dataset import Dataset, Rows
from jaxcov.data.domain import TABLE, Domain
from jaxcov.devices.lanes import joined, rows_of
from jaxcov.search.judge import Judge
from jaxcov.search.oracles import TIE
from jaxcov.search.step import FAILED, RUNNING, SPENT, STALLED, Search

Findings = dict[str, np.ndarray]  # columns with one row for each finding
DISAGREEMENT, NOT_FINITE = "disagreement", "not_finite"
COUNTS = (
    "seeds",
    "evaluations",
    "findings",
    "not_finite",
    "already_failing",
    "unconfirmed",
    "out_of_steps",
    "stalled",
    "cut_short",
)

_CHUNK_VALUES = 2**20  # realised at once, in float64


class Outcome(NamedTuple):
    row: Int[np.ndarray, " b"]  # of the seed in the data set
    status: Int[np.ndarray, " b"]
    evaluations: Int[np.ndarray, " b"]
    steps: Int[np.ndarray, " b"]
    expected: Shaped[np.ndarray, "b ..."]
    change: Float[np.ndarray, "failed ..."]  # of the failed lanes alone

    @classmethod
    def of(cls, row: Int[np.ndarray, " b"], progress: Any) -> "Outcome":
        change = progress.change[progress.status == FAILED]
        return cls(row, progress.status, progress.evaluations, progress.steps, progress.expected, change)


class Round(NamedTuple):
    findings: Findings
    counts: Counter[str]


def _realised(domain: Domain, seeds: Rows, change: Float[np.ndarray, "b values"]) -> Findings:
    x = domain.realise(seeds, change)
    exact = {"raw_change": domain.snap(change)} if domain.kind == TABLE else {}
    return {"x": x, **domain.distances(seeds, x), **exact}


def settle(outcomes: Sequence[Outcome], data: Dataset, search: Search, judge: Judge, budget: float) -> Round:
    """Spends `budget` on the seeds in their order, as a loop over one seed at a time would."""
    ended, domain = joined(outcomes), search.domain
    order, change_row = np.argsort(ended.row), np.cumsum(ended.status == FAILED) - 1
    row, status, wanted, steps, expected, change_row = rows_of((*ended[:-1], change_row), order)
    evaluations = np.clip(budget - (np.cumsum(wanted) - wanted), 0, wanted).astype(int)
    status = np.where(evaluations < wanted, RUNNING, status)

    failed = status == FAILED
    at_once, parts = evaluations[failed] == 1, max(1, failed.sum() * domain.size // _CHUNK_VALUES)
    pieces = zip(np.array_split(row[failed], parts), np.array_split(change_row[failed], parts), strict=True)
    inputs = joined(_realised(domain, data.take(seeds), ended.change[changes]) for seeds, changes in pieces)
    # Half the search's margin, so that rounding alone rejects nothing that the search accepted.
    verdicts = judge(inputs["x"], np.where(at_once, 0, TIE / 2), record=True)
    findings = {
        **inputs,
        "seed_row": data.first_row + row[failed],
        "expected": expected[failed],
        "got": verdicts.answers,
        "odd_model": search.oracle.odd_model(verdicts.answers),
        "kind": np.where(verdicts.finite, DISAGREEMENT, NOT_FINITE),
        "steps": steps[failed],
    }
    real = verdicts.fails & ~at_once
    counts = {
        "seeds": evaluations > 0,
        "evaluations": evaluations,
        "findings": real,
        "not_finite": real & ~verdicts.finite,
        "already_failing": at_once,
        "unconfirmed": ~verdicts.fails & ~at_once,
        "out_of_steps": status == SPENT,
        "stalled": status == STALLED,
        "cut_short": (status == RUNNING) & (evaluations > 0),
    }
    totals = Counter({name: int(counts[name].sum()) for name in COUNTS})
    return Round(rows_of(findings, real), totals)
