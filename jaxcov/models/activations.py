"""Activation functions, under the names that Keras gives them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Activation = Callable[[Float[Array, "..."]], Float[Array, "..."]]


def _relu(x: Float[Array, "..."]) -> Float[Array, "..."]:
    # Unlike XLA's maximum on a CPU, this lets a NaN through to be reported.
    return jnp.where(x <= 0, 0, x)


ACTIVATIONS: dict[str, Activation] = {
    "linear": lambda x: x,
    "relu": _relu,
    "relu6": jax.nn.relu6,
    "leaky_relu": lambda x: jax.nn.leaky_relu(x, 0.2),
    "elu": jax.nn.elu,
    "selu": jax.nn.selu,
    "gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "mish": jax.nn.mish,
    "softplus": jax.nn.softplus,
    "softsign": jax.nn.soft_sign,
    "exponential": jnp.exp,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "softmax": jax.nn.softmax,
    "log_softmax": jax.nn.log_softmax,
    "angle": lambda x: 2 * jnp.arctan(x),  # the head of the Dave networks
}

# These mix the channels, so they need the channel axis last.
ACROSS_CHANNELS = frozenset({"softmax", "log_softmax"})
# These saturate, so a search follows the value before them.
HEADS = ACROSS_CHANNELS | {"sigmoid", "angle", "tanh"}
