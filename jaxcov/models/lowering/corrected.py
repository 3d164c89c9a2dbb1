"""A convolution's output from that of another kernel, which differs in a few rows alone."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxcov.models.layout import Value, stored, tile_counts
from jaxcov.models.lowering.tiled import TiledConv
from jaxcov.models.ops import PRECISION, Weights

_FUSED = 4  # rows whose terms are summed within the loop that reads the result


def differing_rows(old: Float[np.ndarray, "..."], new: Float[np.ndarray, "..."]) -> np.ndarray:
    """A row holds the weights of one input channel at one place of the window."""
    return np.flatnonzero((old != new).any(axis=-1))


@dataclass(frozen=True)
class Corrected(TiledConv):
    """y′ = y + ΔW[rows]ᵀ · windows[rows], which gathers and multiplies those rows alone."""

    rows: int = 0

    def difference(self, old: Float[np.ndarray, "..."], new: Float[np.ndarray, "..."]) -> Weights:
        """Its weights. Rows to spare change nothing."""
        own = differing_rows(old, new)
        rows, delta = np.zeros(self.rows, np.int32), np.zeros((self.features, self.rows), np.float32)
        rows[: len(own)], delta[:, : len(own)] = own, (new - old).reshape(-1, self.features)[own].T
        return {"rows": rows, "delta": delta}  # type: ignore[dict-item]

    def corrected(self, w: Weights, x: Value, y: Value) -> Value:
        rank, counts = len(self.size), tile_counts(y.shape, self.tile)
        x = x if x.tile else x.tiled((1,) * rank)
        start, extent = tuple(-pad for pad, _ in self.padding), tuple(np.multiply(counts, self.tile).tolist())
        table = x.table(self.span, self.stride, start, extent)[
            tuple(slice(None, None, d) for d in self.dilation)
        ]
        table = table.reshape(-1, *(n for pair in zip(counts, self.tile, strict=True) for n in pair))
        table = table.transpose(*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank, 2))
        flat = x.array.reshape(-1, x.batch)
        flat = stored(jnp.pad(flat, ((0, 1), (0, 0))) if table.min() < 0 else flat)
        table = (table % len(flat)).reshape(math.prod(self.tile), -1, math.prod(counts)).astype(np.int32)
        places = stored(jnp.asarray(table)[:, w["rows"]].ravel())
        windows = stored(flat.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False))
        windows = windows.reshape(len(table), self.rows, -1)
        if self.rows <= _FUSED:
            delta = sum(w["delta"][None, :, row, None] * windows[:, row, None] for row in range(self.rows))
        else:
            each = jnp.broadcast_to(w["delta"], (len(table), self.features, self.rows))
            delta = stored(jnp.matmul(each, windows, precision=PRECISION))
        return y._replace(array=y.array + delta)
