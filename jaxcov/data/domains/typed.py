"""The statistics of a table whose form tells its categories and its missing values."""

from collections.abc import Sequence

import numpy as np

from jaxcov.core.domain import Domain
from jaxcov.data.domains.columns import ColumnStatistics, column_statistics
from jaxcov.data.domains.rules import FeatureRules
from jaxcov.data.tables.form import MISSING_CODE, Matrix, TableForm

_NO_FLAG = 2.0  # a constant that joins no one-hot group


def apply_form(rules: FeatureRules, form: TableForm) -> FeatureRules:
    """Returns rules under which no search treats the code of a string, a name or a date as a quantity."""
    free = ~form.frozen
    return rules._replace(
        can_grow=rules.can_grow & free,
        can_shrink=rules.can_shrink & free,
        category=rules.category | form.categories,
    )


def keep_decimals(domain: Domain, form: TableForm) -> Domain:
    """Returns the domain in which a fraction changes by whole multiples of its last decimal place."""
    last = np.array([10.0 ** -(each.decimals or np.nan) for each in form.columns])
    rounded = np.isfinite(last) & ~domain.integer
    return domain.replace(
        integer=domain.integer | rounded, grid=np.where(rounded, last * domain.scale, domain.grid)
    )


def typed_statistics(x: Matrix, names: Sequence[str] | None, form: TableForm) -> ColumnStatistics:
    """Returns what the known values of the rows `x` show. A category has the values that occur in them."""
    known = [column[column != MISSING_CODE] for column in x.T]
    category = form.categories
    filled = np.where(category | form.frozen, _NO_FLAG, x)
    for column, values in zip(filled.T, known, strict=True):
        missing = column == MISSING_CODE
        column[missing] = np.resize(values, missing.sum())
    seen = column_statistics(filled.astype(x.dtype), names)
    found = {
        int(place): np.unique(known[place] if len(known[place]) else 0.0)
        for place in np.flatnonzero(category)
    }
    more = max(map(len, found.values()), default=0) - seen.levels.shape[1]
    levels = np.pad(seen.levels, ((0, 0), (0, max(more, 0))), constant_values=np.nan)
    low, high = seen.low.copy(), seen.high.copy()
    for place, values in found.items():
        levels[place, : len(values)], low[place], high[place] = values, values[0], values[-1]
    return seen._replace(
        least=np.where(category, low, seen.least),
        most=np.where(category, high, seen.most),
        low=low,
        high=high,
        levels=levels,
        category=seen.category | category,
        code=np.where((x == MISSING_CODE).any(axis=0), MISSING_CODE, seen.code),
    )
