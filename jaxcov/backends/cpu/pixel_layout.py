"""A layout that stores images pixel by pixel, with each pixel as one row of batch × channels.

Any rearrangement of pixels is then a gather of long rows, and a convolution a matrix product with the
channels last, which is the form that runs at the processor's peak.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcov.graph.activations import ACROSS_CHANNELS, activation
from jaxcov.graph.layout import Reduction, Table, Value, in_stages, stored, tile_counts
from jaxcov.graph.ops import BatchNorm, Concatenate, Dense, Merge, Op, Shape, Tensor, Weights, add_bias

Channels = Float[Array, "b channels"]

RASTER = (1, 1)


@dataclass(frozen=True, eq=False)
class Pixels:
    """A layer's output, stored pixel by pixel. Unlike a `Value`'s, its tiles never reach past the edge."""

    array: Float[Array, "places tiles b channels"]
    shape: Shape
    tile: Shape
    # Reduces over space. Where it follows from an earlier layer's result, no pass over the array is needed.
    reduced: Callable[[Reduction], Channels]

    @classmethod
    def kept(cls, array: Tensor, shape: Shape, tile: Shape) -> "Pixels":
        """Wraps an array behind a barrier, so that it is computed once, with the channels innermost."""
        array = stored(array.reshape(math.prod(tile), -1, *array.shape[-2:]))
        rows = array.reshape(math.prod(array.shape[:2]), -1)
        return cls(
            array, shape, tile, functools.cache(lambda f: in_stages(f, rows, 0).reshape(array.shape[2:]))
        )

    @classmethod
    def of(cls, x: "Value | Pixels") -> "Pixels":
        if isinstance(x, Pixels):
            return x
        return cls.kept(x.tiled(None).array.reshape(x.batch, -1, x.shape[-1]).swapaxes(0, 1), x.shape, RASTER)

    @property
    def count(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def rows(self) -> Float[Array, "pixels b*channels=_"]:
        """The array with one long innermost axis. XLA does not vectorise a loop over 16 channels."""
        return self.array.reshape(-1, math.prod(self.array.shape[2:]))

    def with_rows(self, rows: Float[Array, "pixels b*channels=_"]) -> "Pixels":
        return Pixels.kept(stored(rows).reshape(self.array.shape), self.shape, self.tile)

    def mapped(self, function: Callable[[Weights, Tensor], Tensor], w: Weights) -> "Pixels":
        """Applies an affine function to each channel, which fuses into whatever reads the result."""

        @functools.cache
        def reduced(f: Reduction) -> Channels:
            if f is jnp.sum:
                return function(w, self.reduced(f) / self.count) * self.count
            return f(function(w, jnp.stack([self.reduced(jnp.min), self.reduced(jnp.max)])), axis=0)

        along_rows = {name: stored(jnp.tile(weight, self.array.shape[2])) for name, weight in w.items()}
        return Pixels(
            function(along_rows, self.rows).reshape(self.array.shape), self.shape, self.tile, reduced
        )

    def knowing(self, results: dict[Reduction, Channels]) -> "Pixels":
        """Returns the same image with some reductions already known, so that they are not computed again."""
        return dataclasses.replace(self, reduced=lambda f: results[f] if f in results else self.reduced(f))

    def biased(self, w: Weights) -> "Pixels":
        return self.mapped(add_bias, {"bias": w["bias"]} if "bias" in w else {})

    def as_value(self) -> Value:
        return self.tiled(None)

    def activate(self, name: str) -> "Pixels":
        if name in ACROSS_CHANNELS:
            return Pixels.kept(activation(name)(self.array), self.shape, self.tile)
        return self.with_rows(activation(name)(self.rows))

    def apply_in_layout(self, op: Op, w: Weights, inputs: "list[Value | Pixels]") -> "Pixels | None":
        return per_pixel(op, w, inputs)

    def reduce_early(self, reductions: Sequence[Reduction]) -> list[Channels]:
        return list(map(self.reduced, reductions))

    def _as_one_channel(self) -> Value:
        """Views the image as one channel, whose batch is a pixel's row."""
        return Value(stored(self.array).reshape(len(self.array), 1, -1), (*self.shape[:-1], 1), self.tile)

    def table(self, span: Shape, stride: Shape, start: Shape, counts: Shape) -> Table:
        return self._as_one_channel().table(span, stride, start, counts)

    def windows(
        self, span: Shape, stride: Shape, start: Shape, counts: Shape
    ) -> Float[Array, "span windows b c"]:
        windows = self._as_one_channel().windows(span, stride, start, counts)
        return windows.reshape(len(windows), -1, *self.array.shape[2:])

    def retiled(self, tile: Shape) -> "Pixels":
        if tile == self.tile:
            return self
        array = self.windows(tile, tile, (0, 0), tile_counts(self.shape, tile))
        return dataclasses.replace(self, array=array, tile=tile)

    def image(self) -> Float[Array, "height width b channels"]:
        return self.retiled(RASTER).array.reshape(*self.shape[:-1], *self.array.shape[2:])

    def tiled(self, tile: Shape | None) -> Value:
        return Value.plain(stored(jnp.moveaxis(self.image(), 2, 0))).tiled(tile)

    def per_real_channel(self, reduce: Reduction, identity: float, mask: Tensor) -> Channels:
        return self.tiled(None).per_real_channel(reduce, identity, mask)

    def per_channel(self, reduce: Reduction, identity: float) -> Channels:
        return self.reduced(reduce)


def keeps_pixels_apart(op: Op) -> bool:
    return op.elementwise or isinstance(op, Dense) or (isinstance(op, Concatenate) and op.axis in (-1, 3))


def per_pixel(op: Op, w: Weights, inputs: list[Value | Pixels]) -> Pixels | None:
    """Returns an operation's result, if an input is in this layout and the operation can keep it so."""
    first = next((x for x in inputs if isinstance(x, Pixels) and x.count > 1), None)
    if first is None or not keeps_pixels_apart(op):
        return None
    if any(x.shape[:-1] not in (first.shape[:-1], (1, 1)) for x in inputs):
        return None
    if isinstance(op, BatchNorm):
        return first.mapped(op, w)
    parts = [Pixels.of(x).retiled(RASTER if x.shape[:-1] == (1, 1) else first.tile) for x in inputs]
    if op != Merge("add") or len({x.shape for x in parts}) > 1:
        y = op(w, *(x.array for x in parts))
        return first if y is first.array else Pixels.kept(y, (*first.shape[:-1], y.shape[-1]), first.tile)
    result = first.with_rows(op(w, *(x.rows for x in parts)))
    sums = functools.cache(
        lambda f: op(w, *(x.reduced(f) for x in parts)) if f is jnp.sum else result.reduced(f)
    )
    return dataclasses.replace(result, reduced=sums)
