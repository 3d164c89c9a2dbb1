"""3×3 convolution by Winograd's F(4×4, 3×3), which multiplies a quarter as often (Lavin and Gray, CVPR 2016).

A tile of outputs is Aᵀ[(G·kernel·Gᵀ) ⊙ (Bᵀ·window·B)]A. Its rounding differs from place to place of a tile,
which breaks a pool's ties, so it serves passes that take no gradient.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcov.models.layout import stored, tile_counts
from jaxcov.models.lowering.pixel_layout import RASTER, Pixels
from jaxcov.models.lowering.pixels import OnPixels, corner
from jaxcov.models.ops import PRECISION, Conv, Shape, Tensor, Weights

TILE = (4, 4)

# With infinity. They round several times less than the usual ±1 and ±2, and leave as many zeros.
_POINTS = np.array([0, 0.625, -0.625, 1.5, -1.5])


def _powers(count: int) -> Float[np.ndarray, "6 count"]:
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


_SCALES = np.abs(np.linalg.inv(_powers(6))).max(axis=0)[:, None]
_B, _G, _A = (np.linalg.inv(_powers(6)).T / _SCALES).round(12), _powers(3) * _SCALES, _powers(4).T


def _mixed(matrix: np.ndarray, parts: Sequence[Tensor], axis: int) -> Tensor:
    """As sums that skip the zeros: a product with so small a matrix is slower."""
    sums = (
        functools.reduce(jnp.add, (float(c) * x for c, x in zip(row, parts, strict=True) if c))
        for row in matrix
    )
    return stored(jnp.concatenate(list(sums), axis))


def _along(matrix: np.ndarray, x: Tensor, axis: int) -> Tensor:
    return _mixed(matrix, [lax.slice_in_dim(x, k, k + 1, axis=axis) for k in range(x.shape[axis])], axis)


def _with_neighbours(x: Tensor, axis: int) -> Tensor:
    """Bᵀ along `axis` of whole tiles, whose windows reach one place into the tiles on either side."""

    def from_tile(place: Tensor, step: int) -> Tensor:
        padding = [(-step, step, 0) if other == axis + 2 else (0, 0, 0) for other in range(x.ndim)]
        return lax.pad(place, np.float32(0), padding)

    places = [lax.slice_in_dim(x, k, k + 1, axis=axis) for k in range(4)]
    return _mixed(_B, [from_tile(places[-1], -1), *places, from_tile(places[0], 1)], axis)


@dataclass(frozen=True)
class Winograd(Conv, OnPixels):
    def pack(self, w: Weights) -> Weights:
        spread: Any = np.kron(_G, _G).astype(np.float32) @ w["kernel"].reshape(9, -1)
        return {**w, "kernel": spread.reshape(36, -1, self.features)}

    def aligned(self, shape: Shape) -> bool:
        """Whether the tiles of its input and output coincide, so that nothing need be gathered."""
        return self.padding == ((1, 1), (1, 1)) and shape[0] % 4 == shape[1] % 4 == 0

    def _spread(self, x: Pixels, counts: Shape) -> Float[Array, "6 6 ..."]:
        if self.aligned(x.shape):
            rows = _with_neighbours(stored(x.retiled(TILE).array).reshape(4, 4, counts[0], -1), 0)
            return _with_neighbours(rows.reshape(6, 4, *counts, -1), 1)
        windows = x.windows((6, 6), TILE, corner(self), counts)
        return _along(_B, _along(_B, windows.reshape(6, 6, -1), 1), 0)

    def run(self, w: Weights, x: Pixels) -> Pixels:
        shape = self.shape(x.shape)
        counts = tile_counts(shape, TILE)
        spread = self._spread(x, counts).reshape(36, -1, x.shape[-1])
        products = stored(jnp.matmul(spread, w["kernel"], precision=PRECISION))
        tiles = _along(_A, _along(_A, products.reshape(6, 6, -1), 1), 0)
        y = Pixels.kept(tiles.reshape(-1, x.array.shape[2], self.features), shape, TILE)
        if shape[0] % 4 or shape[1] % 4:
            y = Pixels.kept(y.retiled(RASTER).array, shape, RASTER)  # without what lies past the edge
        return y.biased(w)
