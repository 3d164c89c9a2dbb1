"""Layers with many channels, on images stored pixel by pixel: each pixel is one row of batch × channels.

Any rearrangement of pixels is then a gather of long rows, and a convolution a matrix product with the
channels last, which is the form that runs at the processor's peak.
"""

import abc
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcov.models.layout import Table, Value, gather, in_stages, row_numbers, stored, tile_counts
from jaxcov.models.lowering.tiled import Packed
from jaxcov.models.ops import (
    PRECISION,
    Concatenate,
    Conv,
    Dense,
    GlobalPool,
    Op,
    Pad,
    Shape,
    Tensor,
    Weights,
    Windowed,
    add_bias,
)

RASTER = (1, 1)


class Pixels(NamedTuple):
    """A layer's output. Unlike a `Value`'s, its tiles never reach past the edge."""

    array: Float[Array, "places tiles b channels"]
    shape: Shape
    tile: Shape

    @classmethod
    def of(cls, x: "Value | Pixels") -> "Pixels":
        if isinstance(x, Pixels):
            return x
        array = x.tiled(None).array
        return cls(stored(array.reshape(1, len(array), -1, x.shape[-1]).swapaxes(1, 2)), x.shape, RASTER)

    def _as_value(self) -> Value:
        """One channel, whose batch is a pixel's row."""
        return Value(self.array.reshape(len(self.array), 1, -1), (*self.shape[:-1], 1), self.tile)

    def table(self, span: Shape, stride: Shape, start: Shape, counts: Shape) -> Table:
        return self._as_value().table(span, stride, start, counts)

    def windows(
        self, span: Shape, stride: Shape, start: Shape, counts: Shape, fill: float = 0.0
    ) -> Float[Array, "span windows b channels"]:
        windows = self._as_value().windows(span, stride, start, counts, fill)
        return windows.reshape(len(windows), -1, *self.array.shape[2:])

    def retiled(self, tile: Shape) -> "Pixels":
        if tile == self.tile:
            return self
        return Pixels(self.windows(tile, tile, (0, 0), tile_counts(self.shape, tile)), self.shape, tile)

    def tiled(self, tile: Shape | None) -> Value:
        array = stored(self.retiled(RASTER).array[0].swapaxes(0, 1))
        return Value.plain(array.reshape(-1, *self.shape)).tiled(tile)

    def per_channel(self, reduce: Callable[..., Tensor], identity: float) -> Float[Array, "b channels"]:
        return in_stages(reduce, self.array.reshape(-1, *self.array.shape[2:]), 0)


def keeps_pixels_apart(op: Op) -> bool:
    return op.elementwise or isinstance(op, Dense) or (isinstance(op, Concatenate) and op.axis in (-1, 3))


def per_pixel(op: Op, w: Weights, inputs: list[Value | Pixels]) -> Pixels | None:
    """The result, if an input is in this layout and the operation keeps the pixels apart."""
    first = next((x for x in inputs if isinstance(x, Pixels) and math.prod(x.shape[:-1]) > 1), None)
    if first is None or not keeps_pixels_apart(op):
        return None
    if any(x.shape[:-1] not in (first.shape[:-1], (1, 1)) for x in inputs):
        return None
    arrays = [Pixels.of(x).retiled(RASTER if x.shape[:-1] == (1, 1) else first.tile).array for x in inputs]
    y = op(w, *arrays)
    # Or each block of a residual network would add up all the blocks before it anew.
    return Pixels(stored(y) if len(inputs) > 1 else y, (*first.shape[:-1], y.shape[-1]), first.tile)


@dataclass(frozen=True)
class OnPixels(Packed, abc.ABC):
    @abc.abstractmethod
    def run(self, w: Weights, x: Pixels) -> Value | Pixels: ...


def _start(op: Windowed | Pad) -> Shape:
    return tuple(-before for before, _ in op.padding)


@dataclass(frozen=True)
class PixelConv(Conv, OnPixels):
    """Gathers each output's window into a row, and multiplies once. A 1×1 kernel needs no gather."""

    tile: Shape = RASTER  # of its output

    def run(self, w: Weights, x: Pixels) -> Pixels:
        shape, batch = self.shape(x.shape), x.array.shape[2]
        if self.size == self.stride == RASTER and shape[:-1] == x.shape[:-1]:
            rows, tile = stored(x.array), x.tile
        else:
            rows, tile = self._gathered(x), self.tile
        kernel = w["kernel"].reshape(-1, self.features)
        y = stored(jnp.matmul(rows.reshape(-1, len(kernel)), kernel, precision=PRECISION))
        return Pixels(add_bias(w, y.reshape(math.prod(tile), -1, batch, self.features)), shape, tile)

    def _gathered(self, x: Pixels) -> Float[Array, "outputs*b*taps channels"]:
        (*extent, _), batch = self.shape(x.shape), x.array.shape[2]
        table = x.table(self.span, self.stride, _start(self), tuple(extent))
        table = table[:: self.dilation[0], :: self.dilation[1], 0].reshape(math.prod(self.size), -1)
        order = np.argsort(row_numbers((*extent, 1), self.tile).ravel())
        pixels: Any = table.T[order][:, None]
        rows = np.where(pixels < 0, -1, pixels * batch + np.arange(batch)[:, None])
        return gather(stored(x.array).reshape(-1, x.shape[-1]), rows.astype(np.int32), 0.0)


@dataclass(frozen=True)
class PixelPool(Windowed, OnPixels):
    """Max or average pooling. Padding counts in neither."""

    average: bool

    def run(self, w: Weights, x: Pixels) -> Pixels:
        shape = self.shape(x.shape)
        window = self.size, self.stride, _start(self), shape[:-1]
        windows = x.windows(*window, fill=0.0 if self.average else -math.inf)
        if not self.average:
            return Pixels(stored(functools.reduce(jnp.maximum, list(windows)))[None], shape, RASTER)
        inside = (x.table(*window) >= 0).sum(axis=(0, 1), dtype=np.float32).reshape(-1, 1, 1)
        return Pixels(stored(windows.sum(axis=0) / inside)[None], shape, RASTER)


@dataclass(frozen=True)
class PixelPad(Pad, OnPixels):
    def run(self, w: Weights, x: Pixels) -> Pixels:
        shape = self.shape(x.shape)
        return Pixels(x.windows(RASTER, RASTER, _start(self), shape[:-1]), shape, RASTER)


@dataclass(frozen=True)
class PixelGlobalPool(GlobalPool, OnPixels):
    def run(self, w: Weights, x: Pixels) -> Value:
        mean = self.reduction == "mean"
        y = x.per_channel(jnp.sum, 0) / math.prod(x.shape[:-1]) if mean else x.per_channel(jnp.max, -math.inf)
        return Value.plain(y.reshape(-1, *self.shape(x.shape)))
