"""Moves failures towards their seeds for as long as they still fail."""

from typing import Any

import numpy as np
from jaxtyping import Int

from jaxcov.core.buffers import take_rows
from jaxcov.data.dataset import Rows
from jaxcov.search.auto.attack import Attack, Flags, Vectors
from jaxcov.search.judge import Judge
from jaxcov.search.oracles import TIE


def shrunk(
    tactic: Attack, judge: Judge, seeds: Rows, vectors: Vectors, expected: Any, budget: float
) -> tuple[Vectors, int]:
    """It leaves out each part in turn, and then bisects the scale of the rest. Also gives the evaluations."""
    domain, vectors, evaluations = judge.domain, vectors.copy(), 0

    def fail(rows: Int[np.ndarray, " b"], tried: Vectors) -> Flags:
        nonlocal evaluations
        fails, paid = np.zeros(len(rows), bool), int(min(len(rows), budget - evaluations))
        if paid and not judge.is_overdue():
            rows, evaluations = rows[:paid], evaluations + paid
            x = domain.realise(seeds[rows], tactic.changes(domain, seeds[rows], tried[:paid]))
            fails[:paid] = judge(x, TIE, take_rows(expected, rows))[0].fails
        return fails

    rows, part = np.arange(len(seeds)), np.zeros(len(seeds), int)
    for _ in range(tactic.drops):
        tried, has = tactic.without(domain, seeds[rows], vectors[rows], part[rows])
        if not len(rows := rows[has]):
            break
        fails = fail(rows, tried[has])
        vectors[rows[fails]] = tried[has][fails]
        part[rows[~fails]] += 1

    low, high = np.zeros(len(seeds), np.float32), np.ones(len(seeds), np.float32)
    resolution = tactic.resolution(domain, vectors)
    for _ in range(tactic.halvings):
        if not len(rows := np.flatnonzero(high - low > resolution)):
            break
        middle = (low + high)[rows] / 2
        fails = fail(rows, vectors[rows] * middle[:, None])
        high[rows[fails]], low[rows[~fails]] = middle[fails], middle[~fails]
    return vectors * high[:, None], evaluations
