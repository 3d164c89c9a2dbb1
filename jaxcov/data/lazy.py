"""Rows that are made when they are asked for."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_CACHE_BYTES = 2**25


@dataclass(frozen=True, eq=False)
class LazyRows:
    """Stands in for a read-only array. A slice stays lazy, and any other index gives an array."""

    read: Callable[[int], np.ndarray]
    rows: range
    row_shape: tuple[int, ...]
    dtype: np.dtype
    names: Sequence[str] | None  # by the row numbers that `read` takes

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.row_shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return dataclasses.replace(self, rows=self.rows[index])
        if isinstance(index, tuple):
            return np.asarray(self)[index]
        chosen = np.asarray(index)
        chosen = np.arange(len(self))[chosen] if chosen.dtype == bool else chosen
        x = np.empty((*chosen.shape, *self.row_shape), self.dtype)
        for place, row in np.ndenumerate(chosen):
            x[place] = self.read(self.rows[row])
        return x

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[np.arange(len(self))], dtype)


def make_lazy_rows(
    read: Callable[[int], np.ndarray], shape: tuple[int, ...], dtype: Any, names: Sequence[str] | None
) -> LazyRows:
    """Returns rows that are read when they are taken, from any thread.

    Those read last are kept, since a job goes over its seeds several times.
    """
    cost = math.prod(shape[1:]) * np.dtype(dtype).itemsize + 512  # with Python's own record of an array
    cached = functools.lru_cache(max(1, _CACHE_BYTES // cost))(read)
    return LazyRows(cached, range(shape[0]), shape[1:], np.dtype(dtype), names)
