"""DeepHunter's nine blurs of an 8-bit image, with OpenCV's windows and borders."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcov.graph.layout import stored
from jaxcov.search.mutators.geometry import Image, Images

_TAPS = {
    **{f"box{size}": (1,) * size for size in (3, 4, 5)},
    "gaussian3": (1, 2, 1),
    "gaussian5": (1, 4, 6, 4, 1),
    "gaussian7": (2, 7, 14, 18, 14, 7, 2),
}
NAMES = (*_TAPS, "median3", "median5", "bilateral")

_REACH = 3
_SIGMA = 50  # of the bilateral filter, in pixels and in grey levels


def _sum(terms: Iterable[Any]) -> Any:
    return functools.reduce(jnp.add, terms)


def _least(a: Array, b: Array, c: Array) -> Array:
    return jnp.minimum(jnp.minimum(a, b), c)


def _most(a: Array, b: Array, c: Array) -> Array:
    return jnp.maximum(jnp.maximum(a, b), c)


def _middle(a: Array, b: Array, c: Array) -> Array:
    return jnp.maximum(jnp.minimum(a, b), jnp.minimum(jnp.maximum(a, b), c))


class _Framed:
    """An image with a border, flattened, so that each neighbour is a shifted slice and every loop is long."""

    def __init__(self, image: Image, border: Any) -> None:
        (channels, self.height, self.width), self.stride = image.shape, image.shape[2] + 2 * _REACH
        places = np.pad(
            np.arange(image[0].size).reshape(image.shape[1:]), ((_REACH, _REACH + 1), (_REACH,) * 2), border
        )
        self.flat = stored(image.reshape(channels, -1)[:, places.ravel()])

    def at(self, down: int, right: int, flat: Array | None = None) -> Array:
        start = (_REACH + down) * self.stride + _REACH + right
        return (self.flat if flat is None else flat)[:, start : start + self.height * self.stride]

    def separable(self, taps: tuple[int, ...]) -> Array:
        offsets, flat = list(enumerate(taps, -(len(taps) // 2))), self.flat.astype(jnp.float32)
        # Shortened at the end alone, so the second pass reads each sum `_REACH` places to the left.
        across = stored(
            _sum(tap * flat[:, _REACH + right :][:, : flat.shape[1] - 2 * _REACH] for right, tap in offsets)
        )
        return _sum(tap * self.at(down, -_REACH, across) for down, tap in offsets) / sum(taps) ** 2

    def median(self, size: int) -> Array:
        """Finds, bit by bit from the top, the largest value that more than half of the window reaches."""
        window = [self.at(y, x) for y, x in itertools.product(range(-(size // 2), size // 2 + 1), repeat=2)]
        median = jnp.zeros_like(window[0])
        for bit in (128, 64, 32, 16, 8, 4, 2, 1):
            reaching = _sum((value >= median + bit).astype(np.uint8) for value in window)
            median = stored(jnp.where(reaching > len(window) // 2, median + bit, median))
        return median.astype(jnp.float32)

    def median_of_nine(self) -> Array:
        """Returns the median of 3×3. Each column of three is sorted once, and serves three windows."""
        span = self.flat.shape[1] - 2 * self.stride
        a, b, c = (self.flat[:, row * self.stride :][:, :span] for row in range(3))
        columns = stored((_least(a, b, c), _middle(a, b, c), _most(a, b, c)))
        lows, middles, highs = ([self.at(-1, right, own) for right in (-1, 0, 1)] for own in columns)
        return _middle(_most(*lows), _middle(*middles), _least(*highs)).astype(jnp.float32)

    def bilateral(self) -> Array:
        """Applies the bilateral filter. Two pixels give each other one weight, so half the disc serves."""
        flat, places = stored(self.flat.astype(jnp.float32)), range(-_REACH, _REACH + 1)
        half = [(y, x) for y in places for x in places if (y, x) > (0, 0) and y * y + x * x <= _REACH**2]
        span = flat.shape[1] - _REACH * self.stride
        unlike = [jnp.abs(flat[:, y * self.stride + x :][:, :span] - flat[:, :span]) for y, x in half]
        apart = np.square(half).sum(axis=1, dtype=np.float32)[:, None, None]
        exponents = apart + stored(jnp.stack(unlike)).sum(axis=1, keepdims=True) ** 2
        weights = stored(jnp.exp(exponents / (-2 * _SIGMA**2)))
        terms = [
            term
            for (y, x), own in zip(half, weights, strict=True)
            for term in (
                (self.at(0, 0, own), self.at(y, x, flat)),
                (self.at(-y, -x, own), self.at(-y, -x, flat)),
            )
        ]
        total = self.at(0, 0, flat) + _sum(weight * value for weight, value in terms)
        return total / (1 + _sum(weight for weight, _ in terms))


def apply_blurs(image: Image) -> Images:
    """Returns all blurs, in the order of `NAMES`."""
    mirrored, extended = _Framed(image, "reflect"), _Framed(image, "edge")
    blurs = [
        *map(mirrored.separable, _TAPS.values()),
        extended.median_of_nine(),
        extended.median(5),
        mirrored.bilateral(),
    ]
    framed = stored(jnp.stack(blurs)).reshape(len(blurs), len(image), mirrored.height, -1)
    return stored(framed[..., : mirrored.width]).reshape(len(blurs), len(image), -1)
