"""Weight constraints, which training applies after each update as Keras does."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

NON_NEGATIVE, NORM, UNKNOWN = "non_negative", "norm", "unknown"

_EPSILON = 1e-7  # Keras's


class WeightConstraint(NamedTuple):
    """Keeps a weight non-negative, or moves its norms over `axes` by `rate` towards [`low`, `high`]."""

    name: str  # in the source, for messages
    kind: str
    low: float = 0.0
    high: float = 0.0
    rate: float = 1.0
    axes: tuple[int, ...] | None = None  # None for all
    shape: tuple[int, ...] | None = None  # of the weight in the source, if it differs from the graph's

    def project(self, weight: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Projects a weight onto the constraint."""
        if self.kind == NON_NEGATIVE:
            return jnp.maximum(weight, 0)
        source = weight.reshape(self.shape or weight.shape)
        norms = jnp.sqrt(jnp.square(source).sum(self.axes, keepdims=True))
        desired = self.rate * jnp.clip(norms, self.low, self.high) + (1 - self.rate) * norms
        return (source * (desired / (_EPSILON + norms))).reshape(weight.shape)
