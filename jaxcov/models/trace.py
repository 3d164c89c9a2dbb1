"""What one forward pass shows. Nothing is computed until a consumer asks, inside its own compiled step."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcov.models.layout import Value
from jaxcov.models.ops import Tensor


def _channel_means(value: Value, scaled: bool) -> Float[Array, "b channels"]:
    means = value.per_channel(jnp.sum, 0) / math.prod(value.shape[:-1])
    if not scaled:
        return means
    lows, highs = value.per_channel(jnp.min, jnp.inf), value.per_channel(jnp.max, -jnp.inf)
    low, high = lows.min(axis=1, keepdims=True), highs.max(axis=1, keepdims=True)
    # Rounding must not lift a flat channel off the layer's minimum. A constant layer gives 0/0, and a NaN
    # passes no threshold.
    return (jnp.clip(means, lows, highs) - low) / (high - low)


class Trace(NamedTuple):
    logits: Float[Array, "b outputs"]  # before a closing softmax or the like
    output: Float[Array, "b outputs"]
    layers: Mapping[str, Value]
    memo: Mapping[str, Tensor]  # lets a later pass skip what a patch cannot change

    def neurons(self, *, scaled: bool = False) -> Float[Array, "b n"]:
        """Each neuron's value: a unit's output, or a feature map's mean.

        If `scaled`, each layer's whole tensor is first mapped onto [0, 1], input by input.
        """
        empty = self.logits[:, :0]
        return jnp.concatenate([empty, *(_channel_means(v, scaled) for v in self.layers.values())], axis=1)
