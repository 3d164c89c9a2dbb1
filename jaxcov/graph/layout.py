"""The memory layouts of a layer's output: batch first, or in tiles with the batch last.

With the batch last, every loop that XLA emits for a CPU runs over contiguous inputs and is vectorised
however few the channels are, and any rearrangement is a gather of whole rows by a table known in advance.
"""

import abc
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from jaxcov.graph.activations import ACROSS_CHANNELS, activation
from jaxcov.graph.ops import Op, Shape, Tensor, Weights

Reduction = Callable[..., Tensor]  # jnp.sum, jnp.min or jnp.max
Table = Int[np.ndarray, "..."]  # row numbers, with -1 for padding

# Unless a gather's operand and result are stored, XLA fuses their producers and consumers into its loop,
# recomputes them for each reader, and vectorises none of it.
stored = lax.optimization_barrier


def _invert(table: Table, rows: int) -> Int[np.ndarray, "readers rows"]:
    """Returns, for each row, the places in the flat table that read it, padded with an index past its end."""
    flat = table.ravel()
    places = np.argsort(flat, kind="stable")[np.count_nonzero(flat < 0) :]
    read = flat[places]
    rank = np.arange(len(places)) - np.searchsorted(read, read)
    inverse = np.full((rank.max(initial=0) + 1, rows), flat.size, np.int32)
    inverse[rank, read] = places
    return inverse


def gather(x: Float[Array, "rows b"], table: Table, fill: float) -> Float[Array, "..."]:
    """Returns `x[table]`, with a gradient that is a gather too, since XLA runs a scatter serially."""
    rows = len(x)

    @jax.custom_vjp
    def take(x: Float[Array, "rows b"]) -> Float[Array, "..."]:
        if table.min() < 0:
            x = stored(jnp.pad(x, ((0, 1), (0, 0)), constant_values=fill))
        return x.at[table.ravel() % (rows + 1)].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def backward(_: None, g: Float[Array, "..."]) -> tuple[Float[Array, "rows b"]]:
        parts = (
            g.at[t].get(mode="fill", fill_value=0, wrap_negative_indices=False) for t in _invert(table, rows)
        )
        return (functools.reduce(jnp.add, parts),)

    take.defvjp(lambda x: (take(x), None), backward)
    return stored(take(stored(x)))


