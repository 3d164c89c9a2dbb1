"""Rows of inputs, with their labels and a record of where they came from."""

import dataclasses
import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Int, Shaped

from jaxcov.errors import InputError
from jaxcov.options import TEXT, Kind, Options, option

Rows = Shaped[np.ndarray, "rows ..."]

_CHUNK_VALUES = 2**22  # how much of a data set is copied at once


def _parse_rows(value: Any) -> str:
    if isinstance(value, slice | range) and value.step in (None, 1):
        value = f"{value.start or 0}:{'' if value.stop is None else value.stop}"
    start, stop = (part.strip() for part in value.split(":")) if isinstance(value, str) else map(str, value)
    if not all(part.isdecimal() for part in (start, stop) if part):
        raise ValueError
    return f"{start or 0}:{stop}"


@dataclass(frozen=True)
class DataOptions(Options):
    split: str | None = option(
        TEXT, None, "Reads x_SPLIT and y_SPLIT. By default test, or train for training."
    )
    rows: str | None = option(
        Kind("START:STOP, such as 0:2000", _parse_rows), None, "Rows to use, as START:STOP."
    )
    x_key: str | None = option(TEXT, None, "The array of inputs in an .npz, if it is not x.")
    y_key: str | None = option(TEXT, None, "The array of labels in an .npz, if it is not y.")


@dataclass(frozen=True, eq=False)
class Dataset:
    """`x` is a NumPy array or, for binary features, a SciPy sparse matrix. Read it through `take`."""

    x: Any = field(repr=False)
    y: Rows | None = field(default=None, repr=False)
    features: tuple[str, ...] | None = field(default=None, repr=False)
    first_row: int = 0  # of `x`, in the array that it was cut from
    source: str | None = None  # as `--data` takes it
    options: DataOptions = field(default_factory=DataOptions)
    whole: "Dataset | None" = field(default=None, repr=False)  # the set that `x` was read as or cut from

    def __post_init__(self) -> None:
        if self.whole and not self.sparse and not np.may_share_memory(self.x, self.whole.x):
            # Rebuilt with other inputs, so it is not that file any more.
            for name, value in {
                "first_row": 0,
                "source": None,
                "options": DataOptions(),
                "whole": None,
            }.items():
                object.__setattr__(self, name, value)
        if self.x.dtype.kind not in "buif":
            raise InputError(f"the inputs must be numbers, got {self.x.dtype}")
        if self.x.ndim < 2 or not math.prod(self.x.shape):
            raise InputError(f"the inputs must be one or more rows of values, got shape {self.x.shape}")
        if self.y is not None and self.y.shape[:1] != (len(self),):
            raise InputError(f"there are {len(self):,} inputs but labels of shape {self.y.shape}")

    def __len__(self) -> int:
        return self.x.shape[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape[1:]

    @property
    def sparse(self) -> bool:
        return not isinstance(self.x, np.ndarray)

    def take(self, rows: slice | Int[np.ndarray, " rows"]) -> Rows:
        """Dense rows, counted from this set's first."""
        return self.x[rows].toarray() if self.sparse else np.asarray(self.x[rows])

    def chunks(self) -> Iterator[tuple[int, Rows]]:
        """Each piece with the number of its first row in the source."""
        size = max(1, _CHUNK_VALUES // math.prod(self.shape))
        for start in range(0, len(self), size):
            yield self.first_row + start, self.take(slice(start, start + size))

    def narrowed(self, rows: str | None) -> "Dataset":
        if rows is None:
            return self
        first, last = rows.split(":")
        start, stop = int(first), int(last or len(self))
        if not start < stop <= len(self):
            raise InputError(f"--rows={rows} must name at least one row, within 0:{len(self)}")
        first_row = self.first_row + start
        return dataclasses.replace(
            self,
            x=self.x[start:stop],
            y=None if self.y is None else self.y[start:stop],
            first_row=first_row,
            whole=self.whole or self,
            options=dataclasses.replace(self.options, rows=f"{first_row}:{first_row + stop - start}"),
        )

    def with_features(self, names: Sequence[str]) -> "Dataset":
        """With these columns. Sparse features that are not named are dropped, as a model never sees them."""
        if not self.sparse:
            if self.shape != (len(names),):
                raise InputError(f"{len(names):,} features are named, but the inputs have shape {self.shape}")
            return dataclasses.replace(self, features=tuple(names))
        column = {name: index for index, name in enumerate(names)}
        moved = np.array([column.get(name, -1) for name in self.features or ()])
        if not (moved >= 0).any():
            raise InputError(
                f"none of the data's features is among the {len(names):,} expected, such as {names[0]!r}"
            )
        on = self.x.tocoo()
        known = moved[on.col] >= 0
        x = type(self.x)(
            (on.data[known], (on.row[known], moved[on.col[known]])), shape=(len(self), len(names))
        )
        return dataclasses.replace(self, x=x, features=tuple(names))

    def check_finite(self) -> None:
        for first_row, x in self.chunks() if self.x.dtype.kind == "f" else ():
            if not (finite := np.isfinite(x).reshape(len(x), -1).all(axis=1)).all():
                raise InputError(f"row {first_row + finite.argmin()} of the data holds a NaN or an infinity")

    def sha256(self) -> str:
        """Of the inputs' type, shape and values, so that it does not depend on how they are stored."""
        digest = hashlib.sha256(f"{self.x.dtype} {self.x.shape}".encode())
        if self.sparse:
            digest.update(np.array(self.x.sorted_indices().nonzero(), np.int64).tobytes())
        for _, x in () if self.sparse else self.chunks():
            digest.update(x.tobytes())
        return digest.hexdigest()
