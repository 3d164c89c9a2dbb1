"""Convolution as one gather and one matrix product, and pooling to match, on tiled values."""

import abc
import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Integer

from jaxcov.graph.layout import LayoutOp, Value, stored, tile_counts
from jaxcov.graph.ops import PRECISION, Conv, Op, Shape, Tensor, Weights, Windowed

Box = tuple[tuple[int, int], ...]  # start and stop on each spatial axis


@dataclass(frozen=True)
class Packed(Op):
    """An operation that takes its weights in an arrangement of its own."""

    def pack(self, w: Weights) -> Weights:
        """Returns the weights in the form that this operation takes."""
        return w


@dataclass(frozen=True)
class Lowered(Packed, LayoutOp):
    """An operation on a `Value`, plain or tiled."""

    def evaluate(self, w: Weights, x: Any) -> Value:
        return self.run(w, x.as_value())

    @abc.abstractmethod
    def run(self, w: Weights, x: Value) -> Value: ...


@dataclass(frozen=True)
class TiledConv(Conv, Lowered):
    """Computes a `tile` of neighbouring outputs from each gathered window.

    A 2×2 tile reads 6×6 pixels for a 5×5 kernel, in place of four times 5×5, and gives the matrix product
    four times the rows. That costs some multiplications by zero and pays where the channels are few.
    """

    tile: Shape = ()

    @property
    def tile_span(self) -> Shape:
        return tuple(k + (t - 1) * s for k, t, s in zip(self.span, self.tile, self.stride, strict=True))

    def sources(self, shape: Shape) -> Int[np.ndarray, "tile*features=_ window"]:
        """Returns each matrix entry's index in a flat kernel of this shape, or the kernel's size for a 0."""
        size = math.prod(shape)
        sources = np.full((*self.tile, self.features, *self.tile_span, shape[-2]), size)
        for place in np.ndindex(self.tile):
            axes = zip(place, self.stride, self.span, self.dilation, strict=True)
            taps = (slice(i * s, i * s + span, d) for i, s, span, d in axes)
            sources[*place, :, *taps] = np.moveaxis(np.arange(size).reshape(shape), -1, 0)
        return sources.reshape(math.prod(self.tile) * self.features, -1)

    def pack(self, w: Weights) -> Weights:
        """Turns the kernel into the matrix that maps a window to a tile. NumPy weights stay NumPy arrays."""
        kernel, xp = w["kernel"], w["kernel"].__array_namespace__()
        matrix = xp.concatenate([kernel.ravel(), xp.zeros(1, kernel.dtype)])[_sources(self, kernel.shape)]
        return {"matrix": matrix} | ({"bias": w["bias"]} if self.bias else {})

    def tiles(self, w: Weights, x: Value, box: Box) -> Float[Array, "tile channels tiles*b=_"]:
        """Computes the tiles of the output that lie in `box`, which counts in tiles."""
        step = tuple(t * s for t, s in zip(self.tile, self.stride, strict=True))
        start = tuple(a * s - pad for (a, _), s, (pad, _) in zip(box, step, self.padding, strict=True))
        windows = x.windows(self.tile_span, step, start, tuple(b - a for a, b in box))
        y = jnp.matmul(w["matrix"], windows.reshape(-1, windows.shape[2]), precision=PRECISION)
        y = stored(y.reshape(math.prod(self.tile), self.features, -1))
        return y + w["bias"][None, :, None] if self.bias else y

    def run(self, w: Weights, x: Value) -> Value:
        shape = self.shape(x.shape)
        return Value(self.tiles(w, x, tuple((0, n) for n in tile_counts(shape, self.tile))), shape, self.tile)


_sources = functools.lru_cache(64)(TiledConv.sources)


@jax.custom_vjp
def _first_maximum(x: Float[Array, "window ..."]) -> Float[Array, "..."]:
    """Returns the maximum over the first axis. Its gradient goes to the first of equal values."""
    return stored(functools.reduce(jnp.maximum, list(x)))


def _remember_winner(x: Tensor) -> tuple[Tensor, tuple[Integer[Array, "..."], Integer[Array, " window"]]]:
    best, places = _first_maximum(x), jnp.arange(len(x), dtype=np.min_scalar_type(len(x)))
    winner = jnp.broadcast_to(places[-1], best.shape)
    for place in reversed(range(len(x) - 1)):
        winner = jnp.where(x[place] == best, place, winner)
    return best, (stored(winner), places)


def _to_winner(kept: tuple[Integer[Array, "..."], Integer[Array, " window"]], g: Tensor) -> tuple[Tensor]:
    winner, places = kept
    return (jnp.where(places.reshape(-1, *[1] * g.ndim) == winner[None], stored(g)[None], 0),)


_first_maximum.defvjp(_remember_winner, _to_winner)


@dataclass(frozen=True)
class GatherPool(Windowed, Lowered):
    """Max pooling, or unpadded average pooling, in the layout that its input has.

    XLA's own pooling and its gradient take longer than the convolutions around them. Where the input's
    tiles are the windows, as after a 2×2 tiled convolution, nothing is even gathered.
    """

    average: bool

    def run(self, w: Weights, x: Value) -> Value:
        shape, flat = self.shape(x.shape), (1,) * len(self.size)
        if x.tile is None:
            # With the batch as one more spatial axis, the channels can play the part of the batch.
            image = Value(x.array.reshape(1, 1, -1), (*x.array.shape[:-1], 1), (1, *flat))
            pool = GatherPool((1, *self.size), (1, *self.stride), ((0, 0), *self.padding), self.average)
            return Value.plain(pool.run(w, image).array.reshape(-1, *shape))
        windows = x.windows(self.size, self.stride, self.corner, shape[:-1], fill=-math.inf)
        pooled = stored(windows.mean(axis=0)) if self.average else _first_maximum(windows)
        return Value(pooled[None], shape, flat)
