"""Finds lines that sum a table up, which must not be read as rows of data."""

import re
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float

from jaxcov.core.errors import InputError
from jaxcov.data.dataset import evenly_spaced

LAST_ROWS = 8  # among which a footer is looked for

_SUMMARY = re.compile(
    r"((grand|sub|column|overall)[- ]?)?"
    r"(totals?|sums?|means?|averages?|avg|median|std|st\.? ?dev|summe|gesamt)\W*(\(.*\)\W*)?",
    re.IGNORECASE,
)
_COMPARED_COLUMNS = 16
_ROUNDING = 0.01  # of a column's standard deviation


def is_summary(cell: str) -> bool:
    return bool(_SUMMARY.fullmatch(cell.strip()))


def footer_error(where: str, evidence: str) -> InputError:
    return InputError(
        f"{where} {evidence}, so it may sum up the rows; remove such lines, leave out the last N with "
        "--footer=N, or give --footer=0 to read every line as data"
    )


def check_last_words(cells: Sequence[str], describe: Callable[[int], str], *, first: bool) -> None:
    """Refuses a word such as Total among a column's last cells, unless it is as usual there as a class."""
    for row in range(max(len(cells) - LAST_ROWS, 1), len(cells)):
        if is_summary(cells[row]) and list(cells).count(cells[row]) == 1:
            raise footer_error(describe(row), f"{'begins with' if first else 'holds'} {cells[row]!r}")


def check_last_values(x: Float[np.ndarray, "rows columns"], describe: Callable[[int], str]) -> None:
    """Refuses a last row that holds the sums or the means of the rows above it, whatever it is called."""
    values = np.asarray(x[:, evenly_spaced(x.shape[1], _COMPARED_COLUMNS)], float)
    for row in range(len(values) - 1, max(len(values) - 4, 2), -1):
        above = values[:row]
        with np.errstate(all="ignore"):  # a NaN or an infinity is reported later
            spread = above.std(axis=0)
            figures = {"sums": above.sum(axis=0), "means": above.mean(axis=0)}
            varies = spread > 0
            # Few numbers may agree by chance, and so may a sparse row with the means.
            if np.count_nonzero(values[row, varies]) < (2 if row >= 10 else 3):
                continue
            for name, figure in figures.items():
                if (np.abs(values[row] - figure) <= _ROUNDING * spread + 1e-5 * np.abs(figure)).all():
                    raise footer_error(describe(row), f"holds the {name} of the columns")
