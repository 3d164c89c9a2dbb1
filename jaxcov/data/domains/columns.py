"""What a sample shows about each column of a table, or each channel of a series."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcov.data.domains import robust
from jaxcov.data.domains.base import NO_GROUP
from jaxcov.data.domains.grids import find_grid, rounding_of
from jaxcov.data.domains.onehot import one_hot_groups
from jaxcov.data.domains.robust import MOST_LEVELS, REPEATS

ENOUGH_ROWS = 20  # with fewer, a value that is missing from a column tells nothing

_STRAY = 50  # one row in so many may be dirty, imputed or of a rare category
_MOST_STEPS = 1000  # of the grid of a standardised whole number
_MOST_GROUPED = 4096  # columns among which one-hot groups and grids are sought


class ColumnStatistics(NamedTuple):
    """What a sample shows about each column, in the data's units."""

    least: Float[np.ndarray, " columns"]
    most: Float[np.ndarray, " columns"]
    whole: Bool[np.ndarray, " columns"]
    deviation: Float[np.ndarray, " columns"]  # without outliers
    low: Float[np.ndarray, " columns"]  # the bounds that the values show, which may be infinite
    high: Float[np.ndarray, " columns"]
    step: Float[np.ndarray, " columns"]  # between the legal values, or 0 if any number is legal
    levels: Float[np.ndarray, "columns levels"]  # the values of a column that has few, filled up with NaN
    category: Bool[np.ndarray, " columns"]  # those values are unevenly spaced, and no others are legal
    group: Int[np.ndarray, " columns"]  # of one-hot columns
    covered: Bool[np.ndarray, " columns"]  # each row sets a member of the column's group
    code: Float[np.ndarray, " columns"]  # that stands for a missing value, or NaN; the others leave it out

    @classmethod
    def unstructured(cls, least: np.ndarray, most: np.ndarray, whole: np.ndarray) -> "ColumnStatistics":
        """Returns the statistics of columns that show nothing but their sign and whether they are whole."""
        count = len(least)
        no, low = np.zeros(count, bool), np.where(least >= 0, 0, -np.inf)
        levels, group = np.zeros((count, 0)), np.full(count, NO_GROUP)
        high, deviation = np.full(count, np.inf), np.ones(count)
        return cls(
            least, most, whole, deviation, low, high, whole * 1.0, levels, no, group, no, high * np.nan
        )


