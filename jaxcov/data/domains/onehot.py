"""Finds the columns of a table that encode one category together."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Int

from jaxcov.data.domains.base import NO_GROUP

Flags = Bool[np.ndarray, "rows columns"]

_PREFIX = re.compile(r"(.+?)(_|=|\.|:|-| )")
_MOST_SCATTERED = 512  # columns among which groups are sought whose members are not neighbours
# How unlikely it must be, as a natural logarithm, that columns never overlap by chance.
_COVERING, _PARTIAL = 2.0, 8.0


def _log_choices(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def _surprise(on: Flags) -> float:
    """Returns −log of the chance that independent columns, as often set as these, never overlap."""
    rows, taken, total = len(on), 0, 0.0
    for count in on.sum(axis=0).tolist():
        total += _log_choices(rows, count) - _log_choices(rows - taken, count)
        taken += count
    return total


def _by_name(on: Flags, columns: list[int], names: Sequence[str]) -> Iterator[list[int]]:
    """Yields the columns that begin alike, as `colour_red` and `colour_blue` do, and never overlap."""
    by_prefix = defaultdict(list)
    for column in columns:
        for match in _PREFIX.finditer(names[column]) if "::" not in names[column] else ():
            by_prefix[names[column][: match.end()]].append(column)
    for prefix in sorted(by_prefix, key=len):
        if on[:, by_prefix[prefix]].sum(axis=1).max() <= 1:
            yield by_prefix[prefix]


def _run_from(on: Flags, columns: Sequence[int], *, skip: bool) -> list[int]:
    """Returns the first column with those after it that overlap none before them."""
    members, covered = [columns[0]], on[:, columns[0]].copy()
    for column in columns[1:]:
        if not (covered & on[:, column]).any():
            members.append(column)
            covered |= on[:, column]
        elif not skip:
            break
    return members


def one_hot_groups(on: Flags, names: Sequence[str] | None, dirty: int = 0) -> Int[np.ndarray, " columns"]:
    """Returns each column's group, as the number of its first member, or `NO_GROUP`.

    `on` marks where a column of two values has its higher one. At most one member of a group is set in a row;
    none is where an encoder has dropped a category, or in one of at most so many `dirty` rows.
    """
    on, group = np.asfortranarray(on), np.full(on.shape[1], NO_GROUP)
    counts = on.sum(axis=0)
    tries = math.log(max(int(np.count_nonzero(counts)), 1))

    def free() -> list[int]:
        return np.flatnonzero((group == NO_GROUP) & (counts > 0)).tolist()

    def take(members: list[int]) -> None:
        if len(members) > 1 and (group[members] == NO_GROUP).all():
            group[members] = min(members)

    def search(columns: list[int], *, covering: bool, scattered: bool) -> None:
        for start, column in enumerate(columns):
            if group[column] != NO_GROUP:
                continue
            later = [c for c in columns[start:] if group[c] == NO_GROUP] if scattered else columns[start:]
            members = _run_from(on, later, skip=scattered)
            if len(members) < 2 or (covering and counts[members].sum() < len(on) - dirty):
                continue
            needed = _COVERING if covering and not scattered else _PARTIAL
            if _surprise(on[:, members]) > needed + tries * (len(members) if scattered else 1):
                take(members)

    for members in _by_name(on, free(), names) if names else ():
        take(members)
    search(free(), covering=True, scattered=False)
    if len(free()) <= _MOST_SCATTERED:
        search(sorted(free(), key=lambda column: -counts[column]), covering=True, scattered=True)
    search(free(), covering=False, scattered=False)
    return group
