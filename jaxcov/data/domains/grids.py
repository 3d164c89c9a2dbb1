"""Finds evenly spaced levels among floats that were once whole numbers."""

import numpy as np

FEWEST_LEVELS = 32  # fewer distinct values may lie on some grid by chance


def rounding_of(dtype: np.dtype) -> float:
    """Returns the relative error of stored values. Wider numbers may have been float32 once."""
    return float(np.finfo(np.float16).eps if dtype == np.float16 else 4 * np.finfo(np.float32).eps)


def is_on_grid(offsets: np.ndarray, grid: float, rounding: float) -> bool:
    steps = offsets / grid
    return rounding < 0.4 * grid and bool(np.abs(steps - steps.round()).max() <= 0.01 + rounding / grid)


def find_grid(values: np.ndarray, rounding: float, most_steps: int) -> float:
    """Returns the spacing of at most so many steps on which all values lie, or 0 if there is none."""
    distinct = np.unique(values)
    gaps = np.diff(distinct)
    # A level may be stored as several neighbouring numbers.
    gaps = np.diff(distinct[np.append(True, gaps > max(rounding, np.ptp(distinct) / (50 * most_steps)))])
    if not FEWEST_LEVELS <= len(gaps) <= most_steps:
        return 0.0
    single = gaps[gaps < 1.5 * gaps.min()].mean()
    steps = np.round(gaps / single).sum()
    grid = float(np.ptp(distinct) / steps)
    return grid if steps <= most_steps and is_on_grid(distinct - distinct[0], grid, rounding) else 0.0
