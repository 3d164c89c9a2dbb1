"""Depthwise convolution as a sum of shifted images, which is 30 times faster than XLA's on a CPU."""

import functools
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcov.models.layout import stored
from jaxcov.models.lowering.pixels import RASTER, OnPixels, Pixels
from jaxcov.models.ops import Conv, Tensor, Weights, add_bias


@dataclass(frozen=True)
class Depthwise(Conv):
    """Each input channel is a group."""

    def summed(self, w: Weights, x: Tensor, first: int) -> Tensor:
        """`x` has its spatial axes from `first` on, and its channels last."""
        axes = slice(first, first + len(self.size))
        padding = [(0, 0)] * x.ndim
        padding[axes] = self.padding
        x = stored(jnp.pad(x, padding).repeat(self.features // self.groups, axis=-1))

        def term(tap: tuple[int, ...]) -> Tensor:
            start, stop, step = np.zeros(x.ndim, int), np.array(x.shape), np.ones(x.ndim, int)
            start[axes], step[axes] = np.multiply(tap, self.dilation), self.stride
            stop[axes] += start[axes] + 1 - self.span
            return lax.slice(x, start.tolist(), stop.tolist(), step.tolist()) * w["kernel"][*tap, 0]

        return stored(add_bias(w, functools.reduce(jnp.add, map(term, np.ndindex(self.size)))))

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return self.summed(w, x[0], 1)


@dataclass(frozen=True)
class PixelDepthwise(Depthwise, OnPixels):
    def run(self, w: Weights, x: Pixels) -> Pixels:
        y = self.summed(w, x.retiled(RASTER).array.reshape(*x.shape[:-1], *x.array.shape[2:]), 0)
        return Pixels(y.reshape(1, -1, *y.shape[2:]), self.shape(x.shape), RASTER)
