"""The user's rules for the features of a table, from a CSV file or an `.npz` archive."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxcov.core.errors import InputError, choose
from jaxcov.core.files import reading
from jaxcov.data.readers.arrays import open_npz
from jaxcov.data.tables.columns import PROSE
from jaxcov.data.tables.formats import read_keyed_rows
from jaxcov.data.tables.numerals import Notation, is_number

# For each rule: may the feature grow, may it shrink?
_RULES = {"free": (True, True), "grow": (True, False), "shrink": (False, True), "frozen": (False, False)}
_RULES |= {"grow-only": _RULES["grow"], "shrink-only": _RULES["shrink"]}
_ANSWERS = dict.fromkeys(("yes", "true", "1", "y", "x"), True) | dict.fromkeys(
    ("no", "false", "0", "n"), False
)
_NUMBERS = {"mean": 0.0, "scale": 1.0, "min": math.nan, "max": math.nan}
_TYPES = ("number", "integer", "flag", "category")
_COLUMNS = ("feature", "rule", "type", "integer", "values", "group", *_NUMBERS, "note")
_MASKS = ("increase_only", "increase_or_decrease")


class FeatureRules(NamedTuple):
    """The rules of each feature in raw units, where raw = data × scale + mean. An absent bound is NaN."""

    names: tuple[str, ...]
    can_grow: Bool[np.ndarray, " features"]
    can_shrink: Bool[np.ndarray, " features"]
    integer: Bool[np.ndarray, " features"]
    mean: Float[np.ndarray, " features"]
    scale: Float[np.ndarray, " features"]
    low: Float[np.ndarray, " features"]
    high: Float[np.ndarray, " features"]
    typed: Bool[np.ndarray, " features"]  # the rules say whether it is an integer
    complete: Bool[np.ndarray, " features"]  # they name its type, so no range or group is inferred for it
    category: Bool[np.ndarray, " features"]
    levels: Float[np.ndarray, "features levels"]  # the values listed for a category, filled up with NaN
    groups: tuple[str, ...] = ()  # the name of each one's one-hot group, if any has one

    @classmethod
    def undeclared(cls, names: tuple[str, ...], free: Bool[np.ndarray, " features"]) -> "FeatureRules":
        """Returns rules that leave all else to be inferred."""
        no, zeros = np.zeros(len(names), bool), np.zeros(len(names))
        unbounded, levels = zeros + np.nan, np.zeros((len(names), 0))
        return cls(names, free, free, no, zeros, zeros + 1, unbounded, unbounded, no, no, no, levels)


def _number(column: str, cell: str, notation: Notation) -> float:
    try:
        return notation.number(cell) if cell else _NUMBERS[column]
    except InputError as error:
        advice = "; write it with no thousands separator, or with one more decimal" if is_number(cell) else ""
        raise InputError(f"{column} {error}{advice}") from None


def _read_row(row: dict[str, str], notation: Notation) -> tuple[tuple[Any, ...], list[float]]:
    """Returns a feature's fields of `FeatureRules` from `can_grow` to `category`, and its listed values."""
    moves = choose("rule", re.sub("[ _]", "-", row["rule"]), _RULES)
    mean, scale, low, high = (_number(name, row.get(name, ""), notation) for name in _NUMBERS)
    values = [
        _number("values", cell, notation) for cell in re.split(r"[\s;|]+|,\s", row.get("values", "")) if cell
    ]
    kind = choose("type", row["type"], {name: name for name in _TYPES}) if row.get("type") else None
    integer = choose("answer for integer", row["integer"], _ANSWERS) if row.get("integer") else None
    if row.get("group") and (values or kind not in (None, "flag")):
        raise InputError("a member of a one-hot group is a flag, so it takes no other type and no values")
    if values and kind not in (None, "category"):
        raise InputError(f"only a category has a list of values, but the type is {kind}")
    kind = "flag" if row.get("group") else "category" if values else kind
    if kind not in (None, "category"):
        if integer not in (None, kind != "number"):
            raise InputError(f"the type {kind} contradicts the answer {row['integer']!r} for integer")
        integer = kind != "number"
    low, high = (0.0, 1.0) if kind == "flag" else (low, high)
    complete = kind not in (None, "flag")
    typed = integer is not None
    return (*moves, bool(integer), mean, scale, low, high, typed, complete, kind == "category"), values


def _read_csv(path: Path) -> FeatureRules:
    names: list[str] = []
    fields, listed = [], []
    table, notation = read_keyed_rows(path, "rule"), Notation()
    notation.learn(row.get(name, "") for row in table.values() for name in _NUMBERS)
    for line, row in table.items():
        # A column that is not prose could be a misspelt rule, which must not be dropped in silence.
        if unknown := [
            name for name in row if name not in _COLUMNS and (name or row[name]) and not PROSE.fullmatch(name)
        ]:
            raise InputError(f"unknown column {unknown[0]!r}; the columns are {', '.join(_COLUMNS)}")
        try:
            own, values = _read_row(row, notation)
        except InputError as error:
            raise InputError(f"line {line}: {error}") from None
        fields.append(own)
        listed.append(values)
        names.append(row.get("feature") or f"feature {len(names)}")
    width = max(map(len, listed))
    levels = np.array([values + [math.nan] * (width - len(values)) for values in listed])
    groups = tuple(row.get("group", "").casefold() for row in table.values())
    columns: Any = map(np.array, zip(*fields, strict=True))
    return FeatureRules._make((tuple(names), *columns, levels, groups if any(groups) else ()))


def _read_npz(path: Path) -> FeatureRules:
    with open_npz(path) as archive:
        if not all(key in archive for key in _MASKS):
            raise InputError(f"rules need the masks {' and '.join(_MASKS)}; it holds {', '.join(archive)}")
        count = len(archive[_MASKS[0]])

        def column(key: str, default: object) -> np.ndarray:
            values = archive.get(key, np.full(count, default))
            if values.shape != (count,):
                raise InputError(f"{key} has shape {values.shape}, but there are {count} features")
            return values

        grows, free = (column(key, False).astype(bool) for key in _MASKS)
        names = tuple(
            name or f"feature {i}" for i, name in enumerate(column("feature_names", "").astype(str).tolist())
        )
        types = column("feature_types", "float").astype(str)
        mean, scale, low, high = (column(key, default).astype(float) for key, default in _NUMBERS.items())
        high = np.where(types == "bool", 1.0, high)
        typed = np.full(count, "feature_types" in archive)
        return FeatureRules.undeclared(names, free)._replace(
            can_grow=grows | free,
            integer=np.isin(types, ("int", "bool")),
            mean=mean,
            scale=scale,
            low=low,
            high=high,
            typed=typed,
            complete=typed & (types != "bool"),
        )


def holds_rules(path: Path) -> bool:
    """Tells whether a data file brings its own rules."""
    if path.suffix.lower() != ".npz":
        return False
    with reading(path, "an .npz archive"), open_npz(path) as archive:
        return all(key in archive for key in _MASKS)


def read_rules(path: Path) -> FeatureRules:
    with reading(path, "a table of feature rules"):
        rules = _read_npz(path) if path.suffix.lower() == ".npz" else _read_csv(path)
        faults = {
            "a scale that is not a finite number above 0": ~(np.isfinite(rules.scale) & (rules.scale > 0)),
            "a mean that is not finite": ~np.isfinite(rules.mean),
            "a min above its max": rules.low > rules.high,
        }
        for fault, wrong in faults.items():
            if wrong.any():
                raise InputError(f"{rules.names[wrong.argmax()]} has {fault}")
        return rules
