"""The queue of inputs to mutate, in arrays of a fixed size on the device."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxcov.search.mutators.base import Genomes

Ids = Int[Array, " n"]  # entries are numbered as they are queued


class Entries(NamedTuple):
    genomes: Genomes
    expected: Any  # the right answer, which is its seed's
    root: Int[Any, " b"]  # its seed's row


class Corpus(NamedTuple):
    """The first `seeds` entries stay. Once it is full, each new entry replaces the oldest of the others."""

    entries: Entries
    picks: Int[Any, " capacity"]
    queued: Int[Any, ""]  # ever
    seeds: Int[Any, ""]

    @classmethod
    def empty(cls, like: Entries, capacity: int) -> "Corpus":
        """Until `seeds` is set, all that is added counts as a seed."""
        entries = jax.tree.map(lambda rows: jnp.zeros((capacity, *rows.shape[1:]), rows.dtype), like)
        return cls(entries, np.zeros(capacity, np.int32), np.int32(0), np.int32(capacity - 1))

    @property
    def size(self) -> Int[Array, ""]:
        return jnp.minimum(self.queued, len(self.picks))

    def at(self, positions: Int[Array, " n"]) -> Ids:
        """Positions run from 0, the oldest entry held, to `size` − 1."""
        return jnp.where(positions < self.seeds, positions, positions + self.queued - self.size)

    def slots(self, ids: Ids) -> Int[Array, " n"]:
        return jnp.where(
            ids < self.seeds, ids, self.seeds + (ids - self.seeds) % (len(self.picks) - self.seeds)
        )

    def holds(self, ids: Ids) -> Bool[Array, " n"]:
        return (ids < self.seeds) | (ids >= self.seeds + self.queued - self.size)

    def get(self, ids: Ids) -> Entries:
        return jax.tree.map(lambda rows: rows[self.slots(ids)], self.entries)

    def numbers(self, keep: Bool[Array, " b"]) -> Ids:
        """Those that the rows get if these are added next."""
        return self.queued + keep.cumsum(dtype=jnp.int32) - 1

    def added(self, new: Entries, keep: Bool[Array, " b"]) -> "Corpus":
        slots = jnp.where(keep, self.slots(self.numbers(keep)), len(self.picks))
        entries = jax.tree.map(lambda rows, own: rows.at[slots].set(own, mode="drop"), self.entries, new)
        return Corpus(
            entries,
            self.picks.at[slots].set(0, mode="drop"),
            self.queued + keep.sum(dtype=jnp.int32),
            self.seeds,
        )
