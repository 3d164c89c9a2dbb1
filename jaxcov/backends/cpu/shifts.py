"""Reads windows as shifted copies of an image, which one vectorised loop can combine."""

import functools
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcov.graph.layout import stored
from jaxcov.graph.ops import Conv, Tensor, Weights, Windowed, add_bias

MOST_PLACES = 64  # of a window, since they are unrolled


def shifted(op: Windowed, x: Tensor, first: int, fill: float = 0.0) -> list[Tensor]:
    """Returns what each place of the window reads. The spatial axes of `x` start at axis `first`."""
    axes, padding = slice(first, first + len(op.size)), [(0, 0)] * x.ndim
    padding[axes] = op.padding
    x = stored(jnp.pad(x, padding, constant_values=fill)) if any(map(any, padding)) else stored(x)

    def read(place: tuple[int, ...]) -> Tensor:
        start, stop, step = np.zeros(x.ndim, int), np.array(x.shape), np.ones(x.ndim, int)
        start[axes], step[axes] = np.multiply(place, op.dilation if isinstance(op, Conv) else 1), op.stride
        stop[axes] += start[axes] + 1 - op.span
        return lax.slice(x, start.tolist(), stop.tolist(), step.tolist())

    return list(map(read, np.ndindex(op.size)))


@dataclass(frozen=True)
class Depthwise(Conv):
    """A convolution in which each input channel is a group. XLA's own is 30 times slower on a CPU."""

    def summed(self, w: Weights, x: Tensor, first: int) -> Tensor:
        images = shifted(self, x.repeat(self.features // self.groups, axis=-1), first)
        terms = map(jnp.multiply, images, w["kernel"].reshape(len(images), *[1] * (x.ndim - 1), -1))
        return add_bias(w, functools.reduce(jnp.add, terms))

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return stored(self.summed(w, x[0], 1))
