"""The criteria of one model, and the coverage that they have reached."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxcov.backends.compiling import kernel, on_device
from jaxcov.coverage.criteria.bits import BitCriterion
from jaxcov.coverage.criteria.counted import Counted
from jaxcov.coverage.criterion import Coverage, Criterion, Flags, State


def update_all(
    criteria: list[Criterion], states: list[State], seen: list[Any], counts: Flags, guides: int = 1
) -> tuple[list[State], Flags]:
    """Returns the new states, and which rows were new to one of the first `guides` criteria."""
    updates = [c.update(state, own, counts) for c, state, own in zip(criteria, states, seen, strict=True)]
    return [state for state, _ in updates], jnp.stack([new for _, new in updates[:guides]]).any(axis=0)


def all_have_room(criteria: list[Criterion], states: list[State], rows: int) -> Bool[Array, ""]:
    """Tells whether every state can take this many more rows."""
    return jnp.array([True, *(c.has_room(own, rows) for c, own in zip(criteria, states, strict=True))]).all()


def reserve_all(criteria: list[Criterion], states: list[State], rows: int) -> list[State]:
    """Returns the states with room for this many more rows. It runs on the host."""
    each = zip(criteria, states, strict=True)
    return [c.reserve(jax.device_get(own), rows) if c.grows else own for c, own in each]


class CoverageResults(list[Coverage]):
    """One result for each criterion, by position or by the criterion's name as it was given."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return {each.criterion: each for each in self}[key]
        return super().__getitem__(key)


class SuiteCoverage:
    """Holds fitted criteria and their states, on the device. An engine updates those and hands them back."""

    def __init__(self, criteria: Mapping[str, Criterion]) -> None:
        self.names = list(criteria)
        self.criteria, self.states = on_device(([*criteria.values()], [c.init() for c in criteria.values()]))
        self.needs = [need for criterion in self.criteria for need in criterion.needs]

    @classmethod
    def counting(cls, criteria: Mapping[str, Criterion], edges: tuple[int, ...]) -> "SuiteCoverage":
        """Returns a tracker whose first criterion takes a hit count that reaches one of `edges` as new."""
        name, guide = next(iter(criteria.items()))
        if edges and isinstance(guide, BitCriterion):
            criteria = {**criteria, name: Counted(guide.widths, guide, edges)}
        return cls(criteria)

    def results(self) -> CoverageResults:
        each = zip(self.criteria, jax.device_get(self.states), self.names, strict=True)
        return CoverageResults(criterion.value(state, name) for criterion, state, name in each)


def _guidance(guides: list[tuple[Criterion, State]]) -> list[Array]:
    return [criterion.guidance(state) for criterion, state in guides]


def read_guidance(trackers: Sequence[SuiteCoverage]) -> list[np.ndarray]:
    """Returns the guidance of each tracker's first criterion: for most, how often each neuron was hit."""
    return jax.device_get(kernel(_guidance)([(own.criteria[0], own.states[0]) for own in trackers]))
