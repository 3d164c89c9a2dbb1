"""Layers that compute their output as a small correction to that of an earlier pass."""

import abc
import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcov.backends.cpu.tiled import TiledConv
from jaxcov.graph.layout import Value, stored, tile_counts
from jaxcov.graph.ops import PRECISION, Op, Weights

_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
FUSED_ROWS = 4  # rows whose terms are summed within the loop that reads the result


class Corrected(abc.ABC):
    """An operation that also takes values of an earlier pass, and corrects them."""

    @abc.abstractmethod
    def corrected(self, w: Weights, *values: Value) -> Value:
        """Returns the output, given its input and then the earlier pass's values."""


@dataclass(frozen=True)
class Tiled(Op, Corrected):
    """Lays an image out with the batch last, for `NewRows` to read."""

    def corrected(self, w: Weights, *values: Value) -> Value:
        (x,) = values
        return x if isinstance(x, Value) and x.tile else x.tiled((1,) * (len(x.shape) - 1))


@dataclass(frozen=True)
class NewRows(TiledConv, Corrected):
    """Computes y′ = y + ΔW[rows]ᵀ · windows[rows]. A row is one input channel at one place of the window.

    Its input comes from `Tiled`. If the weights name `channels`, it gives those alone.
    """

    def corrected(self, w: Weights, *values: Value) -> Value:
        (x, y), rank, rows = values, len(self.size), len(w["rows"])
        if "channels" in w:
            narrow = stored(y.array.at[:, w["channels"]].get(**_IN_BOUNDS))
            y = Value(narrow, (*y.shape[:-1], self.features), y.tile)
        counts = tile_counts(y.shape, self.tile)
        table = x.table(self.span, self.stride, self.corner, tuple(np.multiply(counts, self.tile).tolist()))
        table = table[*(np.s_[::step] for step in self.dilation)]
        table = table.reshape(-1, *(n for pair in zip(counts, self.tile, strict=True) for n in pair))
        table = table.transpose(*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank, 2))
        flat = x.array.reshape(-1, x.batch)
        flat = stored(jnp.pad(flat, ((0, 1), (0, 0))) if table.min() < 0 else flat)
        table = (table % len(flat)).reshape(math.prod(self.tile), -1, math.prod(counts)).astype(np.int32)
        places = stored(jnp.asarray(table)[:, w["rows"]].ravel())
        windows = stored(flat.at[places].get(**_IN_BOUNDS))
        windows = windows.reshape(len(table), rows, -1)
        if rows <= FUSED_ROWS:
            delta = sum(w["delta"][None, :, row, None] * windows[:, row, None] for row in range(rows))
        else:
            each = jnp.broadcast_to(w["delta"], (len(table), self.features, rows))
            delta = stored(jnp.matmul(each, windows, precision=PRECISION))
        return y._replace(array=y.array + delta)


@dataclass(frozen=True)
class NewInputs(TiledConv, Corrected):
    """Computes y′ = y + conv(W[channels], x′ − x[channels]). Its input holds those channels alone."""

    def corrected(self, w: Weights, *values: Value) -> Value:
        new, old, y = values
        return y._replace(
            array=y.array + self.run(w, new._replace(array=new.array - old.array[:, w["channels"]])).array
        )


@dataclass(frozen=True)
class NewChannels(Op, Corrected):
    """Replaces some channels of the earlier value with those of its input."""

    def corrected(self, w: Weights, *values: Value) -> Value:
        new, old = values
        array, channels = old.array, jnp.arange(old.shape[-1])[None, :, None]
        for index in range(new.shape[-1]):
            array = jnp.where(channels == w["channels"][index], new.array[:, index, None], array)
        return old._replace(array=stored(array))


@dataclass(frozen=True)
class Turned(Op, Corrected):
    """Transposes a batch of vectors so that the batch is last. Only `NewWeights` may read the result."""

    def corrected(self, w: Weights, *values: Value) -> Value:
        return values[0]._replace(array=values[0].tiled(None).array.T, tile=None)


@dataclass(frozen=True)
class NewWeights(Op, Corrected):
    """Computes y′[j] = y[j] + Δb[j] + Σ Δw·x[i] over the changed weights (i, j) of a dense layer."""

    def corrected(self, w: Weights, *values: Value) -> Value:
        x, y = values
        terms = stored(x.array.at[w["rows"]].get(**_IN_BOUNDS) * w["delta"][:, None])
        total = stored(y.array.at[w["columns"]].add(terms, **_IN_BOUNDS)).T
        # Flat, or XLA leaves it transposed in memory until a loop that it then cannot vectorise.
        return Value.plain(stored(total.ravel()).reshape(total.shape) + w["bias"][None])
