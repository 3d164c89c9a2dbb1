"""Edit distances inside a kernel."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jaxcov.core.task_names import NO_TOKEN
from jaxcov.search.hashing import mixed
from jaxcov.tasks.decoding import Tokens, compact


def edit_distance(a: Int[Array, "b m"], b: Int[Array, "b n"]) -> Int[Array, " b"]:
    """Counts the substitutions, deletions and insertions between rows, and ignores `NO_TOKEN` anywhere."""
    real = (b != NO_TOKEN).T
    reach = jnp.pad(real.cumsum(axis=0, dtype=jnp.int32), ((1, 0), (0, 0)))

    def next_row(row: Int[Array, "prefixes b"], token: Int[Array, " b"]) -> tuple[Array, None]:
        matched = row[:-1] + ((token[None] != b.T) | ~real)
        best = jnp.concatenate([row[:1] + 1, jnp.minimum(row[1:] + 1, matched)])
        # A run of insertions is a running minimum, once their cost is taken out.
        return jnp.where(token[None] != NO_TOKEN, lax.cummin(best - reach, axis=0) + reach, row), None

    return lax.scan(next_row, reach, a.T)[0][-1]


def number_words(tokens: Tokens, space: int | None) -> Int[Array, "b length"]:
    """Returns the number of each token's word, from 0, or −1 between words."""
    inside = (tokens != NO_TOKEN) & (True if space is None else tokens != space)
    starts = inside if space is None else inside & ~jnp.pad(inside[:, :-1], ((0, 0), (1, 0)))
    return jnp.where(inside, starts.cumsum(axis=1, dtype=jnp.int32) - 1, -1)


def hash_words(tokens: Tokens, space: int | None) -> Tokens:
    """Returns one number for each word, at the row's start: its token, or a hash of its characters."""
    if space is None:
        return compact(tokens, tokens != NO_TOKEN, NO_TOKEN)
    place, steps = number_words(tokens, space), jnp.arange(tokens.shape[1], dtype=jnp.int32)[None]
    offset = steps - lax.cummax(jnp.where(place < 0, steps, -1), axis=1)
    terms = mixed(mixed(tokens.astype(np.uint32) + np.uint32(1)) + offset.astype(np.uint32))
    sums = jnp.zeros(tokens.shape, np.uint32).at[jnp.arange(len(tokens))[:, None], place]
    hashes = (sums.add(jnp.where(place < 0, 0, terms)) >> 1).astype(jnp.int32)
    return jnp.where(steps <= place.max(axis=1, keepdims=True), hashes, NO_TOKEN)[
        :, : (tokens.shape[1] + 1) // 2
    ]
