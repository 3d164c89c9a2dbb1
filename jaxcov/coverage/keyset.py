"""A set of 63-bit hashes that compiled code can add to: a hash table with linear probing."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int, UInt32

Keys = UInt32[Array, "b 2"]

_LEAST_SLOTS = 2**16


class KeySet(NamedTuple):
    slots: UInt32[ArrayLike, "slots 2"]  # zeros where free
    size: Int[ArrayLike, ""]


def empty(keys: int = 0) -> KeySet:
    """Returns an empty set with room for this many keys. Sizes go up eightfold, since each is compiled."""
    slots = _LEAST_SLOTS
    while slots < 2 * keys:
        slots *= 8
    return KeySet(np.zeros((slots, 2), np.uint32), np.zeros((), np.int32))


@jax.jit
def insert(held: KeySet, keys: Keys, counts: Bool[Array, " b"]) -> tuple[KeySet, Bool[Array, " b"]]:
    """Adds the keys that count, and tells which were new. Of equal keys the first alone is new."""
    keys, rows, end = keys | np.array([[0, 1]], np.uint32), jnp.arange(len(keys)), np.shape(held.slots)[0]

    def probe(carry: Any) -> Any:
        slots, at, waiting, new = carry
        # Rows that want one slot share a queue, whose first row wins. The others look again.
        claims, queue = waiting & (slots[at, 1] == 0), at % (2 * len(keys))
        first = jnp.full(2 * len(keys), len(keys)).at[queue].min(jnp.where(claims, rows, len(keys)))
        wins = first[queue] == rows
        slots = slots.at[jnp.where(wins, at, end)].set(keys, mode="drop")
        found = slots[at]
        return slots, (at + (found[:, 1] != 0)) % end, waiting & (found != keys).any(axis=1), new | wins

    start = held.slots, (keys[:, 0] % end).astype(jnp.int32), counts, jnp.zeros_like(counts)
    slots, _, _, new = lax.while_loop(lambda carry: carry[2].any(), probe, start)
    return KeySet(slots, held.size + new.sum(dtype=jnp.int32)), new


def union(held: KeySet, other: KeySet) -> KeySet:
    """Returns the keys of both sets. It runs on the host."""
    keys = np.asarray(other.slots)
    return insert(*jax.device_put((reserve(held, int(np.asarray(other.size))), keys, keys[:, 1] != 0)))[0]


def has_room(held: KeySet, more: int) -> Bool[Array, ""]:
    """Tells whether the table stays at most half full with `more` keys."""
    return 2 * (jnp.asarray(held.size) + more) <= np.shape(held.slots)[0]


def reserve(held: KeySet, more: int) -> KeySet:
    """Returns the set with room for `more` keys. It runs on the host."""
    wanted = int(np.asarray(held.size)) + more
    return held if 2 * wanted <= np.shape(held.slots)[0] else union(empty(wanted), held)
