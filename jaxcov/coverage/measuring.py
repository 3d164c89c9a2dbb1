"""The pass that measures coverage: the model, `observe` and `update`, with the states as its carry."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxcov.coverage.criterion import Criterion, Flags, State
from jaxcov.coverage.passes import ModelPass, RowBatch
from jaxcov.coverage.reading import FINITE, LOGITS
from jaxcov.coverage.tracker import all_have_room, reserve_all


class RowResults(NamedTuple):
    """What measuring tells of each row."""

    finite: Bool[Any, " b"]  # the other rows do not count
    predicted: Int[Any, " b"] | None  # if the logits are read
    logits: Float[Any, "b classes"] | None = None
    seen: list[Any] | None = None  # by criterion


class _Observation(NamedTuple):
    """A batch as one criterion has observed it, or else the state of a suite of that batch alone."""

    seen: Any = None
    state: State = None


def _count_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _condense(criterion: Criterion, seen: Any, counts: Flags) -> _Observation:
    """Does the update apart if that gives less to hand over, since the shards must take turns to absorb."""
    must_wait = criterion.ordered or criterion.grows or not criterion.merges
    if must_wait or _count_bytes(empty := criterion.init()) > _count_bytes(seen):
        return _Observation(seen=seen)
    return _Observation(state=criterion.update(jax.tree.map(jnp.asarray, empty), seen, counts)[0])


class CoveragePass(ModelPass):
    """Adds each row whose activations are finite to the states of the criteria, and outputs `RowResults`."""

    criteria: list[Criterion]
    detailed: bool = struct.field(pytree_node=False, default=False)  # it also outputs `logits` and `seen`

    @property
    def ordered(self) -> bool:
        return any(criterion.ordered for criterion in self.criteria)

    def count_rows(self, share: int, wanted: int = 1) -> int:
        """Returns whole groups of every criterion, so that no batch size changes what those hold."""
        rows = super().count_rows(share, max(wanted, *(c.efficient_rows for c in self.criteria)))
        group = math.lcm(*(criterion.group for criterion in self.criteria))
        rows = max(rows, -(-group // self.batch_size) * self.batch_size)
        return rows - rows % group

    def observe(self, batch: RowBatch) -> tuple[list[_Observation], RowResults]:
        activations = self.read(batch)
        seen, logits = (
            [criterion.observe(activations) for criterion in self.criteria],
            activations.get(LOGITS),
        )
        predicted = None if logits is None else logits.argmax(axis=1).astype(jnp.int32)
        results = RowResults(activations[FINITE], predicted, *((logits, seen) if self.detailed else ()))
        counts = results.finite & batch.valid
        return [_condense(*pair, counts) for pair in zip(self.criteria, seen, strict=True)], results

    def absorb(self, carry: list[State], observed: Any, valid: Flags) -> tuple[list[State], RowResults]:
        observations, results = observed
        states = [
            criterion.update(state, own.seen, results.finite & valid)[0]
            if own.state is None
            else criterion.merge(state, own.state)
            for criterion, state, own in zip(self.criteria, carry, observations, strict=True)
        ]
        return states, results

    def has_room(self, carry: list[State], rows: int) -> Bool[Array, ""]:
        return all_have_room(self.criteria, carry, rows)

    def reserve(self, carry: list[State], rows: int) -> list[State]:
        return reserve_all(self.criteria, carry, rows)
