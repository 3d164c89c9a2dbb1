"""Holds a table with strings, types and missing values as numbers, and gives it its own form back."""

import json
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxcov.core.errors import InputError
from jaxcov.core.inputs import MAX_EXACT

Frame = Any  # a pandas.DataFrame
Matrix = Float[np.ndarray, "rows columns"]

# Stands for a missing value. Kernels need it finite, and no change is large enough to move it.
MISSING_CODE = -(2.0**100)

_MOST_CHOICES, _FEW_CHOICES = 100, 12  # the values of a category; a column with more only names its rows
_MOST_DECIMALS, _STEPS_IN_DEVIATION = 6, 100
_NUMBERS = ("integer", "floating", "mixed-integer-float", "empty")


class TypedColumn(NamedTuple):
    name: str | int
    dtype: str  # as pandas names it
    levels: tuple[Any, ...] | None = None  # the values that its codes 0, 1, ... stand for
    is_category: bool = False  # its values have no order
    is_frozen: bool = False  # it holds names, dates or the like, which no search changes
    has_none: bool = False  # a missing value is None, which scikit-learn tells from NaN
    is_ordered: bool = False  # as a pandas category
    decimals: int | None = None  # the places to which a changed value is written

    def decode(self, x: Float[np.ndarray, " rows"]) -> Any:
        """Returns the values as an array of NumPy or pandas."""
        import pandas as pd

        missing = x < MISSING_CODE / 2
        if self.levels is not None:
            codes = np.where(missing, -1, x.round().clip(0, len(self.levels) - 1)).astype(int)
            if self.dtype == "category":
                return pd.Categorical.from_codes(codes, list(self.levels), self.is_ordered)
            values = np.array([*self.levels, None if self.has_none else np.nan], object)[codes]
            return pd.Series(values, dtype=object).astype(self.dtype)
        dtype, values = pd.api.types.pandas_dtype(self.dtype), np.where(missing, np.nan, x)
        values = values if self.decimals is None else values.astype(float).round(self.decimals)
        if dtype.kind in "biu":
            limits = np.iinfo(getattr(dtype, "numpy_dtype", dtype)) if dtype.kind != "b" else None
            values = values.round().clip(*((limits.min, limits.max) if limits else (0, 1)))
        return values.astype(dtype) if isinstance(dtype, np.dtype) else pd.Series(values).astype(dtype)

    def describe_change(self, before: float, after: float) -> list[str]:
        """Returns the old and the new value and, of a quantity, their difference."""
        if not (self.is_category or self.dtype.startswith("bool")):
            return [f"{before:.7g}", f"{after:.7g}", f"{after - before:+.4g}"]
        return [*map(str, self.decode(np.array([before, after]))), ""]


def _count_decimals(distinct: Float[np.ndarray, " values"], dtype: Any) -> int | None:
    """Returns the places that fractions are written to, or more where those are coarse beside the spread."""
    if len(distinct) < 2 or not np.isfinite(distinct).all():
        return None
    stored = np.float32 if dtype == np.float32 else np.float64
    fewest = max(math.ceil(math.log10(_STEPS_IN_DEVIATION / distinct.std())), 1)
    fitting = (n for n in range(fewest, _MOST_DECIMALS + 1) if (stored(distinct.round(n)) == distinct).all())
    return next(fitting, None)


