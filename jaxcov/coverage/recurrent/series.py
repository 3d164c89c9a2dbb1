"""One number for each step, from a vector of a recurrent layer, and what training makes of those numbers."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float

from jaxcov.core.errors import InputError
from jaxcov.coverage.reading import Tap
from jaxcov.coverage.recurrent.steps import Aligned, Direction, Window, aligned, listed, vector_of
from jaxcov.coverage.statistics import Arrays, Passes, Right
from jaxcov.graph.layout import in_stages
from jaxcov.graph.trace import Trace

Numbers = Float[Array, "b steps"]


def _change(values: Numbers) -> Numbers:
    return jnp.abs(jnp.diff(values, axis=1, prepend=0))


# From ξ⁺, the sum of a vector's positive entries, ξ⁻, that of its negative ones, and its size.
SERIES: dict[str, Callable[[Numbers, Numbers, int], Numbers]] = {
    "positive": lambda plus, minus, units: plus,
    "negative": lambda plus, minus, units: minus,
    "mean": lambda plus, minus, units: (plus + minus) / units,
    "sum": lambda plus, minus, units: jnp.abs(plus + minus),
    "change": lambda plus, minus, units: _change(plus) + _change(minus),
    "sum_change": lambda plus, minus, units: _change(plus + minus),
}


class Series(Tap):
    """For each layer, an array (b, steps, kinds)."""

    layers: tuple[Direction, ...] = struct.field(pytree_node=False)
    vector: str = struct.field(pytree_node=False)
    kinds: tuple[str, ...] = struct.field(pytree_node=False)

    @property
    def name(self) -> str:
        return f"{'+'.join(self.kinds)} of {self.vector} of {listed(self.layers)}"

    def _of(self, layer: Direction, trace: Trace) -> Aligned:
        steps = trace.steps[layer.name]
        v = steps.vectors[vector_of(layer, self.vector)]
        sums = [in_stages(jnp.sum, part(v, 0), 2) for part in (jnp.maximum, jnp.minimum)]
        values, length = aligned(steps, jnp.stack(sums, axis=2))
        series = [SERIES[kind](values[..., 0], values[..., 1], layer.units) for kind in self.kinds]
        return Aligned(jnp.stack(series, axis=2), length)

    def __call__(self, trace: Trace) -> list[Aligned]:
        return [self._of(layer, trace) for layer in self.layers]


class _InWindow(Tap):
    series: Series
    window: Window = struct.field(pytree_node=False)

    @property
    def name(self) -> str:
        return f"{self.series.name}, steps {self.window.first} to {self.window.last}"

    def __call__(self, trace: Trace) -> list[tuple[Array, Array]]:
        return [self.window(rows) for rows in self.series(trace)]


class _Moments:
    def __init__(self, tap: _InWindow) -> None:
        self.tap, self.name, shape = tap, tap.name, (len(tap.series.layers), len(tap.series.kinds))
        self.sums = np.multiply.outer([np.inf, -np.inf, 0, 0, 0], np.ones(shape))

    def add(self, rows: list[tuple[np.ndarray, np.ndarray]], right: Right) -> None:
        for sums, (values, real) in zip(self.sums.swapaxes(0, 1), rows, strict=True):
            v = values[real].astype(float)
            sums[0] = np.minimum(sums[0], v.min(axis=0, initial=np.inf))
            sums[1] = np.maximum(sums[1], v.max(axis=0, initial=-np.inf))
            sums[2:] += [(v**power).sum(axis=0) for power in range(3)]


class Spread(NamedTuple):
    """`low`, `high`, `mean` and `std`, each (layers, kinds), pooled over training inputs and a window."""

    series: Series
    window: Window

    @property
    def name(self) -> str:
        return _InWindow(*self).name

    def tally(self) -> _Moments:
        return _Moments(_InWindow(*self))

    def result(self, tally: _Moments, passes: Passes) -> Arrays:
        low, high, count, total, squares = tally.sums
        if not count.all():
            raise InputError(
                f"no input of the profile reaches steps {self.window.first} to {self.window.last}"
            )
        std = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
        return {"low": low, "high": high, "mean": total / count, "std": std}
