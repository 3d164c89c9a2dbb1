"""Distances from a few queries to many vectors, as matrix products on blocks that stay in cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxcov.graph.layout import stored
from jaxcov.graph.ops import PRECISION

BLOCK = 256

Queries = Float[Array, "q d"]
Squares = Float[Array, "block q"]


def pad_to_blocks(array: np.ndarray, fill: float = 0) -> np.ndarray:
    """Pads the rows to a whole number of blocks."""
    return np.pad(array, [(0, -len(array) % BLOCK), *[(0, 0)] * (array.ndim - 1)], constant_values=fill)


def block_of(array: Any, start: Int[Array, ""]) -> Array:
    return lax.dynamic_slice_in_dim(array, start, BLOCK)


class Candidates(NamedTuple):
    """The vectors from `start` to `stop`. `block(start)` gives a block, and which queries may use each."""

    block: Callable[[Int[Array, ""]], tuple[Float[Array, "block d"], Bool[Array, "block #q"]]]
    start: Int[ArrayLike, ""]
    stop: Int[ArrayLike, ""]

    def fold(self, queries: Queries, step: Callable[[Any, Squares, Array], Any], first: Any) -> Any:
        """Folds `step` over the blocks.

        It gets the carry, a block's squared distances less the query's squared length, and the block's start.
        """
        across = stored(-2 * queries.T)

        def visit(index: Array, carry: Any) -> Any:
            vectors, allowed = self.block(index * BLOCK)
            lengths = stored(jnp.square(vectors).sum(axis=1, keepdims=True))
            squares = lengths + jnp.matmul(vectors, across, precision=PRECISION)
            return step(carry, jnp.where(allowed, squares, jnp.inf), index * BLOCK)

        start, stop = jnp.int32(self.start), jnp.int32(self.stop)
        return lax.fori_loop(start // BLOCK, -(-stop // BLOCK), visit, first)

    def nearest(self, queries: Queries) -> Int[Array, " q"]:
        """Returns the index of the vector nearest each query.

        The matrix product loses digits, so callers measure the distance to that vector anew.
        """

        # Each place of a block keeps its own best, since a running argmin would not be vectorised.
        def step(carry: tuple[Squares, Array], squares: Squares, start: Array) -> tuple[Squares, Array]:
            return jnp.minimum(carry[0], squares), jnp.where(squares < carry[0], start, carry[1])

        shape = (BLOCK, len(queries))
        best, starts = self.fold(
            queries, step, (jnp.full(shape, jnp.inf, jnp.float32), jnp.zeros(shape, jnp.int32))
        )
        place = best.argmin(axis=0)
        return starts[place, jnp.arange(len(queries))] + place

    def log_kernel_sum(self, queries: Queries) -> Float[Array, " q"]:
        """Returns log Σ exp(−‖query − vector‖²/2), without underflow."""

        def step(carry: tuple[Array, Array], squares: Squares, _: Array) -> tuple[Array, Array]:
            least = jnp.minimum(carry[0], squares.min(axis=0))
            terms = stored(jnp.exp((least[None] - squares) / 2)).sum(axis=0)
            return least, carry[1] * jnp.exp((least - carry[0]) / 2) + terms

        zeros = jnp.zeros(len(queries), jnp.float32)
        least, total = self.fold(queries, step, (zeros + jnp.finfo(jnp.float32).max, zeros))
        return jnp.log(total) - (least + jnp.square(queries).sum(axis=1)) / 2
