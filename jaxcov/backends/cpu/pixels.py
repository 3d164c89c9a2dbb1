"""Convolution, pooling and padding on `Pixels`."""

import abc
import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcov.backends.cpu.pixel_layout import RASTER, Pixels
from jaxcov.backends.cpu.shifts import Depthwise, shifted
from jaxcov.backends.cpu.tiled import Packed
from jaxcov.graph.layout import LayoutOp, Value, gather, row_numbers, stored
from jaxcov.graph.ops import PRECISION, Conv, GlobalPool, Pad, Shape, Weights, Windowed


@dataclass(frozen=True)
class OnPixels(Packed, LayoutOp):
    """An operation that runs in the `Pixels` layout."""

    def evaluate(self, w: Weights, x: Value | Pixels) -> Value | Pixels:
        return self.run(w, Pixels.of(x))

    def settle(self, x: Value | Pixels, pending: Any) -> tuple[Pixels, Any] | None:
        if not isinstance(x, Pixels):
            return None
        array, pending = stored((x.array, pending))
        return replace(x, array=array), pending

    @abc.abstractmethod
    def run(self, w: Weights, x: Pixels) -> Value | Pixels: ...


@dataclass(frozen=True)
class PixelConv(Conv, OnPixels):
    """Gathers each output's window into a row, and multiplies once. A 1×1 kernel needs no gather."""

    tile: Shape = RASTER  # of its output

    def run(self, w: Weights, x: Pixels) -> Pixels:
        shape, kernel = self.shape(x.shape), w["kernel"].reshape(-1, self.features)
        if self.size == self.stride == RASTER and shape[:-1] == x.shape[:-1]:
            rows, tile = stored(x.array).reshape(-1, len(kernel)), x.tile
        else:
            rows, tile = self._gathered(x), self.tile
        y = jnp.matmul(rows, kernel, precision=PRECISION)
        return Pixels.kept(y.reshape(-1, x.array.shape[2], self.features), shape, tile).biased(w)

    def _gathered(self, x: Pixels) -> Float[Array, "outputs*b=_ taps*channels=_"]:
        extent, batch = self.shape(x.shape)[:-1], x.array.shape[2]
        table = x.table(self.span, self.stride, self.corner, extent)
        table = table[:: self.dilation[0], :: self.dilation[1]].reshape(math.prod(self.size), -1)
        pixels = table.T[np.argsort(row_numbers((*extent, 1), self.tile).ravel()), None]
        rows = np.where(pixels < 0, -1, pixels * batch + np.arange(batch)[:, None]).astype(np.int32)
        return gather(stored(x.array).reshape(-1, x.shape[-1]), rows, 0.0).reshape(len(pixels) * batch, -1)


@dataclass(frozen=True)
class PixelDepthwise(Depthwise, OnPixels):
    def run(self, w: Weights, x: Pixels) -> Pixels:
        return Pixels.kept(self.summed(w, x.image(), 0), self.shape(x.shape), RASTER)


@dataclass(frozen=True)
class PixelPool(Windowed, OnPixels):
    """Max or average pooling. Padding counts in neither."""

    average: bool

    def run(self, w: Weights, x: Pixels) -> Pixels:
        shape = self.shape(x.shape)
        if not self.average:
            return Pixels.kept(
                functools.reduce(jnp.maximum, shifted(self, x.image(), 0, -math.inf)), shape, RASTER
            )
        inside = (x.table(self.size, self.stride, self.corner, shape[:-1]) >= 0).sum((0, 1, 2), np.float32)
        return Pixels.kept(sum(shifted(self, x.image(), 0)) / inside[..., None, None], shape, RASTER)


@dataclass(frozen=True)
class PixelPad(Pad, OnPixels):
    def run(self, w: Weights, x: Pixels) -> Pixels:
        return Pixels.kept(jnp.pad(x.image(), (*self.padding, (0, 0), (0, 0))), self.shape(x.shape), RASTER)


@dataclass(frozen=True)
class PixelGlobalPool(GlobalPool, OnPixels):
    def run(self, w: Weights, x: Pixels) -> Value:
        y = x.reduced(jnp.sum) / x.count if self.reduction == "mean" else x.reduced(jnp.max)
        return Value.plain(y.reshape(-1, *self.shape(x.shape)))
