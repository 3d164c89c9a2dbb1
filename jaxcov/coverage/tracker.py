"""The criteria of one model, and the coverage that they have reached."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcov.backends.compiling import on_device
from jaxcov.coverage.criteria.bits import BitCriterion
from jaxcov.coverage.criteria.counted import Counted
from jaxcov.coverage.criterion import Coverage, Criterion, Flags, State


def update_all(
    criteria: list[Criterion], states: list[State], seen: list[Any], counts: Flags, guides: int = 1
) -> tuple[list[State], Flags]:
    """Returns the new states, and which rows were new to one of the first `guides` criteria."""
    updates = [c.update(state, own, counts) for c, state, own in zip(criteria, states, seen, strict=True)]
    return [state for state, _ in updates], jnp.stack([new for _, new in updates[:guides]]).any(axis=0)


class CoverageTracker:
    """Holds fitted criteria and their states, on the device. An engine updates those and hands them back."""

    def __init__(self, criteria: Mapping[str, Criterion]) -> None:
        self.names = list(criteria)
        self.criteria, self.states = on_device(([*criteria.values()], [c.init() for c in criteria.values()]))
        self.needs = [need for criterion in self.criteria for need in criterion.needs]

    @classmethod
    def counting(cls, criteria: Mapping[str, Criterion], edges: tuple[int, ...]) -> "CoverageTracker":
        """Returns a tracker whose first criterion takes a hit count that reaches one of `edges` as new."""
        name, guide = next(iter(criteria.items()))
        if edges and isinstance(guide, BitCriterion):
            criteria = {**criteria, name: Counted(guide.widths, guide, edges)}
        return cls(criteria)

    def guidance(self) -> np.ndarray:
        """Returns the first criterion's guidance: for most, each neuron's hits, or 0 if it is not covered."""
        return np.array(self.criteria[0].guidance(self.states[0]))

    def results(self) -> list[Coverage]:
        each = zip(self.criteria, jax.device_get(self.states), self.names, strict=True)
        return [criterion.value(state, name) for criterion, state, name in each]
