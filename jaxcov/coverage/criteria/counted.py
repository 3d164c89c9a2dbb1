"""Hit counts for any criterion of bits."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jaxcov.coverage.criteria.bits import BitCriterion
from jaxcov.coverage.criterion import Coverage, Criterion, Flags, derived
from jaxcov.coverage.reading import Activations, Need

BUCKETS = (1, 2, 3, 4, 8, 16, 32, 128)  # AFL's


class Counts(NamedTuple):
    inner: Any
    hits: Int[Any, " bits"]  # how many inputs set each


class Counted(Criterion):
    """Wraps `inner`, so that an input is novel whenever it brings a bit's count to one of the `edges`."""

    inner: BitCriterion = derived()
    edges: tuple[int, ...] = derived((1,), static=True)

    @property
    def needs(self) -> tuple[Need, ...]:  # type: ignore[override]
        return self.inner.needs

    def init(self) -> Counts:
        return Counts(self.inner.init(), np.zeros(self.inner.size, np.int32))

    def observe(self, activations: Activations) -> Any:
        return self.inner.observe(activations)

    def update(self, state: Counts, seen: Any, counts: Flags) -> tuple[Counts, Flags]:
        def add(hits: Array, bits: Array) -> tuple[Array, Array]:
            hits = hits.at[bits].add(1, mode="drop")
            return hits, jnp.isin(hits.at[bits].get(mode="fill", fill_value=0), np.array(self.edges)).any()

        rows = jnp.where(counts[:, None], self.inner.hits(seen), self.inner.size)
        hits, new = lax.scan(add, state.hits, rows)
        return Counts(self.inner.update(state.inner, seen, counts)[0], hits), new

    def merge(self, state: Counts, other: Counts) -> Counts:
        return Counts(self.inner.merge(state.inner, other.inner), state.hits + other.hits)

    def guidance(self, state: Counts) -> Int[Array, " n"]:
        """Returns how often each neuron's bits were set."""
        return jnp.reshape(state.hits, (self.inner.depth, -1)).sum(axis=0, dtype=jnp.int32)

    def value(self, state: Counts, name: str = "") -> Coverage:
        return self.inner.value(state.inner, name)
