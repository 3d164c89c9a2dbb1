"""What one forward pass shows. Nothing is computed until a consumer asks, inside its own compiled step."""

import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcov.graph.layout import Value, stored
from jaxcov.graph.ops import Steps, Tensor


def _average_channels(value: Value, mask: Tensor | None, scaled: bool) -> Float[Array, "b channels"]:
    def over_space(reduce: Callable[..., Tensor], identity: float) -> Float[Array, "b channels"]:
        if mask is None:
            return value.per_channel(reduce, identity)
        return value.per_real_channel(reduce, identity, mask)

    places: Any = math.prod(value.shape[:-1])
    if mask is not None:
        places = jnp.maximum(mask.reshape(len(mask), -1).sum(axis=1, keepdims=True), 1) * (
            places // mask[0].size
        )
    means = over_space(jnp.sum, 0) / places
    if not scaled:
        return means
    # Stored, or XLA may compute a value anew for each use and round it another way.
    if mask is None and places == 1:
        lows = highs = means = stored(means)
    else:
        lows, highs = stored((over_space(jnp.min, jnp.inf), over_space(jnp.max, -jnp.inf)))
    low, high = lows.min(axis=1, keepdims=True), highs.max(axis=1, keepdims=True)
    # Rounding must not lift a flat channel off the layer's minimum. A constant layer gives 0/0, and a NaN
    # passes no threshold.
    return (jnp.clip(means, lows, highs) - low) / (high - low)


class Trace(NamedTuple):
    """The values of one forward pass: the outputs, the layers, and the steps of the recurrent ones."""

    logits: Float[Array, "b outputs"]  # before a closing softmax or the like
    output: Float[Array, "b outputs"]
    layers: Mapping[str, Value]
    memo: Mapping[str, Tensor]  # lets a later pass skip what a patch cannot change
    masks: Mapping[str, Tensor]  # for layers whose steps may be padding, which never counts
    steps: Mapping[str, Steps] = MappingProxyType({})  # for each direction of each recurrent layer
    answered: Tensor | None = None  # flags the steps of the output that are not padding
    heads: Mapping[str, Tensor] = MappingProxyType({})  # what the heads give within a layer of attention
    tokens: Any = None  # the input, for a task that answers each of its tokens

    def neurons(self, *, scaled: bool = False) -> Float[Array, "b n"]:
        """Returns each neuron's value: a unit's output, or a feature map's mean.

        If `scaled`, each layer's whole tensor is first mapped onto [0, 1], input by input.
        """
        empty = self.logits[:, :0]
        means = (
            _average_channels(value, self.masks.get(name), scaled) for name, value in self.layers.items()
        )
        return jnp.concatenate([empty, *means], axis=1)