def _encode_column(
    name: Any, cells: Any, is_category: bool
) -> tuple[TypedColumn, Float[np.ndarray, " rows"]]:
    import pandas as pd

    missing, dtype = cells.isna().to_numpy(), str(cells.dtype)
    column = TypedColumn(name if isinstance(name, int) else str(name), dtype)
    if cells.dtype.kind in "biuf" or (dtype == "object" and pd.api.types.infer_dtype(cells) in _NUMBERS):
        x = cells.to_numpy(float, na_value=np.nan)
        distinct = np.unique(x[~missing])
        are_whole = not (distinct % 1).any() if np.isfinite(distinct).all() else False
        # Kernels would take two timestamps or account numbers for one.
        merges = are_whole and len(np.unique(distinct.astype(np.float32))) < cells.nunique()
        if not merges and (not is_category or (are_whole and (np.abs(distinct) <= MAX_EXACT).all())):
            is_frozen = is_category and len(distinct) > _MOST_CHOICES
            decimals = None if are_whole else _count_decimals(distinct, cells.dtype)
            column = column._replace(
                is_category=is_category and not is_frozen, is_frozen=is_frozen, decimals=decimals
            )
            return column, np.where(missing, MISSING_CODE, x)
        column = column._replace(is_frozen=merges)
    elif cells.dtype.kind in "mM":
        cells, column = cells.astype(str).mask(missing), column._replace(is_frozen=True)
    try:
        coded = pd.Categorical(cells)
        levels = tuple(coded.categories.tolist())
    except TypeError:
        levels = tuple(cells)
    if odd := [level for level in levels if not isinstance(level, str | int | float)]:
        raise InputError(
            f"the column {name!r} holds a {type(odd[0]).__name__}; give numbers, strings or datetime64, "
            "or leave it out with --ignore_columns"
        )
    count = cells.nunique()
    is_frozen = column.is_frozen or not 0 < count <= (
        _MOST_CHOICES if is_category else min(_MOST_CHOICES, max(len(cells) // 2, _FEW_CHOICES))
    )
    has_none = bool(missing.any()) and cells.iloc[missing.argmax()] is None
    column = TypedColumn(column.name, dtype, levels, not is_frozen, is_frozen, has_none, bool(coded.ordered))
    return column, np.where(missing, MISSING_CODE, coded.codes)


class TableForm(NamedTuple):
    """The columns of a table as its owner holds them."""

    columns: tuple[TypedColumn, ...]
    array_type: str | None = None  # if it is an array, and no frame

    @classmethod
    def encode(
        cls, frame: Frame, categories: Collection[int] = (), frozen: Collection[int] = ()
    ) -> tuple["TableForm", Matrix]:
        """Returns a frame's form and its rows as numbers. `categories` are known to have no order."""
        pairs = [
            _encode_column(name, cells, n in categories) for n, (name, cells) in enumerate(frame.items())
        ]
        values = [own for _, own in pairs]
        columns = tuple(
            column._replace(is_category=False, is_frozen=True) if place in frozen else column
            for place, (column, _) in enumerate(pairs)
        )
        dtype = np.float32 if all(each.dtype == "float32" for each in columns) else np.float64
        return cls(columns), np.stack(values, axis=1).astype(dtype)

    @classmethod
    def from_json(cls, text: str) -> "TableForm":
        record = json.loads(text)
        columns = (TypedColumn(**each) for each in record["columns"])
        return cls(
            tuple(c if c.levels is None else c._replace(levels=tuple(c.levels)) for c in columns),
            record["array_type"],
        )

    def to_json(self) -> str:
        return json.dumps(
            {"columns": [each._asdict() for each in self.columns], "array_type": self.array_type}
        )

    @property
    def categories(self) -> Bool[np.ndarray, " columns"]:
        return np.array([each.is_category for each in self.columns])

    @property
    def frozen(self) -> Bool[np.ndarray, " columns"]:
        return np.array([each.is_frozen for each in self.columns])

    @property
    def codes(self) -> list[tuple[Any, ...]]:
        """The levels of the columns whose values are not held as they are."""
        return [each.levels for each in self.columns if each.levels is not None]

    def reordered(self, order: Sequence[int]) -> "TableForm":
        return self._replace(columns=tuple(self.columns[place] for place in order))

    def decode(self, x: Matrix) -> Frame:
        import pandas as pd

        return pd.DataFrame({c.name: c.decode(own) for c, own in zip(self.columns, x.T, strict=True)})
