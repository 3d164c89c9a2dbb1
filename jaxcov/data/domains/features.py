"""The domain of a table or a series, from the statistics of its columns and the user's rules."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcov.core.domain import BINARY, SERIES, SERIES_SPAN, TABLE, Domain, PerValue
from jaxcov.core.errors import InputError
from jaxcov.data.dataset import Dataset
from jaxcov.data.domains.base import NO_GROUP, ONE, ZERO, Choices, DomainOptions, Inferred, outer_bounds
from jaxcov.data.domains.columns import ColumnStatistics, is_covered
from jaxcov.data.domains.rules import FeatureRules, holds_rules, read_rules
from jaxcov.data.domains.typed import apply_form, keep_decimals
from jaxcov.data.readers.drebin import may_be_added


class _Columns(NamedTuple):
    """The rules in force for each column, in the data's units."""

    low: Float[np.ndarray, " columns"]
    high: Float[np.ndarray, " columns"]
    step: Float[np.ndarray, " columns"]  # 0 if any number is legal
    levels: Float[np.ndarray, "columns levels"]  # of a category, and otherwise NaN
    group: Int[np.ndarray, " columns"]
    covered: Bool[np.ndarray, " columns"]

    @property
    def category(self) -> Bool[np.ndarray, " columns"]:
        return np.isfinite(self.levels).any(axis=1)

    @property
    def ordered(self) -> Bool[np.ndarray, " columns"]:
        """Marks the columns that a search may move by small steps."""
        return ~self.category & (self.group == NO_GROUP)


def _check_declared(data: Dataset, rules: FeatureRules) -> None:
    """Refuses values that break the rules, as they do under rules in the wrong order or scale."""
    listed = np.flatnonzero(np.isfinite(rules.levels).any(axis=1))
    for first_row, x in data.chunks() if rules.integer.any() or len(listed) else ():
        raw = x * rules.scale + rules.mean
        # Wider values may have been float32 once, as in a CSV file.
        slack = 0.02 + 4 * np.spacing(np.abs(x, dtype="f2" if x.itemsize == 2 else "f4")) * rules.scale
        wrong = rules.integer & (np.abs(raw - raw.round()) > slack)
        wrong[:, listed] |= (
            np.nanmin(np.abs(raw[:, listed, None] - rules.levels[listed]), axis=2, initial=np.inf)
            > slack[:, listed]
        )
        if wrong.any():
            row, column = np.argwhere(wrong)[0]
            description = "has a list of values" if column in listed else "is marked as an integer"
            raise InputError(
                f"{rules.names[column]} {description}, but in row {first_row + row} its raw value "
                f"is {raw[row, column]:g}; list the rules in column order and, for standardised data, "
                "give each feature's mean and scale"
            )


def rules_file(data: Dataset, options: DomainOptions) -> Path | None:
    if options.path and options.path.suffix.lower() != ".txt":
        return options.path
    return Path(data.source) if data.source and holds_rules(Path(data.source)) else None


def _fitted_rules(
    data: Dataset, rules: FeatureRules, whole: Bool[np.ndarray, " columns"], path: Path
) -> FeatureRules:
    """Returns the rules as they apply to this data, which may be raw or standardised."""
    if len(rules.names) != len(whole):
        raise InputError(f"{path} has rules for {len(rules.names)} features, but the data has {len(whole)}")
    for column, (name, ruled) in enumerate(zip(data.features or (), rules.names, strict=False)):
        if name != ruled and name in rules.names:
            raise InputError(f"column {column} of the inputs is {name!r}, but in {path} it is {ruled!r}")
    if data.x.dtype.kind != "f" or (rules.integer.any() and whole[rules.integer].all()):
        rules = rules._replace(mean=np.zeros(len(whole)), scale=np.ones(len(whole)))
    if not data.sparse:
        _check_declared(data, rules)
    return rules if data.x.dtype.kind == "f" else rules._replace(integer=whole)


