"""3×3 convolution by Winograd's F(4×4, 3×3), which multiplies a quarter as often (Lavin and Gray, CVPR 2016).

A tile of outputs is Aᵀ[(G·kernel·Gᵀ) ⊙ (Bᵀ·window·B)]A. Its rounding differs from place to place of a tile,
which breaks a pool's ties: a gradient then goes to any of the tied places, and not to the first.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcov.backends.cpu.pixel_layout import RASTER, Pixels
from jaxcov.backends.cpu.pixels import OnPixels
from jaxcov.graph.layout import stored, tile_counts
from jaxcov.graph.ops import PRECISION, Conv, Shape, Tensor, Weights

TILE = (4, 4)

# With infinity. They round several times less than the usual ±1 and ±2, and leave as many zeros.
_POINTS = np.array([0, 0.625, -0.625, 1.5, -1.5])


def _powers(count: int) -> Float[np.ndarray, "6 count"]:
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


_SCALES = np.abs(np.linalg.inv(_powers(6))).max(axis=0)[:, None]
_B, _G, _A = (np.linalg.inv(_powers(6)).T / _SCALES).round(12), _powers(3) * _SCALES, _powers(4).T


def _mixed(matrix: np.ndarray, parts: Sequence[Tensor], axis: int) -> Tensor:
    """Multiplies by a matrix in sums that skip its zeros: a product with so small a matrix is slower."""
    sums = (
        functools.reduce(jnp.add, (float(c) * x for c, x in zip(row, parts, strict=True) if c))
        for row in matrix
    )
    return stored(jnp.concatenate(list(sums), axis))


def _along(matrix: np.ndarray, x: Tensor, axis: int) -> Tensor:
    return _mixed(matrix, [lax.slice_in_dim(x, k, k + 1, axis=axis) for k in range(x.shape[axis])], axis)


def _with_neighbours(x: Tensor, axis: int) -> Tensor:
    """Applies Bᵀ along `axis` of whole tiles, whose windows reach one place into each neighbour."""

    def from_tile(place: Tensor, step: int) -> Tensor:
        padding = [(-step, step, 0) if other == axis + 2 else (0, 0, 0) for other in range(x.ndim)]
        return lax.pad(place, np.float32(0), padding)

    places = [lax.slice_in_dim(x, k, k + 1, axis=axis) for k in range(4)]
    return _mixed(_B, [from_tile(places[-1], -1), *places, from_tile(places[0], 1)], axis)


def _spread_kernel(kernel: Any) -> Any:
    # Without BLAS, whose threads would go on spinning beside the kernels for a tenth of a second.
    spread = np.einsum if isinstance(kernel, np.ndarray) else jnp.einsum
    return spread("pt,tio->pio", np.kron(_G, _G).astype(np.float32), kernel.reshape(9, *kernel.shape[2:]))


def _weighted(matrix: np.ndarray, x: Tensor) -> Tensor:
    """Applies the matrix along the first axis, and puts the new axis last but one.

    All the outputs of a few values are then made together, while those are in the nearest cache.
    """
    columns = matrix.T.astype(np.float32).reshape(len(x), *[1] * (x.ndim - 2), -1, 1)
    return stored(
        functools.reduce(jnp.add, (c * part[..., None, :] for c, part in zip(columns, x, strict=True)))
    )


def _products(spread: Float[Array, "6 6 ..."], kernel: Tensor, batch: int) -> Float[Array, "tiles 16 b out"]:
    products = stored(jnp.matmul(spread.reshape(36, -1, kernel.shape[1]), kernel, precision=PRECISION))
    tiles = _weighted(_A, _weighted(_A, products.reshape(6, 6, -1, batch * kernel.shape[2])))
    return tiles.reshape(-1, 16, batch, kernel.shape[2])


def _in_place(
    counts: Shape, tiles: Float[Array, "16 tiles b in"], kernel: Tensor
) -> Float[Array, "tiles 16 b out"]:
    """Convolves an image of whole tiles into the same tiles, which needs no gather."""
    rows = _with_neighbours(stored(tiles).reshape(4, 4, counts[0], -1), 0)
    spread = _with_neighbours(rows.reshape(6, 4, *counts, -1), 1)
    return _products(spread, kernel, tiles.shape[2])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _both_ways(counts: Shape, tiles: Tensor, kernel: Tensor, backwards: Tensor) -> Tensor:
    """Convolves whole tiles. The gradient by the input is the same convolution with the kernel flipped."""
    return _in_place(counts, tiles, kernel)


_both_ways.defvjp(
    lambda counts, tiles, kernel, backwards: (_in_place(counts, tiles, kernel), backwards),
    lambda counts, backwards, slope: (
        _in_place(counts, slope.swapaxes(0, 1), backwards).swapaxes(0, 1),
        None,
        None,
    ),
)


@dataclass(frozen=True)
class Winograd(Conv, OnPixels):
    both_ways: bool = False  # it is `aligned`, and a gradient by its input is wanted

    def pack(self, w: Weights) -> Weights:
        packed = {**w, "kernel": _spread_kernel(w["kernel"])}
        if self.both_ways:
            packed["backwards"] = _spread_kernel(w["kernel"][::-1, ::-1].swapaxes(2, 3))
        return packed

    def aligned(self, shape: Shape) -> bool:
        """Tells whether the tiles of its input and output coincide, so that nothing need be gathered."""
        return self.padding == ((1, 1), (1, 1)) and shape[0] % 4 == shape[1] % 4 == 0

    def run(self, w: Weights, x: Pixels) -> Pixels:
        shape = self.shape(x.shape)
        counts = tile_counts(shape, TILE)
        if self.both_ways:
            tiles = _both_ways(counts, x.retiled(TILE).array, w["kernel"], w["backwards"])
        elif self.aligned(x.shape):
            tiles = _in_place(counts, x.retiled(TILE).array, w["kernel"])
        else:
            windows = x.windows((6, 6), TILE, self.corner, counts)
            tiles = _products(
                _along(_B, _along(_B, windows.reshape(6, 6, -1), 1), 0), w["kernel"], x.array.shape[2]
            )
        # Its reductions ignore the order of the pixels, and the next layer's loop puts those in place.
        y = replace(Pixels.kept(tiles, shape, TILE), array=tiles.swapaxes(0, 1))
        if shape[0] % 4 or shape[1] % 4:
            y = Pixels.kept(y.retiled(RASTER).array, shape, RASTER)  # without what lies past the edge
        return y.biased(w)
