"""Packs a pytree of rows into a matrix of 32-bit words, so that any rows fit one table and move at once."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jaxcov.graph.layout import stored

Words = Int[Any, "b words"]


def count_words(like: Any) -> int:
    return sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(like))


def pack_rows(tree: Any, rows: int, width: int) -> Words:
    """Returns each row's values side by side, followed by zeros up to `width`."""

    def pack(leaf: Array) -> Words:
        if np.issubdtype(leaf.dtype, np.floating):
            leaf = lax.bitcast_convert_type(leaf.astype(jnp.float32), jnp.int32)
        return leaf.astype(jnp.int32).reshape(rows, math.prod(leaf.shape[1:]))

    parts = [*map(pack, jax.tree.leaves(tree)), jnp.zeros((rows, width - count_words(tree)), jnp.int32)]
    # Single columns are made in one loop, since each loop takes time to compile. Wide parts are only copied.
    groups = itertools.groupby(parts, key=lambda part: part.shape[1] == 1)
    joined = [
        [jnp.concatenate(list(group), axis=1)] if is_single else list(group) for is_single, group in groups
    ]
    return jnp.concatenate(stored(list(itertools.chain(*joined))), axis=1)


def unpack_rows(words: Words, like: Any) -> Any:
    """Undoes `pack_rows`, for rows with the shapes and types of those of `like`."""
    leaves, structure = jax.tree.flatten(like)
    parts, start = [], 0
    for leaf in leaves:
        part, start = words[:, start : start + count_words(leaf)], start + count_words(leaf)
        if np.issubdtype(leaf.dtype, np.floating):
            part = lax.bitcast_convert_type(part, jnp.float32)
        parts.append(part.astype(leaf.dtype).reshape(len(words), *leaf.shape[1:]))
    return jax.tree.unflatten(structure, parts)