def _declared_groups(data: Dataset, rules: FeatureRules, group: Int[np.ndarray, " columns"]) -> np.ndarray:
    """Checks the rules' one-hot groups on the data, and returns which of them every row sets."""
    covered = group != NO_GROUP
    for first_row, x in data.chunks() if covered.any() else ():
        on = x * rules.scale + rules.mean > 0.5
        covered &= is_covered(on, group)
        for number in np.unique(group[group != NO_GROUP]):
            if (crowded := on[:, group == number].sum(axis=1) > 1).any():
                raise InputError(
                    f"row {first_row + crowded.argmax()} sets several columns of the one-hot group "
                    f"{rules.groups[number]!r}; correct the group in the rules"
                )
    return covered


def _from_raw(rules: FeatureRules, raw: Float[np.ndarray, "columns ..."]) -> Float[np.ndarray, "columns ..."]:
    return ((raw.T - rules.mean) / rules.scale).T


def _range(
    seen: ColumnStatistics, rules: FeatureRules, inferred: Bool[np.ndarray, " columns"], *, bounded: bool
) -> tuple[Float[np.ndarray, " columns"], Float[np.ndarray, " columns"]]:
    """Returns each column's bounds. Once the user has `bounded` all values, only flags keep inferred ones."""
    # Counts and sizes are never negative, and seldom said not to be.
    least = seen.least * rules.scale + rules.mean
    positive = (np.where(rules.integer, least.round(), least) >= 0) & (not bounded)
    flag = (seen.high == seen.low) | (seen.high - seen.low == seen.step)
    closed = inferred & (flag | (not bounded))
    # A rule that a number only grows, or only shrinks, says that it may pass what the data shows.
    closed_below = closed & (rules.can_grow | flag) & (seen.low >= seen.least)
    low = np.where(closed_below, seen.low, _from_raw(rules, np.where(positive, 0, -np.inf)))
    high = np.where(closed & (rules.can_shrink | flag), seen.high, np.inf)
    return (
        np.where(np.isnan(rules.low), low, _from_raw(rules, rules.low)),
        np.where(np.isnan(rules.high), high, _from_raw(rules, rules.high)),
    )


def _levels(
    seen: ColumnStatistics, rules: FeatureRules, inferred: Bool[np.ndarray, " columns"]
) -> Float[np.ndarray, "columns levels"]:
    """Returns the values of each category: those that the rules list, or else those of the data."""
    looks_like_one = seen.category & inferred & np.isnan(rules.low) & np.isnan(rules.high)
    unlisted = np.isnan(rules.levels).all(axis=1) & (rules.category | looks_like_one)
    if (unknown := unlisted & np.isnan(seen.levels).all(axis=1)).any():
        raise InputError(
            f"{rules.names[unknown.argmax()]} is a category whose values the data does not show in full; "
            "list them in the rules' column values"
        )
    return np.hstack([_from_raw(rules, rules.levels), np.where(unlisted[:, None], seen.levels, np.nan)])


def _groups(
    data: Dataset, seen: ColumnStatistics, rules: FeatureRules, inferred: Bool[np.ndarray, " columns"]
) -> tuple[Int[np.ndarray, " columns"], Bool[np.ndarray, " columns"]]:
    """Returns each column's one-hot group, and whether every row sets a member of it."""
    if not rules.groups:
        return np.where(inferred, seen.group, NO_GROUP), seen.covered
    declared = np.array([rules.groups.index(name) if name else NO_GROUP for name in rules.groups])
    kept = inferred & ~np.isin(seen.group, seen.group[declared != NO_GROUP])
    return np.where(kept, seen.group, declared), (seen.covered & kept) | _declared_groups(
        data, rules, declared
    )


def _anchor(seen: ColumnStatistics) -> Float[np.ndarray, " columns"]:
    """Returns a value of each column that lies on its grid, which a dirty extreme need not."""
    first = seen.levels[:, 0] if seen.levels.size else np.full(len(seen.step), np.nan)
    return np.where(np.isfinite(first), first, np.where(seen.step == 1, seen.least.round(), seen.least))


