"""A layer's states on their first principal axes, fitted batch by batch."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float
from scipy import linalg

from jaxcov.core.errors import InputError
from jaxcov.coverage.profile import MAX_VALUES
from jaxcov.coverage.reading import Tap
from jaxcov.coverage.recurrent.steps import Aligned, Direction, aligned, listed
from jaxcov.coverage.statistics import Arrays, Passes, Right
from jaxcov.graph.ops import PRECISION
from jaxcov.graph.trace import Trace

MAX_WIDTH = 2**14  # of a state, whose covariance then takes 2 GB


class States(Tap):
    """h of all the directions side by side. Several are read in the input's order."""

    layers: tuple[Direction, ...] = struct.field(pytree_node=False)

    @property
    def name(self) -> str:
        return f"states of {listed(self.layers)}"

    def reduced(self, parts: list[Float[Array, "steps b _"]]) -> Float[Array, "steps b _"]:
        return jnp.concatenate(parts, axis=2)

    def __call__(self, trace: Trace) -> Aligned:
        every = [trace.steps[layer.name] for layer in self.layers]
        order = every[0]._replace(reverse=all(steps.reverse for steps in every))
        return aligned(order, self.reduced([steps.vectors["h"] for steps in every]))


class Projection(States):
    """z = V(h − μ)."""

    mean: Float[Any, " width"]
    components: Float[Any, "k width"]
    label: str = struct.field(pytree_node=False, default="")  # tells projections of one layer apart

    @property
    def name(self) -> str:
        return f"{len(self.components)} axes of {super().name}{self.label}"

    def reduced(self, parts: list[Float[Array, "steps b _"]]) -> Float[Array, "steps b k"]:
        axes = jnp.split(
            self.components, np.cumsum([layer.units for layer in self.layers[:-1]], dtype=int), 1
        )
        z = sum(jnp.matmul(h, v.T, precision=PRECISION) for h, v in zip(parts, axes, strict=True))
        return z - jnp.matmul(self.components, self.mean, precision=PRECISION)[None, None]


def real_steps(rows: Aligned, kept: Bool[np.ndarray, " b"] | bool = True) -> Float[np.ndarray, "states _"]:
    return rows.values[np.arange(rows.values.shape[1]) < (rows.length * kept)[:, None]]


class Scatter:
    """An exact PCA, centred and not scaled, from the states' products, which it sums batch by batch."""

    def __init__(self, layers: tuple[Direction, ...], correct: bool) -> None:
        self.tap, self.correct = States(layers), correct
        self.name, self.count = f"{self.tap.name}, {correct}", 0
        self._shift = self._total = self._products = np.zeros(())
        self._projected: Arrays = {}

    def _kept(self, rows: Aligned, right: Right) -> Right:
        return (right | (not self.correct)) & (rows.length > 0)

    def add(self, rows: Aligned, right: Right) -> None:
        if not len(h := real_steps(rows, self._kept(rows, right))):
            return
        if not self.count:
            # So that a large mean does not cancel the variance in a batch's float32 product.
            self._shift, self._products = h.mean(axis=0), np.zeros((h.shape[1],) * 2)
        h -= self._shift
        self._products += h.T @ h
        self.count, self._total = self.count + len(h), self._total + h.sum(axis=0, dtype=float)

    def axes(self, k: int) -> Arrays:
        """Each points where its largest entry is positive."""
        if self.count < 2:
            raise InputError("the profile has fewer than two states from inputs that the model gets right")
        scatter = self._products - np.outer(self._total, self._total / self.count)
        whole, width = np.trace(scatter), len(scatter)
        variances, axes = linalg.eigh(scatter, subset_by_index=(width - k, width - 1), overwrite_a=True)
        axes = axes.T[::-1]
        signs = np.sign(np.take_along_axis(axes, np.abs(axes).argmax(axis=1)[:, None], axis=1))
        return {
            "mean": (self._shift + self._total / self.count).astype(np.float32),
            "components": (axes * signs).astype(np.float32),
            "explained": variances[::-1] / (whole or 1),
        }

    def projected(self, k: int, passes: Passes) -> Arrays:
        """At least k axes, and as `z` and `lengths` every state on them. The usual grids share three."""
        if k <= len(self._projected.get("components", ())):
            return self._projected
        if self.count * (k := min(max(k, 3), sum(layer.units for layer in self.tap.layers))) > MAX_VALUES:
            raise InputError(
                f"the profile has more than {MAX_VALUES // k:,} states; give fewer --profile_rows"
            )
        axes, z, lengths = self.axes(k), [], []
        for rows, right in passes.again(Projection(self.tap.layers, axes["mean"], axes["components"])):
            z.append(real_steps(rows, kept := self._kept(rows, right)))
            lengths.append(rows.length[kept])
        self._projected = {**axes, "z": np.concatenate(z), "lengths": np.concatenate(lengths)}
        return self._projected