def _usual_values(column: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " levels"] | None:
    """Returns the few values that nearly all rows have, or None if there are no such."""
    values, counts = np.unique(column, return_counts=True)
    if len(values) <= 2:
        return values
    # The share of the rare values estimates that of the values not yet seen (Good and Turing).
    common, stray = counts >= (REPEATS if len(column) >= 2 * _STRAY else 2), len(column) // _STRAY
    if counts[~common].sum() > stray or not 2 <= common.sum() <= min(MOST_LEVELS, len(column) // 4):
        return None
    usual = values[common]
    # A flag stays one beside a code for missing values.
    kept = usual[robust.inliers(usual[:, None])[:, 0]]
    return kept if len(kept) == 2 else usual


def _with_levels(found: ColumnStatistics, ordered: robust.Columns, rounding: float) -> ColumnStatistics:
    """Adds the flags, ratings and categories, which stay within their values."""
    levels = np.full((ordered.shape[1], MOST_LEVELS), np.nan)
    step, category, low, high = (part.copy() for part in (found.step, found.category, found.low, found.high))
    distinct = robust.first_of_each(ordered).sum(axis=0)
    for column in np.flatnonzero(
        (distinct > 1) & (distinct <= MOST_LEVELS + len(ordered) // _STRAY)
    ).tolist():
        if (values := _usual_values(ordered[:, column])) is None:
            continue
        levels[column, : len(values)], low[column], high[column] = values, values[0], values[-1]
        gaps = np.diff(values)
        if np.ptp(gaps) <= gaps.min() / 100 + rounding * np.abs(values).max():
            step[column] = gaps.mean()
        else:
            category[column] = True
    return found._replace(levels=levels, step=step, category=category, low=low, high=high)


def _with_grids(found: ColumnStatistics, ordered: robust.Columns, rounding: float) -> ColumnStatistics:
    """Adds the whole numbers of many values, also those with a few imputed rows and the standardised ones."""
    step = np.where((ordered != ordered.round()).sum(axis=0) <= len(ordered) // _STRAY, 1.0, 0.0)
    step = np.where(found.deviation >= 1, step, found.step)
    repeating = (step == 0) & (robust.first_of_each(ordered).sum(axis=0) <= len(ordered) // 2)
    for column in np.flatnonzero(repeating)[:_MOST_GROUPED].tolist():
        values = ordered[:, column]
        grid = find_grid(values, rounding * np.abs(values).max(), _MOST_STEPS)
        # Decimal places are the precision of a measurement, and a coarse grid may be that too.
        if 0 < grid <= found.deviation[column] / 10 and abs(np.log10(grid) - round(np.log10(grid))) > 1e-3:
            step[column] = grid
    return found._replace(step=step)


def _with_bounds(found: ColumnStatistics, ordered: robust.Columns) -> ColumnStatistics:
    """Bounds a column at an extreme where rows pile up, and at both if it has a few whole values."""
    few = found.whole & (robust.first_of_each(ordered).sum(axis=0) <= MOST_LEVELS)
    closed_below = few | (ordered[REPEATS - 1] == found.least)
    closed_above = few | (ordered[-REPEATS] == found.most)
    varies, share = found.least < found.most, (found.least >= 0) & (found.most <= 1)
    low = np.where(closed_below & varies, found.least, found.low)
    high = np.where(closed_above & varies, found.most, np.where(share, 1, np.inf))
    return found._replace(low=low, high=high)


def is_covered(on: Bool[np.ndarray, "rows columns"], group: Int[np.ndarray, " columns"]) -> np.ndarray:
    """Marks the columns of the groups in which every row, but for a few dirty ones, sets a member."""
    totals = np.bincount(group - NO_GROUP, on.sum(axis=0))
    return (group != NO_GROUP) & (totals[group - NO_GROUP] >= len(on) - len(on) // _STRAY)


def _with_groups(
    found: ColumnStatistics, x: np.ndarray, flags: Bool[np.ndarray, " columns"], names: Sequence[str] | None
) -> ColumnStatistics:
    on = (x == found.high) & flags
    group = one_hot_groups(on, names, len(x) // _STRAY)
    # Beside a group, a constant flag may be a category that no row has.
    unseen = (found.least == found.most) & np.isin(found.least, (0, 1)) & (group != NO_GROUP).any()
    low, high = (np.where(unseen, found.least, bound) for bound in (found.low, found.high))
    return found._replace(low=low, high=high, group=group, covered=is_covered(on, group))


def column_statistics(x: np.ndarray, names: Sequence[str] | None = None) -> ColumnStatistics:
    """Returns what the rows of `x`, a matrix of finite numbers, show about its columns."""
    ordered = np.sort(x.astype(float), axis=0)
    deviation, code = robust.moments(ordered)[1], robust.missing_codes(ordered)
    # A code counts as the nearest true value.
    known = ordered != code
    ordered = ordered.clip(
        ordered.min(axis=0, where=known, initial=np.inf), ordered.max(axis=0, where=known, initial=-np.inf)
    )
    found = ColumnStatistics.unstructured(ordered[0], ordered[-1], (ordered == ordered.round()).all(axis=0))
    found = found._replace(deviation=deviation, code=code)
    if len(x) >= ENOUGH_ROWS:
        rounding = rounding_of(x.dtype)
        found = _with_levels(_with_bounds(_with_grids(found, ordered, rounding), ordered), ordered, rounding)
        flags = np.isfinite(found.levels).sum(axis=1) == 2
    else:
        flags = found.whole & (found.least == 0) & (found.most == 1)
        found = found._replace(high=np.where(flags, 1, found.high))
    return _with_groups(found, x, flags, names) if 1 < flags.sum() <= _MOST_GROUPED else found
