"""Statistics of each column of a sample that outliers and codes for missing values do not disturb."""

import numpy as np
from jaxtyping import Bool, Float, Shaped

Columns = Shaped[np.ndarray, "rows columns"]
Mask = Bool[np.ndarray, "rows columns"]

MOST_LEVELS = 12  # of a rating or a category
REPEATS = 3  # a value that occurs this often does not do so by chance

_FENCE = 10  # median distances from the median; 6.7 standard deviations of a normal distribution


def _median(x: Columns, kept: Mask) -> Float[np.ndarray, "1 columns"]:
    """Returns the lower median of the values that are kept, or infinity if none is."""
    ordered = np.sort(np.where(kept, x, np.inf), axis=0)
    return np.take_along_axis(ordered, np.maximum(kept.sum(axis=0, keepdims=True) - 1, 0) // 2, axis=0)


def _near(x: Columns, kept: Mask) -> Mask:
    distance = np.abs(x - _median(x, kept))
    # Values at the median are left out, or a column that is mostly 0 would admit nothing else.
    return distance <= _FENCE * _median(distance, kept & (distance > 0))


def first_of_each(ordered: Columns) -> Mask:
    """Marks the first occurrence of each value in sorted columns."""
    return np.diff(ordered, axis=0, prepend=-np.inf) > 0


def missing_codes(ordered: Columns) -> Float[np.ndarray, " columns"]:
    """Returns the value that stands for "missing" in each sorted column, or NaN where none does.

    It is an extreme of a column of many values: its only negative one, or one that recurs far from the rest.
    """
    first = first_of_each(ordered)
    rank, count = first.cumsum(axis=0), first.sum(axis=0)

    def distinct(place: np.ndarray) -> Float[np.ndarray, " columns"]:
        return np.take_along_axis(ordered, (rank >= place).argmax(axis=0)[None], axis=0)[0]

    least, second, last_but_one, most = ordered[0], distinct(np.array(2)), distinct(count - 1), ordered[-1]
    middle_half = distinct(3 * count // 4) - distinct(count // 4)
    below = ((ordered == least).sum(axis=0) >= REPEATS) & (second - least > middle_half)
    below |= (least < 0) & (second >= 0) & (least % 1 == 0)
    above = ((ordered == most).sum(axis=0) >= REPEATS) & (most - last_but_one > middle_half)
    return np.where(count > MOST_LEVELS, np.where(below, least, np.where(above, most, np.nan)), np.nan)


def inliers(ordered: Columns) -> Mask:
    """Marks the values of sorted columns that are no outliers.

    The first fence counts each distinct value once, so it removes a code such as -9999 however often that
    occurs. The second removes the far end of a long tail.
    """
    known = ordered != missing_codes(ordered)
    kept = known & _near(ordered, known & first_of_each(ordered))
    return kept & _near(ordered, kept)


def moments(x: Columns) -> tuple[Float[np.ndarray, " columns"], Float[np.ndarray, " columns"]]:
    """Returns each column's mean and standard deviation without its outliers."""
    ordered = np.sort(x.astype(float), axis=0)
    kept, middle = inliers(ordered), ordered[(len(ordered) - 1) // 2]
    # Measured from a value of the column, so that a constant one has a deviation of exactly 0.
    offsets = ordered - middle
    return middle + offsets.mean(axis=0, where=kept), offsets.std(axis=0, where=kept)


def extent(x: Columns) -> tuple[Float[np.ndarray, " columns"], Float[np.ndarray, " columns"]]:
    """Returns each column's least and greatest value without its outliers."""
    ordered = np.sort(x.astype(float), axis=0)
    kept = _near(ordered, first_of_each(ordered))
    return ordered.min(axis=0, where=kept, initial=np.inf), ordered.max(axis=0, where=kept, initial=-np.inf)
