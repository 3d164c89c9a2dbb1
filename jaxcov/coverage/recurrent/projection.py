"""A layer's states on their first principal axes, fitted batch by batch."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float
from scipy import linalg

from jaxcov.coverage.profile import MAX_VALUES, Arrays, TrainingPass
from jaxcov.coverage.reading import Tap
from jaxcov.coverage.recurrent.steps import Aligned, Direction, aligned, listed
from jaxcov.errors import InputError
from jaxcov.models.ops import PRECISION
from jaxcov.models.trace import Trace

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


def principal_axes(batches: Iterable[Float[np.ndarray, "_ width"]], k: int) -> Arrays:
    """An exact PCA, centred and not scaled. Each axis points where its largest entry is positive."""
    count, shift, total, products = 0, np.zeros(()), np.zeros(()), np.zeros(())
    for h in filter(len, batches):
        if not count:
            # So that a large mean does not cancel the variance in a batch's float32 product.
            shift, products = h.mean(axis=0), np.zeros((h.shape[1],) * 2)
        h = h - shift
        products += h.T @ h
        count, total = count + len(h), total + h.sum(axis=0, dtype=float)
    if count < 2:
        raise InputError("the profile has fewer than two states from inputs that the model gets right")
    products -= np.outer(total, total / count)
    whole, width = np.trace(products), len(products)
    variances, axes = linalg.eigh(products, subset_by_index=(width - k, width - 1), overwrite_a=True)
    axes = axes.T[::-1]
    signs = np.sign(np.take_along_axis(axes, np.abs(axes).argmax(axis=1)[:, None], axis=1))
    return {
        "mean": (shift + total / count).astype(np.float32),
        "components": (axes * signs).astype(np.float32),
        "explained": variances[::-1] / (whole or 1),
    }


def project_training(training: TrainingPass, layers: tuple[Direction, ...], k: int, correct: bool) -> Arrays:
    """The axes, and as `z` and `lengths` every profiled state on them. It runs the model twice."""
    axes = principal_axes(
        (real_steps(rows, right | ~np.bool_(correct)) for rows, right in training(States(layers))), k
    )
    z, lengths, held = [], [], 0
    for rows, right in training(Projection(layers, axes["mean"], axes["components"])):
        kept = (right | ~np.bool_(correct)) & (rows.length > 0)
        z.append(real_steps(rows, kept))
        lengths.append(rows.length[kept])
        if (held := held + z[-1].size) > MAX_VALUES:
            raise InputError(
                f"the profile has more than {MAX_VALUES // k:,} states; give fewer --profile_rows"
            )
    return {**axes, "z": np.concatenate(z), "lengths": np.concatenate(lengths)}
