"""Figures that compare two points of a sweep, repeat by repeat."""

from collections.abc import Iterator

from experiments.papers.driver import estimate
from jaxcov.jobs.sweep.results import Estimate, Result


def _pairs(ours: Result, theirs: Result, metric: str) -> Iterator[tuple[float, float]]:
    return ((a.values[metric], b.values[metric]) for a, b in zip(ours.outcomes, theirs.outcomes, strict=True))


def gain(ours: Result, theirs: Result, metric: str) -> Estimate:
    return estimate([a - b for a, b in _pairs(ours, theirs, metric)])


def ratio(ours: Result, theirs: Result, metric: str) -> Estimate | None:
    """None if theirs is ever 0, since a mean of the other repeats would be too low."""
    pairs = list(_pairs(ours, theirs, metric))
    return estimate([a / b for a, b in pairs]) if all(b for _, b in pairs) else None
