"""Running moments of vectors, which keep float32's precision however many batches they join."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxcov.graph.layout import in_stages
from jaxcov.graph.ops import PRECISION


class Sum(NamedTuple):
    """A number as a float32 and what rounding has taken from it (compensated summation)."""

    value: Float[Any, "..."]
    error: Float[Any, "..."]

    def add(self, term: Array, error: Array | float = 0.0) -> "Sum":
        value = self.value + term
        added = value - self.value
        return Sum(value, self.error + error + ((self.value - (value - added)) + (term - added)))

    def total(self) -> Float[np.ndarray, "..."]:
        """Returns the number in float64. It runs on the host."""
        return np.add(self.value, self.error, dtype=float)


class Moments(NamedTuple):
    """The count, extremes, mean and scatter of a set of vectors.

    `scatter` sums the squared deviations from the mean or, with a `covariance`, all their products.
    """

    size: Int[Any, ""]
    low: Float[Any, " d"]
    high: Float[Any, " d"]
    mean: Sum
    scatter: Sum

    @classmethod
    def empty(cls, width: int, covariance: bool) -> Self:
        mean, scatter = (
            Sum(np.zeros(shape, np.float32), np.zeros(shape, np.float32))
            for shape in (width, (width, width) if covariance else width)
        )
        return cls(np.int32(0), mean.value + np.inf, mean.value - np.inf, mean, scatter)

    @classmethod
    def of(cls, values: Float[Array, "n d"], counts: Bool[Array, " n"], covariance: bool) -> Self:
        """Returns the moments of the vectors that count."""

        def reduce(function: Any, terms: Array, identity: float) -> Float[Array, " d"]:
            return in_stages(function, jnp.where(counts[:, None], terms, identity), 0)

        size = counts.sum(dtype=jnp.int32)
        share = 1 / jnp.maximum(size, 1).astype(jnp.float32)
        low, high = reduce(jnp.min, values, np.inf), reduce(jnp.max, values, -np.inf)
        centre = jnp.where(low == high, low, reduce(jnp.sum, values * share, 0))
        centred = jnp.where(counts[:, None], values - centre[None], 0)
        offset = in_stages(jnp.sum, centred, 0) * share
        if covariance:
            products = jnp.matmul(centred.T, centred, precision=PRECISION) - size * jnp.outer(offset, offset)
        else:
            products = in_stages(jnp.sum, jnp.square(centred), 0) - size * jnp.square(offset)
        return cls(size, low, high, Sum(centre, offset), Sum(products, jnp.float32(0)))

    def join(self, other: "Moments") -> "Moments":
        """Returns the moments of both sets, by the formula of Chan, Golub and LeVeque."""
        size = self.size + other.size
        weight = other.size.astype(jnp.float32) / jnp.maximum(size, 1)
        coarse, fine = other.mean.value - self.mean.value, other.mean.error - self.mean.error
        gap = (coarse + fine) * jnp.sqrt(weight * self.size)
        between = jnp.outer(gap, gap) if self.scatter.value.ndim == 2 else jnp.square(gap)
        return Moments(
            size,
            jnp.minimum(self.low, other.low),
            jnp.maximum(self.high, other.high),
            self.mean.add(weight * coarse, weight * fine),
            self.scatter.add(other.scatter.value + between),
        )

    def summarize(self) -> dict[str, Float[np.ndarray, " d"]]:
        """Returns `low`, `high`, `mean` and `std` (with divisor n) in float64. It runs on the host."""
        low, high = np.asarray(self.low, float), np.asarray(self.high, float)
        # No deviation is above half the range, which stands in where its square has left float32.
        std = np.fmin(np.sqrt(np.maximum(self.scatter.total() / self.size, 0)), (high - low) / 2)
        return {"low": low, "high": high, "mean": self.mean.total(), "std": std}
