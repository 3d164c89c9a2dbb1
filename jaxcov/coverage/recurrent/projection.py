"""A layer's states on their first principal axes, fitted batch by batch."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float
from scipy import linalg

from jaxcov.core.errors import InputError
from jaxcov.coverage.moments import Moments
from jaxcov.coverage.profile import MAX_VALUES
from jaxcov.coverage.reading import Activations, Tap
from jaxcov.coverage.recurrent.steps import Aligned, Direction, align_steps, join_names
from jaxcov.coverage.statistics import Arrays, Sampler, TrainingSet
from jaxcov.graph.layout import stored
from jaxcov.graph.ops import PRECISION
from jaxcov.graph.trace import Trace

MAX_WIDTH = 2**14  # of a state, whose covariance then takes 2 GB


class States(Tap):
    """Reads the hidden states of some directions side by side, in the input's order if they differ."""

    layers: tuple[Direction, ...] = struct.field(pytree_node=False)

    @property
    def name(self) -> str:
        return f"states of {join_names(self.layers)}"

    def reduced(self, parts: list[Float[Array, "steps b _"]]) -> Float[Array, "steps b _"]:
        return jnp.concatenate(parts, axis=2)

    def __call__(self, trace: Trace) -> Aligned:
        every = [trace.steps[layer.name] for layer in self.layers]
        order = every[0]._replace(reverse=all(steps.reverse for steps in every))
        return align_steps(order, self.reduced([steps.vectors["h"] for steps in every]))


class Projection(States):
    """Projects the hidden states onto principal axes: z = V(h − μ)."""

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

        def project(
            v: Float[Array, "k units"], h: Float[Array, "steps b units"]
        ) -> Float[Array, "steps b k"]:
            # A product for each step, which reads states with the batch last as they lie in memory. Without
            # the barriers XLA swaps its factors, which is five times slower.
            each_step = stored(jnp.broadcast_to(v, (len(h), *v.shape)))
            return stored(jnp.matmul(each_step, h.swapaxes(1, 2), precision=PRECISION)).swapaxes(1, 2)

        z = sum(map(project, axes, parts))
        return z - jnp.matmul(self.components, self.mean, precision=PRECISION)[None, None]


def take_real_steps(
    rows: Aligned, kept: Bool[np.ndarray, " b"] | bool = True
) -> Float[np.ndarray, "states _"]:
    """Returns the values of the real steps of the `kept` rows, one row after the other."""
    return rows.values[np.arange(rows.values.shape[1]) < (rows.length * kept)[:, None]]


def find_axes(moments: Moments, k: int) -> Arrays:
    """Returns an exact PCA, centred and not scaled. Each axis points where its largest entry is positive."""
    if moments.size < 2:
        raise InputError("the profile has fewer than two states from inputs that the model gets right")
    scatter = moments.scatter.total()
    whole, width = np.trace(scatter), len(scatter)
    # The transpose of a symmetric matrix has the layout that LAPACK takes without a copy.
    variances, axes = linalg.eigh(scatter.T, subset_by_index=(width - k, width - 1), overwrite_a=True)
    axes = axes.T[::-1]
    signs = np.sign(np.take_along_axis(axes, np.abs(axes).argmax(axis=1)[:, None], axis=1))
    return {
        "mean": moments.mean.total().astype(np.float32),
        "components": (axes * signs).astype(np.float32),
        "explained": variances[::-1] / (whole or 1),
    }


class StateSampler(Sampler):
    """Takes the state after each real step, of all training inputs or of the `correct` ones alone."""

    covariance = True

    layers: tuple[Direction, ...] = struct.field(pytree_node=False)
    correct: bool = struct.field(pytree_node=False)

    @property
    def need(self) -> States:
        return States(self.layers)

    @property
    def widths(self) -> list[int]:
        return [sum(layer.units for layer in self.layers)]

    def _find_kept(self, rows: Aligned, right: Bool[Any, " b"]) -> Bool[Any, " b"]:
        return (right | (not self.correct)) & (rows.length > 0)

    def sample(self, activations: Activations, right: Bool[Array, " b"]) -> list[tuple[Array, Array]]:
        rows = activations[self.need.name]
        real = jnp.arange(rows.values.shape[1])[None] < rows.length[:, None]
        return [(rows.values, real & self._find_kept(rows, right)[:, None])]

    def project(self, k: int, training: TrainingSet) -> Arrays:
        """Returns k axes or more, and as `z` and `lengths` all states on them. Most grids share three."""
        if k <= len(training.derived.get(self, {}).get("components", ())):
            return training.derived[self]
        (moments,), k = training.moments[self], min(max(k, 3), *self.widths)
        if int(moments.size) * k > MAX_VALUES:
            raise InputError(
                f"the profile has more than {MAX_VALUES // k:,} states; give fewer --profile_rows"
            )
        axes, z, lengths = find_axes(moments, k), [], []
        for rows, right in training.read(Projection(self.layers, axes["mean"], axes["components"])):
            z.append(take_real_steps(rows, kept := self._find_kept(rows, right)))
            lengths.append(rows.length[kept])
        training.derived[self] = {**axes, "z": np.concatenate(z), "lengths": np.concatenate(lengths)}
        return training.derived[self]
