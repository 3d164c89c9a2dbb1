"""One number for each step, from a vector of a recurrent layer, and what training makes of those numbers."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float

from jaxcov.coverage.profile import Arrays, TrainingPass
from jaxcov.coverage.reading import Tap
from jaxcov.coverage.recurrent.steps import Aligned, Direction, Window, aligned, listed, vector_of
from jaxcov.errors import InputError
from jaxcov.models.layout import in_stages
from jaxcov.models.trace import Trace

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
        return list(map(self.window, self.series(trace)))


class Spread(NamedTuple):
    """`low`, `high`, `mean` and `std`, each (layers, kinds), pooled over training inputs and a window."""

    series: Series
    window: Window

    @property
    def name(self) -> str:
        return _InWindow(*self).name

    def gather(self, training: TrainingPass) -> Arrays:
        tap, shape = _InWindow(*self), (len(self.series.layers), len(self.series.kinds))
        low, high, count, total, squares = np.multiply.outer([np.inf, -np.inf, 0, 0, 0], np.ones(shape))
        for layers, _ in training(tap):
            for index, (values, real) in enumerate(layers):
                if len(v := values[real].astype(float)):
                    low[index], high[index] = (
                        np.minimum(low[index], v.min(0)),
                        np.maximum(high[index], v.max(0)),
                    )
                    count[index] += len(v)
                    total[index] += v.sum(axis=0)
                    squares[index] += np.square(v).sum(axis=0)
        if not count.all():
            raise InputError(
                f"no input of the profile reaches steps {self.window.first} to {self.window.last}"
            )
        std = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
        return {"low": low, "high": high, "mean": total / count, "std": std}
