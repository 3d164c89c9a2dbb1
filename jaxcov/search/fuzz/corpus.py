"""The queue of inputs to mutate, in arrays of a fixed size on the device."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxcov.core.buffers import take_rows
from jaxcov.search.mutators.base import Genomes

Ids = Int[Array, "*n"]  # entries are numbered as they are queued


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
    def create(cls, slots: Entries) -> "Corpus":
        """Returns an empty corpus in these slots. Until `seeds` is set, each new entry counts as a seed."""
        capacity = len(slots.root)
        return cls(slots, np.zeros(capacity, np.int32), np.int32(0), np.int32(capacity - 1))

    @property
    def size(self) -> Int[Array, ""]:
        return jnp.minimum(self.queued, len(self.picks))

    def at(self, positions: Int[Array, "*n"]) -> Ids:
        """Returns the ids at these positions, which run from 0, the oldest entry held, to `size` − 1."""
        return jnp.where(positions < self.seeds, positions, positions + self.queued - self.size)

    def slots(self, ids: Ids) -> Int[Array, "*n"]:
        return jnp.where(
            ids < self.seeds, ids, self.seeds + (ids - self.seeds) % (len(self.picks) - self.seeds)
        )

    def holds(self, ids: Ids) -> Bool[Array, "*n"]:
        return (ids < self.seeds) | (ids >= self.seeds + self.queued - self.size)

    def get(self, ids: Ids) -> Entries:
        return take_rows(self.entries, self.slots(ids))

    def list_entries(self) -> Entries:
        """Returns all entries, the oldest first, of a corpus whose arrays are NumPy's."""
        room = len(self.picks) - self.seeds
        mutants = np.arange(max(self.queued - len(self.picks), 0), self.queued - self.seeds) % room
        return take_rows(self.entries, np.r_[: self.seeds, self.seeds + mutants])

    def next_ids(self, keep: Bool[Array, " b"]) -> Ids:
        """Returns the ids that the kept rows get if they are added next."""
        return self.queued + keep.cumsum(dtype=jnp.int32) - 1

    def add(self, new: Entries, keep: Bool[Array, " b"]) -> "Corpus":
        slots = jnp.where(keep, self.slots(self.next_ids(keep)), len(self.picks))
        entries = jax.tree.map(lambda rows, own: rows.at[slots].set(own, mode="drop"), self.entries, new)
        return Corpus(
            entries,
            self.picks.at[slots].set(0, mode="drop"),
            self.queued + keep.sum(dtype=jnp.int32),
            self.seeds,
        )
