"""One number for each step, from a vector of a recurrent layer, and what training makes of those numbers."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float

from jaxcov.core.errors import InputError
from jaxcov.coverage.reading import Activations, Tap
from jaxcov.coverage.recurrent.steps import Aligned, Direction, Window, align_steps, find_vector, join_names
from jaxcov.coverage.statistics import Arrays, Sampler, TrainingSet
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
    """Reduces a vector to one number of each kind at each step: for each layer, (b, steps, kinds)."""

    layers: tuple[Direction, ...] = struct.field(pytree_node=False)
    vector: str = struct.field(pytree_node=False)
    kinds: tuple[str, ...] = struct.field(pytree_node=False)

    @property
    def name(self) -> str:
        return f"{'+'.join(self.kinds)} of {self.vector} of {join_names(self.layers)}"

    def _of(self, layer: Direction, trace: Trace) -> Aligned:
        steps = trace.steps[layer.name]
        v = steps.vectors[find_vector(layer, self.vector)]
        sums = [in_stages(jnp.sum, part(v, 0), 2) for part in (jnp.maximum, jnp.minimum)]
        values, length = align_steps(steps, jnp.stack(sums, axis=2))
        series = [SERIES[kind](values[..., 0], values[..., 1], layer.units) for kind in self.kinds]
        return Aligned(jnp.stack(series, axis=2), length)

    def __call__(self, trace: Trace) -> list[Aligned]:
        return [self._of(layer, trace) for layer in self.layers]


class Spread(Sampler):
    """Pools a series over a window of steps, into `low`, `high`, `mean` and `std`, each (layers, kinds)."""

    series: Series
    window: Window = struct.field(pytree_node=False)

    @property
    def name(self) -> str:
        return f"{self.series.name}, steps {self.window.first} to {self.window.last}"

    @property
    def sampler(self) -> Sampler:
        return self

    @property
    def need(self) -> Series:
        return self.series

    @property
    def widths(self) -> list[int]:
        return [len(self.series.kinds)] * len(self.series.layers)

    def sample(self, activations: Activations, right: Bool[Array, " b"]) -> list[tuple[Array, Array]]:
        return [self.window(rows) for rows in activations[self.series.name]]

    def result(self, training: TrainingSet) -> Arrays:
        if not all(moments.size for moments in training.moments[self]):
            raise InputError(
                f"no input of the profile reaches steps {self.window.first} to {self.window.last}"
            )
        layers = [moments.summarize() for moments in training.moments[self]]
        return {name: np.stack([layer[name] for layer in layers]) for name in layers[0]}