def tile_counts(shape: Shape, tile: Shape) -> Shape:
    return tuple(-(-n // t) for n, t in zip(shape[:-1], tile, strict=True))


def row_numbers(shape: Shape, tile: Shape | None) -> Table:
    """Returns the row in which each element lies when the batch is last."""
    if tile is None:
        return np.arange(math.prod(shape)).reshape(shape)
    counts, rank = tile_counts(shape, tile), len(tile)
    rows = np.arange(math.prod((*tile, shape[-1], *counts))).reshape(*tile, shape[-1], *counts)
    rows = rows.transpose(*(axis for i in range(rank) for axis in (rank + 1 + i, i)), rank)
    return rows.reshape(*np.multiply(counts, tile), -1)[tuple(map(slice, shape))]


def in_stages(reduce: Callable[..., Tensor], x: Tensor, axis: int) -> Tensor:
    """Reduces an axis 32 values at a time, since XLA is ten times slower on a longer axis."""
    while (size := x.shape[axis]) > 32 and (part := max(n for n in range(1, 33) if size % n == 0)) > 1:
        x = stored(reduce(x.reshape(*x.shape[:axis], part, -1, *x.shape[axis + 1 :]), axis=axis))
    return reduce(x, axis=axis)


class Value(NamedTuple):
    """A layer's output together with its memory layout.

    Without a `tile` the array is (batch, *shape). With one it is (place in a tile, channel, tiles × batch),
    and the last tiles may reach past the edge, where they hold numbers that mean nothing.

    A backend may pass values of its own between its `LayoutOp`s. Those have the same methods.
    """

    array: Tensor
    shape: Shape
    tile: Shape | None = None

    @classmethod
    def plain(cls, array: Tensor) -> "Value":
        return cls(array, array.shape[1:])

    @property
    def batch(self) -> int:
        return (
            len(self.array)
            if self.tile is None
            else self.array.shape[2] // math.prod(tile_counts(self.shape, self.tile))
        )

    def as_value(self) -> "Value":
        return self

    def activate(self, name: str) -> "Value":
        y = self.tiled(None) if name in ACROSS_CHANNELS else self
        return y._replace(array=activation(name)(y.array))

    def apply_in_layout(self, op: Op, w: Weights, inputs: list[Any]) -> Any:
        """Returns an operation's result if this input's layout needs its own code, and else None."""
        return None

    def reduce_early(self, reductions: Any) -> list[Tensor] | None:
        """Returns these reductions over space, if computing them now lets the array be dropped."""
        return None

    def _take(self, table: Table, fill: float = 0.0) -> Shaped[Array, "..."]:
        x = self.array.reshape(self.batch, -1).T if self.tile is None else self.array
        if np.array_equal(table.ravel(), np.arange(x.size // self.batch)):
            return x
        # Flat, or XLA may leave it transposed in memory and gather with a stride.
        return gather(
            stored(x.ravel() if self.tile is None else x).reshape(-1, self.batch),
            table.astype(np.int32),
            fill,
        )

    def table(self, span: Shape, stride: Shape, start: Shape, counts: Shape) -> Table:
        """Returns the rows that `counts` windows read from `start` on, as (*span, channels, *counts)."""
        rank, rows = len(span), row_numbers(self.shape, self.tile)
        grid = np.ogrid[tuple(map(slice, (*span, self.shape[-1], *counts)))]
        at = [start[axis] + grid[axis] + grid[rank + 1 + axis] * stride[axis] for axis in range(rank)]
        inside = functools.reduce(
            np.logical_and, ((i >= 0) & (i < n) for i, n in zip(at, self.shape, strict=False))
        )
        return np.where(
            inside, rows[(*(i.clip(0, n - 1) for i, n in zip(at, self.shape, strict=False)), grid[rank])], -1
        )

    def windows(
        self, span: Shape, stride: Shape, start: Shape, counts: Shape, fill: float = 0.0
    ) -> Float[Array, "span channels windows*b=_"]:
        """Gathers the windows that `table` describes, with `fill` beyond the edges."""
        return self._take(self.table(span, stride, start, counts), fill).reshape(
            math.prod(span), self.shape[-1], -1
        )

    def tiled(self, tile: Shape | None) -> "Value":
        """Returns the same numbers in tiles of this shape, or with the batch first if `tile` is None."""
        if tile == self.tile:
            return self
        if tile is None:
            return Value.plain(
                stored(self._take(row_numbers(self.shape, self.tile)).reshape(-1, self.batch).T).reshape(
                    -1, *self.shape
                )
            )
        return Value(
            self.windows(tile, tile, (0,) * len(tile), tile_counts(self.shape, tile)), self.shape, tile
        )

    def per_channel(self, reduce: Callable[..., Tensor], identity: float) -> Float[Array, "b channels"]:
        """Applies a reduction, such as `jnp.sum`, over the spatial axes."""
        if self.tile is None:
            return in_stages(reduce, self.array.reshape(self.batch, -1, *self.shape[-1:] or (1,)), 1)
        x, (places, channels, _) = self.array, self.array.shape
        if x.size > self.batch * math.prod(self.shape):
            inside = np.isin(np.arange(x.size // self.batch), row_numbers(self.shape, self.tile)).reshape(
                places, channels, -1
            )[:, :1]
            x = jnp.where(stored(jnp.repeat(inside, self.batch, axis=2)), x, identity)
        # In two stages, and stored in both shapes, so that XLA vectorises the gradient of each.
        x = stored(stored(reduce(x, axis=0)).reshape(channels, -1, self.batch))
        return stored(in_stages(reduce, x, 1)).T

    def per_real_channel(
        self, reduce: Reduction, identity: float, mask: Tensor
    ) -> Float[Array, "b channels"]:
        """Applies a reduction over the places that a mask flags."""
        real = jnp.expand_dims(mask, range(mask.ndim, len(self.shape) + 1)) != 0
        return Value.plain(jnp.where(real, self.tiled(None).array, identity)).per_channel(reduce, identity)

    def map_steps(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Applies a function that takes the batch first, and treats all steps alike and apart."""
        return function(self.tiled(None).array)


@dataclass(frozen=True)
class LayoutOp(Op, abc.ABC):
    """An operation that takes a value in any layout, and chooses the layout of its result."""

    @abc.abstractmethod
    def evaluate(self, w: Weights, x: Any) -> Any: ...

    def settle(self, x: Any, pending: Any) -> tuple[Any, Any] | None:
        """Returns its input and the `pending` arrays, if those are best computed before this runs."""
        return None


@dataclass(frozen=True)
class MemoOp(Op, abc.ABC):
    """An operation that reuses its earlier result when its input has changed in one patch only."""

    @abc.abstractmethod
    def recall(self, w: Weights, x: Any, memo: Tensor | None) -> tuple[Value, Tensor]:
        """Returns the operation's result, and the memo for a later pass."""