def _columns(data: Dataset, seen: ColumnStatistics, rules: FeatureRules, options: DomainOptions) -> _Columns:
    """Returns the rules in force. What the user declares goes first, and the statistics fill in the rest."""
    step = np.where(rules.typed, rules.integer / rules.scale, seen.step)
    step = np.maximum(step, 1) if data.x.dtype.kind != "f" else step
    inferred = ~rules.complete & ((step > 0) == (seen.step > 0))
    low, high = np.clip(
        _range(seen, rules, inferred, bounded=bool(options.bounds)), *outer_bounds(data, options.bounds)
    )
    # Bounds move inwards onto the grid, which runs through the values seen.
    anchor, grid = (
        np.where(rules.integer, -rules.mean / rules.scale, _anchor(seen)),
        np.where(step > 0, step, 1),
    )
    low = np.where(step > 0, anchor + np.ceil((low - anchor) / grid - 1e-6) * grid, low)
    high = np.where(step > 0, anchor + np.floor((high - anchor) / grid + 1e-6) * grid, high)
    return _Columns(low, high, step, _levels(seen, rules, inferred), *_groups(data, seen, rules, inferred))


def _choices(columns: _Columns, rules: FeatureRules) -> Choices:
    """Lists a step each way for each ordered column on a grid, and each category of the others."""
    free, movable = rules.can_grow & rules.can_shrink, columns.low < columns.high
    stepped, member = columns.ordered & (columns.step > 0) & movable, columns.group != NO_GROUP
    # Choosing a category clears another, so a group changes only if the rules leave all of it free.
    member &= movable & ~np.isin(columns.group, columns.group[~free])
    listed, level = np.nonzero(np.isfinite(columns.levels) & free[:, None])
    parts = [
        (np.flatnonzero(mask), target[mask], relative)
        for mask, target, relative in (
            (stepped & rules.can_grow, columns.step, True),
            (stepped & rules.can_shrink, -columns.step, True),
            (member, columns.high, False),
            (member & ~columns.covered, columns.low, False),
        )
    ]
    parts.append((listed, columns.levels[listed, level], False))
    place, target = (np.concatenate([part[index] for part in parts]) for index in (0, 1))
    relative = np.concatenate([np.full(len(part[0]), part[2]) for part in parts])
    return Choices(place, target, relative, columns.group)


def _tally(columns: _Columns, rules: FeatureRules) -> str:
    grow, shrink, on_grid = rules.can_grow, rules.can_shrink, columns.ordered & (columns.step > 0)
    flag = on_grid & np.isclose(columns.high - columns.low, columns.step)
    counts = {
        "free": grow & shrink & columns.ordered,
        "grow-only": grow & ~shrink,
        "shrink-only": ~grow & shrink,
        "frozen": ~grow & ~shrink,
        "integer": on_grid & ~flag,
        "yes-or-no": flag,
        "categorical": columns.category,
        "one-hot": columns.group != NO_GROUP,
    }
    return ", ".join(f"{mask.sum():,} {name}" for name, mask in counts.items() if mask.any())


def _order_of(deviations: Float[np.ndarray, " columns"]) -> float:
    """Returns the power of ten nearest to a typical column's deviation: 1 for standardised data."""
    return float(10 ** np.log10(np.median(deviations[deviations > 0])).round()) if deviations.any() else 1.0


def _domain(data: Dataset, seen: ColumnStatistics, columns: _Columns, rules: FeatureRules) -> Domain:
    on_grid, codes = (columns.step > 0) & ~columns.category, np.where(rules.complete, np.nan, seen.code)
    return Domain(
        columns.low,
        columns.high,
        ZERO,
        rules.scale,
        ONE,
        1.0,
        on_grid,
        rules.can_grow & columns.ordered,
        rules.can_shrink & columns.ordered,
        TABLE,
        data.shape,
        eight_bit=data.x.dtype == np.uint8,
        grid=np.where(on_grid & ~rules.integer, columns.step * rules.scale, 1),
        spread=seen.deviation,
        missing=codes if np.isfinite(codes).any() else None,
    )


