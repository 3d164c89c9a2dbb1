"""Pytrees of rows: selecting, joining and padding them, and collecting them inside compiled code."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int

T = TypeVar("T")


def take_rows(tree: T, rows: Any) -> T:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def join_rows(trees: Iterable[T]) -> T:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


def pad_rows(tree: T, size: int, *, repeat: bool = False) -> T:
    """Appends rows of zeros up to `size`, so that one compiled shape serves every batch.

    With `repeat` they are copies of the last row, since a black box may refuse a row of zeros.
    An array with one value for each row still gets zeros, since it may flag the rows that count.
    """

    def pad(leaf: np.ndarray) -> np.ndarray:
        if len(leaf) == size:
            return leaf
        padded = np.zeros((size, *leaf.shape[1:]), leaf.dtype)
        padded[: len(leaf)] = leaf
        if repeat and leaf.ndim > 1:
            padded[len(leaf) :] = leaf[-1]
        return padded

    return jax.tree.map(pad, tree)


def select_rows(flags: Bool[Array, " b"], chosen: T, otherwise: T) -> T:
    """Returns the flagged rows of `chosen`, and the other rows of `otherwise`."""
    return jax.tree.map(
        lambda a, b: jnp.where(flags.reshape(-1, *[1] * (a.ndim - 1)), a, b), chosen, otherwise
    )


def make_zeros(like: Any, rows: int | None = None) -> Any:
    """Returns NumPy zeros with the shapes and types of `like`, or with another number of rows."""
    return jax.tree.map(
        lambda leaf: np.zeros(leaf.shape if rows is None else (rows, *leaf.shape[1:]), leaf.dtype), like
    )


def map_batches(function: Callable[[Any], Any], tree: Any, size: int, needed: Any = None) -> Any:
    """Applies a function to `size` rows of a tree at a time, in a compiled loop, and joins the results.

    If only the first rows are `needed`, the results of whole batches after them are zeros.
    """
    rows = len(jax.tree.leaves(tree)[0])
    if rows == size:
        return function(tree)

    def split(x: Array) -> Array:
        return jnp.pad(x, [(0, -rows % size), *[(0, 0)] * (x.ndim - 1)]).reshape(count, size, *x.shape[1:])

    def visit(index: Array, results: Any) -> Any:
        new = function(take_rows(batches, index))
        return jax.tree.map(lambda *both: lax.dynamic_update_index_in_dim(*both, index, 0), results, new)

    count = -(-rows // size)
    batches = jax.tree.map(split, tree)
    like = jax.eval_shape(function, take_rows(batches, 0))
    blank = jax.tree.map(lambda part: jnp.zeros((count, *part.shape), part.dtype), like)
    stop = jnp.int32(count) if needed is None else -(-needed // size)
    results = lax.fori_loop(jnp.int32(0), stop, visit, blank)
    return jax.tree.map(lambda part: lax.collapse(part, 0, 2)[:rows], results)


class Buffer(NamedTuple):
    """Rows that compiled code appends and the host drains. The first `size` are in use."""

    rows: Any
    size: Int[Any, ""]

    @classmethod
    def empty(cls, like: Any, capacity: int) -> "Buffer":
        """Returns a buffer for rows with the shapes and types of those of `like`."""
        return cls(make_zeros(like, capacity), np.int32(0))

    @property
    def capacity(self) -> int:
        return len(jax.tree.leaves(self.rows)[0])

    def has_room(self, rows: int | Int[ArrayLike, ""]) -> Bool[Array, ""]:
        return self.size + rows <= self.capacity

    def append(self, rows: Any, flags: Bool[Array, " b"]) -> "Buffer":
        """Appends the flagged rows in order. The caller must have made sure of the room."""
        places = jnp.where(flags, self.size + flags.cumsum(dtype=jnp.int32) - 1, self.capacity)
        held = jax.tree.map(
            lambda old, new: jnp.asarray(old).at[places].set(new.astype(old.dtype), mode="drop"),
            self.rows,
            rows,
        )
        return Buffer(held, self.size + flags.sum(dtype=jnp.int32))

    def drain(self) -> tuple[Any, "Buffer"]:
        """Returns a NumPy copy of the rows in use, and the emptied buffer. It runs on the host."""
        rows, size = jax.device_get(self)
        return jax.tree.map(lambda leaf: leaf[:size].copy(), rows), Buffer(self.rows, np.int32(0))
