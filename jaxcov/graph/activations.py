"""Activation functions, under the names that Keras gives them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcov.core.errors import InputError

Activation = Callable[[Float[Array, "..."]], Float[Array, "..."]]


def _relu(x: Float[Array, "..."]) -> Float[Array, "..."]:
    # Unlike XLA's maximum on a CPU, this lets a NaN through to be reported.
    return jnp.where(x <= 0, 0, x)


ACTIVATIONS: dict[str, Callable[..., Float[Array, "..."]]] = {
    "linear": lambda x: x,
    "relu": _relu,
    "relu6": jax.nn.relu6,
    "leaky_relu": lambda x, slope=0.2: jax.nn.leaky_relu(x, slope),
    "rectify": lambda x, slope, ceiling, level: jnp.where(
        x <= level, slope * (x - level), jnp.where(x >= ceiling, ceiling, x)
    ),
    "elu": jax.nn.elu,
    "selu": jax.nn.selu,
    "gelu": lambda x: x * (0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5)),  # as PyTorch; erfc takes a CPU far longer
    "gelu_tanh": jax.nn.gelu,
    "celu": jax.nn.celu,
    "clip": lambda x, low, high: jnp.where(x <= low, low, jnp.where(x >= high, high, x)),
    "hard_sigmoid": lambda x, slope=1 / 6, offset=0.5: jnp.clip(slope * x + offset, 0, 1),
    "hard_silu": jax.nn.hard_silu,
    "hard_swish": jax.nn.hard_silu,
    "hard_tanh": jax.nn.hard_tanh,
    "log_sigmoid": jax.nn.log_sigmoid,
    "thresholded_relu": lambda x, level=1.0: jnp.where(x <= level, 0, x),
    "hard_shrink": lambda x: jnp.where(jnp.abs(x) <= 0.5, 0, x),
    "soft_shrink": lambda x: x - jnp.clip(x, -0.5, 0.5),
    "tanh_shrink": lambda x: x - jnp.tanh(x),
    "sparse_plus": jax.nn.sparse_plus,
    "sparse_sigmoid": jax.nn.sparse_sigmoid,
    "squareplus": jax.nn.squareplus,
    "affine": lambda x, scale, offset: scale * x + offset,
    "scaled_tanh": lambda x, outer, inner: outer * jnp.tanh(inner * x),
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


def activation(spec: str) -> Activation:
    """Returns the function for a spec: NAME, or NAME:A,B with settings, as in hard_sigmoid:0.2,0.5."""
    name, _, settings = spec.partition(":")
    if name not in ACTIVATIONS:
        raise InputError(f"activation {name!r} is not supported")
    numbers = [float(number) for number in settings.split(",") if number]
    return lambda x: ACTIVATIONS[name](x, *numbers)


# These mix the channels, so they need the channel axis last.
ACROSS_CHANNELS = frozenset({"softmax", "log_softmax"})
# These saturate, so a search follows the value before them.
HEADS = ACROSS_CHANNELS | {"sigmoid", "angle", "tanh"}