def table_domain(
    data: Dataset, seen: ColumnStatistics, options: DomainOptions, origin: PerValue, unit: PerValue
) -> Inferred:
    """Infers the domain of a table.

    `origin` and `unit` are the centre and the deviation by which a model standardises the columns.
    """
    names = data.features or tuple(f"feature {index}" for index in range(len(seen.whole)))
    if path := rules_file(data, options):
        stated = read_rules(path)
        rules = _fitted_rules(data, stated, seen.whole, path)
    else:
        stated = rules = FeatureRules.undeclared(names, np.fromiter(map(may_be_added, names), bool))
    rules = apply_form(rules, data.form) if data.form else rules
    if options.domain_version == 1:
        rules = rules._replace(typed=rules.typed | bool(path), complete=np.ones(len(names), bool))
    columns, basis = (
        _columns(data, seen, rules, options),
        f"rules from {path.name}" if path else "no file of rules",
    )
    domain = _domain(data, seen, columns, rules)
    domain = keep_decimals(domain, data.form) if data.form else domain
    zeros_and_ones = seen.whole.all() and seen.least.min() >= 0 and seen.most.max() <= 1
    if zeros_and_ones and columns.ordered.all() and not ((rules.low < 0) | (rules.high > 1)).any():
        low, high = np.nan_to_num(rules.low, nan=0), np.nan_to_num(rules.high, nan=1)
        domain = domain.replace(kind=BINARY, low=low, high=high, eight_bit=False, spread=1.0)
        description = f"{len(names):,} binary features ({rules.can_grow.sum():,} may be added; {basis})"
        return Inferred(domain, description, rules.names, path, statistics=seen)
    # Rows that are all alike show no deviation, so the model's own standardisation stands in for it.
    spread = seen.deviation if seen.deviation.any() else np.broadcast_to(unit, len(names))
    standardised = bool((stated.scale != 1).any() and ((rules.scale != 1).any() or np.any(unit != 1)))
    domain = domain.replace(
        origin=origin if data.x.dtype.itemsize > 4 else ZERO,
        unit=unit,
        span=1.0 if standardised else _order_of(spread / unit),
        spread=spread,
    )
    description = f"{len(names):,} features ({_tally(columns, rules)}; {basis})"
    return Inferred(domain, description, rules.names, path, _choices(columns, rules), standardised, seen)


def series_domain(
    data: Dataset, seen: ColumnStatistics, options: DomainOptions, channel_axis: int, padding: float | None
) -> Inferred:
    """Infers the domain of a series. Each channel is treated as a column whose rules hold at every step."""
    shape, count = (*data.shape, 1, 1)[:3], len(seen.whole)
    step, channel = np.indices(shape[:2]).reshape(2, -1)[:: 1 if channel_axis else -1]
    rules = FeatureRules.undeclared(tuple(f"channel {n}" for n in range(count)), np.ones(count, bool))
    columns = _columns(data, seen, rules, options)
    tally, domain = _tally(columns, rules), _domain(data, seen, columns, rules)
    domain = domain if seen.deviation.any() else domain.replace(spread=np.ones(count))
    per_channel = ("low", "high", "integer", "can_grow", "can_shrink", "grid", "spread")
    domain = domain.replace(
        **{name: getattr(domain, name)[channel] for name in per_channel},
        scale=ONE,
        missing=None if domain.missing is None else domain.missing[channel],
        span=SERIES_SPAN * float(seen.deviation.max()) or 1.0,
        kind=SERIES,
        channel_axis=channel_axis,
        shape=shape,
        padding=padding,
    )
    everywhere = _Columns(*(part[channel] for part in columns))
    group = np.where(everywhere.group == NO_GROUP, NO_GROUP, everywhere.group + count * step)
    own = data.channels or rules.names
    names = tuple(f"step {t}, {own[c]}" for t, c in zip(step.tolist(), channel.tolist(), strict=True))
    choices = _choices(
        everywhere._replace(group=group), FeatureRules.undeclared(names, rules.can_grow[channel])
    )
    description = (
        f"series of {step.max() + 1:,} steps with {count:,} channel{'s' if count > 1 else ''} ({tally}"
    )
    description += "".join(f"; {remark}" for remark in data.remarks)
    description += ")" if padding is None else f"; padding {padding:g})"
    return Inferred(domain, description, names, None, choices, statistics=seen)
