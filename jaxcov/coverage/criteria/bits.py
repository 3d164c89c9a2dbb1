"""Criteria under which each input sets some bits, and a suite covers their union."""

import abc
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int
from scipy.sparse import csr_array

from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.errors import InputError
from jaxcov.coverage.criterion import Coverage, Criterion, Flags
from jaxcov.coverage.reading import Activations

Table = Bool[Array, " bits"]
Hits = Int[Array, "b slots"]  # bit numbers; the table's size stands for none

MAX_BITS = 2**31 - 1


class BitCriterion(Criterion):
    """A criterion whose state is a table of bits, with `depth` rows of one bit for each neuron."""

    by_neuron = True

    @property
    def depth(self) -> int:
        return 1

    @property
    def size(self) -> int:
        return self.depth * self.neurons

    def bound(self, subject: BoundModel) -> Self:
        return super().bound(subject).check_size()

    def check_size(self) -> Self:
        if self.size > MAX_BITS:
            raise InputError(f"it has more than {MAX_BITS:,} bits; lower k, or count fewer --layers")
        return self

    def init(self) -> Any:
        return np.zeros(self.size, bool)

    def merge(self, state: Any, other: Any) -> Any:
        return state | other

    def per_neuron(self, state: Table) -> Int[np.ndarray, " n"]:
        """Counts the bits of each neuron that are set."""
        return np.asarray(state).view(np.uint8).reshape(self.depth, self.neurons).sum(axis=0, dtype=np.int32)

    def guidance(self, state: Any) -> Int[Array, " n"]:
        return jnp.reshape(state, (self.depth, self.neurons)).sum(axis=0, dtype=jnp.int32)

    def value(self, state: Any, name: str = "") -> Coverage:
        counts = self.per_neuron(state)
        layers = {layer: counts[span] for layer, span in self.spans.items()}
        scores: Any = {layer: (int(part.sum()), len(part) * self.depth) for layer, part in layers.items()}
        return Coverage(name, int(counts.sum()), self.size, scores)

    @abc.abstractmethod
    def hits(self, seen: Any) -> Hits: ...

    @abc.abstractmethod
    def matrix(self, seen: Any) -> csr_array:
        """Returns the bits that each observed row sets, as a sparse matrix on the host."""


class DenseBits(BitCriterion):
    """A criterion with few bits for each neuron, for which `observe` returns a flag for every bit."""

    @abc.abstractmethod
    def observe(self, activations: Activations) -> Bool[Array, "b bits"]: ...

    def update(self, state: Table, seen: Bool[Array, "b bits"], counts: Flags) -> tuple[Table, Flags]:
        new = seen & ~state[None] & counts[:, None]
        first = new & (jnp.arange(len(new))[:, None] == new.argmax(axis=0)[None])
        return state | new.any(axis=0), first.any(axis=1)

    def hits(self, seen: Bool[Array, "b bits"]) -> Hits:
        return jnp.where(seen, jnp.arange(self.size, dtype=jnp.int32)[None], self.size)

    def matrix(self, seen: Bool[np.ndarray, "b bits"]) -> csr_array:
        return csr_array(seen)


class SparseBits(BitCriterion):
    """A criterion with many bits, of which an input sets few. `hits` finds them in what `observe` gives."""

    repeats: ClassVar[bool] = False  # a row may give one bit twice

    def graded(self, grade: Int[Array, "b n"], reached: Bool[Array, "b n"]) -> Hits:
        """Returns the number of the bit `grade` of each neuron that is `reached`."""
        return jnp.where(
            reached, grade * self.neurons + jnp.arange(self.neurons, dtype=jnp.int32)[None], self.size
        )

    def update(self, state: Any, seen: Any, counts: Flags) -> tuple[Any, Flags]:
        hits = jnp.where(counts[:, None], self.hits(seen), self.size)
        rows = jnp.arange(len(hits), dtype=jnp.int32)[:, None]
        where: Any = {"wrap_negative_indices": False}
        # Where nobody reads the flags, XLA drops all but the last scatter.
        owner = jnp.where(state, -1, len(hits)).astype(jnp.int32).at[hits].min(rows, mode="drop", **where)
        first = owner.at[hits].get(mode="fill", fill_value=-1, **where) == rows
        return state.at[hits].set(True, mode="drop", **where), first.any(axis=1)

    def hits(self, seen: Any) -> Hits:
        return seen

    def matrix(self, seen: Any) -> csr_array:
        real = (seen := self.hits(seen)) < self.size
        ends = np.r_[0, real.sum(axis=1).cumsum()].astype(np.int32)
        bits = csr_array((np.ones(ends[-1], bool), seen[real], ends), (len(seen), self.size))
        if self.repeats:
            bits.sum_duplicates()
        return bits
