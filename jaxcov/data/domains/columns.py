"""What a sample shows about each column of a table, or each channel of a series."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcov.data import robust
from jaxcov.data.domains.base import NO_GROUP
from jaxcov.data.domains.onehot import one_hot_groups

ENOUGH_ROWS = 20  # with fewer, a value that is missing from a column tells nothing

_MOST_LEVELS = 12  # of a rating or a category
_REPEATS = 3  # a value that occurs this often does not do so by chance
_MOST_GROUPED = 4096  # columns among which one-hot groups are sought


class ColumnStatistics(NamedTuple):
    """In the data's units."""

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

    @classmethod
    def unstructured(cls, least: np.ndarray, most: np.ndarray, whole: np.ndarray) -> "ColumnStatistics":
        """Returns the statistics of columns that show nothing but their sign and whether they are whole."""
        count = len(least)
        no, low = np.zeros(count, bool), np.where(least >= 0, 0, -np.inf)
        levels, group = np.zeros((count, 0)), np.full(count, NO_GROUP)
        high, deviation = np.full(count, np.inf), np.ones(count)
        return cls(least, most, whole, deviation, low, high, whole * 1.0, levels, no, group, no)


def _with_levels(found: ColumnStatistics, ordered: robust.Columns, rounding: float) -> ColumnStatistics:
    """Adds the flags, ratings and categories: columns whose few values all recur."""
    rows, first = len(ordered), robust.first_of_each(ordered)
    levels, step = np.full((ordered.shape[1], _MOST_LEVELS), np.nan), found.step.copy()
    category = found.category.copy()
    for column in np.flatnonzero(first.sum(axis=0) <= min(_MOST_LEVELS, rows // 4)).tolist():
        values, counts = np.unique(ordered[:, column], return_counts=True)
        # The share of values that occur once estimates that of the values not yet seen (Good and Turing).
        if len(values) == 1 or (len(values) > 2 and np.count_nonzero(counts == 1) > rows // 50):
            continue
        levels[column, : len(values)], gaps = values, np.diff(values)
        if np.ptp(gaps) <= gaps.min() / 100 + 4 * rounding * np.abs(values).max():
            step[column] = gaps.mean()
        else:
            category[column] = counts.min() >= _REPEATS
    return found._replace(levels=levels, step=step, category=category)


def _with_bounds(found: ColumnStatistics, ordered: robust.Columns) -> ColumnStatistics:
    """A column of few values stays within them. Any other stops at an extreme where rows pile up."""
    few = (found.step > 0) | found.category
    few &= robust.first_of_each(ordered).sum(axis=0) <= _MOST_LEVELS
    closed_below = few | (ordered[_REPEATS - 1] == found.least)
    closed_above = few | (ordered[-_REPEATS] == found.most)
    varies, share = found.least < found.most, (found.least >= 0) & (found.most <= 1)
    low = np.where(closed_below & varies, found.least, found.low)
    high = np.where(closed_above & varies, found.most, np.where(share, 1, np.inf))
    return found._replace(low=low, high=high)


def is_covered(on: Bool[np.ndarray, "rows columns"], group: Int[np.ndarray, " columns"]) -> np.ndarray:
    """Marks the columns of the groups in which every row sets a member."""
    totals = np.bincount(group - NO_GROUP, on.sum(axis=0))
    return (group != NO_GROUP) & (totals[group - NO_GROUP] == len(on))


def column_statistics(x: np.ndarray, names: Sequence[str] | None = None) -> ColumnStatistics:
    """Returns what the rows of `x`, a matrix of finite numbers, show about its columns."""
    ordered = np.sort(x.astype(float), axis=0)
    found = ColumnStatistics.unstructured(ordered[0], ordered[-1], (ordered == ordered.round()).all(axis=0))
    found = found._replace(deviation=robust.moments(ordered)[1])
    two_valued = ((ordered == found.least) | (ordered == found.most)).all(axis=0) & (found.least < found.most)
    if len(x) >= ENOUGH_ROWS:
        # Wider numbers may have been float32 once, as in a CSV file.
        rounding = float(np.finfo(np.float16 if x.dtype == np.float16 else np.float32).eps)
        found = _with_bounds(_with_levels(found, ordered, rounding), ordered)
    else:
        two_valued &= (found.least == 0) & (found.most == 1)
        found = found._replace(high=np.where(two_valued, 1, found.high))
    if not 1 < two_valued.sum() <= _MOST_GROUPED:
        return found
    on = (x == found.most) & two_valued
    group = one_hot_groups(on, names)
    # Beside a group, a constant flag may be a category that no row has.
    unseen = (found.least == found.most) & np.isin(found.least, (0, 1)) & (group != NO_GROUP).any()
    low, high = (np.where(unseen, found.least, bound) for bound in (found.low, found.high))
    return found._replace(low=low, high=high, group=group, covered=is_covered(on, group))
