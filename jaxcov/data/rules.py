"""The user's rules for the features of a table, from a CSV file or an `.npz` archive."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxcov.data.arrays import open_npz
from jaxcov.data.numerals import Notation, is_number
from jaxcov.data.text import PROSE, read_table
from jaxcov.errors import InputError, choose
from jaxcov.files import reading

# For each rule: may the feature grow, may it shrink?
_RULES = {"free": (True, True), "grow": (True, False), "shrink": (False, True), "frozen": (False, False)}
_RULES |= {"grow-only": _RULES["grow"], "shrink-only": _RULES["shrink"]}
_ANSWERS = dict.fromkeys(("yes", "true", "1", "y", "x"), True) | dict.fromkeys(
    ("no", "false", "0", "n"), False
)
_NUMBERS = {"mean": 0.0, "scale": 1.0, "min": math.nan, "max": math.nan}
_COLUMNS = ("feature", "rule", "integer", *_NUMBERS, "note")
_MASKS = ("increase_only", "increase_or_decrease")


class FeatureRules(NamedTuple):
    """In raw units, where raw = data × scale + mean. A bound that is not given is NaN."""

    names: tuple[str, ...]
    can_grow: Bool[np.ndarray, " features"]
    can_shrink: Bool[np.ndarray, " features"]
    integer: Bool[np.ndarray, " features"]
    mean: Float[np.ndarray, " features"]
    scale: Float[np.ndarray, " features"]
    low: Float[np.ndarray, " features"]
    high: Float[np.ndarray, " features"]


def _number(column: str, cell: str, notation: Notation) -> float:
    try:
        return notation.number(cell) if cell else _NUMBERS[column]
    except InputError as error:
        advice = "; write it with no thousands separator, or with one more decimal" * is_number(cell)
        raise InputError(f"{column} {error}{advice}") from None


def _read_csv(path: Path) -> FeatureRules:
    names: list[str] = []
    columns = []
    table, notation = read_table(path, "rule"), Notation()
    notation.learn(row.get(name, "") for row in table.values() for name in _NUMBERS)
    for line, row in table.items():
        # A column that is not prose could be a misspelt rule, which must not be dropped in silence.
        if unknown := [
            name for name in row if name not in _COLUMNS and (name or row[name]) and not PROSE.fullmatch(name)
        ]:
            raise InputError(f"unknown column {unknown[0]!r}; the columns are {', '.join(_COLUMNS)}")
        try:
            moves = choose("rule", re.sub("[ _]", "-", row["rule"]), _RULES)
            integer = choose("answer for integer", row.get("integer") or "no", _ANSWERS)
            numbers = (_number(name, row.get(name, ""), notation) for name in _NUMBERS)
            columns.append((*moves, integer, *numbers))
        except InputError as error:
            raise InputError(f"line {line}: {error}") from None
        names.append(row.get("feature") or f"feature {len(names)}")
    if not names:
        raise InputError("it has a header but no rules")
    return FeatureRules(tuple(names), *map(np.array, zip(*columns, strict=True)))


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
        return FeatureRules(
            names, grows | free, free, np.isin(types, ("int", "bool")), mean, scale, low, high
        )


def holds_rules(path: Path) -> bool:
    """True for a data file that brings its own rules."""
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
