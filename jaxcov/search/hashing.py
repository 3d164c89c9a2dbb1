"""Random numbers and fingerprints from one integer hash, which XLA fuses into the loop that uses them.

JAX's own generator costs more for each pixel than the mutation does.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import define_prng_impl
from jaxtyping import Array, Float, Int, Integer, PRNGKeyArray, Shaped, UInt32

from jaxcov.graph.layout import in_stages
from jaxcov.graph.ops import Shape

Key = UInt32[Array, ""]


def mixed(x: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """Applies MurmurHash3's finaliser, in which each bit of the input turns over half of the output's."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def bits(key: Key, shape: Shape) -> UInt32[Array, "..."]:
    """Returns random words, each of which is also a key."""
    return mixed(key + lax.iota(np.uint32, math.prod(shape)) * np.uint32(0x9E3779B9)).reshape(shape)


def folded(key: UInt32[Array, "..."], number: Integer[Array, "..."] | int) -> UInt32[Array, "..."]:
    return mixed(mixed(key ^ np.uint32(0x5BD1E995)) + jnp.asarray(number).astype(np.uint32))


def below(key: Key, shape: Shape, limit: Int[Array, "..."] | int) -> Int[Array, "..."]:
    return (bits(key, shape) % jnp.asarray(limit).astype(np.uint32)).astype(jnp.int32)


def uniform(key: Key, shape: Shape) -> Float[Array, "..."]:
    """Returns random numbers strictly between 0 and 1."""
    return ((bits(key, shape) >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) / 2**23


def normal(key: Key, shape: Shape) -> Float[Array, "..."]:
    return math.sqrt(2) * lax.erf_inv(2 * uniform(key, shape) - 1)


def _draw_bits(key: UInt32[Array, " 1"], width: int, shape: Shape) -> Array:
    if width == 64:
        return lax.bitcast_convert_type(bits(key[0], (*shape, 2)), np.uint64)
    return bits(key[0], shape).astype(f"uint{width}")


_GENERATOR = define_prng_impl(
    key_shape=(1,),
    seed=lambda seed: mixed(seed.astype(np.uint32))[None],
    split=lambda key, shape: bits(folded(key[0], 0), (*shape, 1)),
    random_bits=_draw_bits,
    fold_in=lambda key, number: folded(key[0], number + 1)[None],
    name="jaxcov",
    tag="hash",
)


def call_with_key(function: Callable[[PRNGKeyArray], Any], key: Key) -> Any:
    """Calls a user's function with a key of `jax.random` that draws from this hash."""
    try:
        return function(jax.random.wrap_key_data(key[None], impl=_GENERATOR))
    except NotImplementedError:  # a few distributions, such as Poisson's, take JAX's own generator alone
        return function(jax.random.wrap_key_data(bits(key, (2,)), impl="threefry2x32"))


def fingerprints(x: Shaped[Array, "b values"]) -> UInt32[Array, "b 2"]:
    """Returns hashes that are equal for equal rows, and for others with a chance of about 2⁻⁶⁴."""
    raw = lax.bitcast_convert_type(x, np.uint8).reshape(len(x), -1)
    words = lax.bitcast_convert_type(
        jnp.pad(raw, ((0, 0), (0, -raw.shape[1] % 4))).reshape(len(x), -1, 4), np.uint32
    )
    salts = np.random.default_rng(0).integers(2**32, size=(2, 1, words.shape[1]), dtype=np.uint32)
    return in_stages(jnp.sum, mixed(words[None] + salts), 2).astype(np.uint32).T
