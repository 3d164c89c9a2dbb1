"""Numbers as people and spreadsheets write them."""

import contextlib
import math
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxcov.core.errors import InputError

MISSING = frozenset({"", "nan", "na", "n/a", "#n/a", "<na>", "null", "?"})

_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0, "inf": math.inf, "-inf": -math.inf}
_WORDS |= {"infinity": math.inf, "-infinity": -math.inf} | dict.fromkeys(MISSING, math.nan)
_SPELT = {spell(word): value for word, value in _WORDS.items() for spell in (str, str.upper, str.title)}


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{other}'\u2019\s]\d{{3}})+"
    return re.compile(rf"[-+−]?(?:(?:{grouped}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def _readings(cell: str) -> dict[str, float]:
    """Returns the cell's value under each decimal mark that makes a number of it."""
    cell = cell.strip()
    if cell.lower() in _WORDS:
        return dict.fromkeys(_PATTERNS, _WORDS[cell.lower()])
    return {
        mark: float(re.sub(rf"[^-\deE{mark}]", "", cell.replace("−", "-")).replace(",", "."))
        for mark, pattern in _PATTERNS.items()
        if pattern.fullmatch(cell) and not cell.endswith(",")
    }


def is_number(cell: str) -> bool:
    """Tells whether a cell is a number, or a word for a number or a missing one. A blank is not."""
    return bool(cell.strip()) and (cell.isdecimal() or bool(_readings(cell)))


def is_wordy(cell: str) -> bool:
    """Returns whether a cell has letters, and at most half of its words are numbers."""
    words = cell[:200].split()
    return (
        any(map(str.isalpha, cell)) and sum(map(is_number, words)) <= len(words) / 2 and not is_number(cell)
    )


class Notation:
    """Reads the numbers of one file. A cell such as 0,5 shows the decimal mark, which then settles 1,234.

    `usual` is the mark to assume where no cell shows one, and it settles only cells that hold it.
    """

    def __init__(self, given: str | None = None, usual: str | None = ".") -> None:
        self._given, self._usual, self._shown = given, usual, {given} if given else set()

    @property
    def mark(self) -> str | None:
        return next(iter(self._shown)) if len(self._shown) == 1 else None

    def learn(self, cells: Iterable[str]) -> None:
        for cell in () if self._given else set(cells):
            if len(readings := _readings(cell)) == 1:
                self._shown |= readings.keys()

    def number(self, cell: Any) -> float:
        """Returns the value of a cell, which in a sheet or a frame may be a number already."""
        if isinstance(cell, Real | Decimal | np.bool_):
            return float(cell)
        if not isinstance(cell, str):
            raise InputError(f"a value of type {type(cell).__name__} is not a number")
        readings = _readings(cell)
        if not readings:
            raise InputError(f"{cell.strip()[:60]!r} is not a number")
        if len(readings) == 1 or not re.search("[.,]", cell):
            return next(iter(readings.values()))
        if self.mark or (not self._shown and self._usual and self._usual in cell):
            return readings[self.mark or str(self._usual)]
        raise InputError(
            f"{cell.strip()!r} is ambiguous, as it may be {min(readings.values(), key=abs):g} "
            f"or {max(readings.values(), key=abs):g}"
        )

    def _plain_numbers(self, cells: Sequence[str]) -> Float[np.ndarray, " cells"] | None:
        """Returns the values of cells that Python can read as they are, or with a point for their comma."""
        text = "\0".join(cells)
        marks = {mark for mark in _PATTERNS if mark in text}
        usual = not self._shown and marks == {self._usual}
        if marks - self._shown and not usual:
            self.learn(cells)
        # Python would read 1_2 as 12.
        if (usual or marks <= {self.mark}) and "_" not in text and text.count("\0") < len(cells):
            plain = text.replace(",", ".").split("\0") if "," in marks else cells
            for values in (plain, map(_SPELT.get, plain, plain)):
                with contextlib.suppress(ValueError):
                    numbers = np.fromiter(map(float, values), float, len(cells))
                    self._shown |= marks
                    return numbers
        return None

    def numbers(self, cells: Sequence[Any]) -> Float[np.ndarray, " cells"]:
        """Returns `number` of each cell, and is far faster where they are plain."""
        with contextlib.suppress(TypeError):  # not all are text
            if (numbers := self._plain_numbers(cells)) is not None:
                return numbers
        self.learn(texts := {cell for cell in cells if isinstance(cell, str)})
        known = {text: self.number(text) for text in texts}
        return np.array(
            [known[cell] if isinstance(cell, str) else self.number(cell) for cell in cells], float
        )
