"""The criteria of one model, and the coverage that they have reached."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from jaxcov.backends.compiling import kernel, on_device
from jaxcov.core.buffers import make_zeros, pad_rows, take_rows
from jaxcov.coverage.criteria.bits import BitCriterion
from jaxcov.coverage.criteria.counted import Counted
from jaxcov.coverage.criterion import Coverage, Criterion, Flags, State
from jaxcov.coverage.reading import FINITE, Activations, Probe

_GROUP = 64  # rows


def update_all(
    criteria: list[Criterion], states: list[State], seen: list[Any], counts: Flags, guides: int = 1
) -> tuple[list[State], Flags]:
    """Returns the new states, and which rows were new to one of the first `guides` criteria."""
    updates = [c.update(state, own, counts) for c, state, own in zip(criteria, states, seen, strict=True)]
    return [state for state, _ in updates], jnp.stack([new for _, new in updates[:guides]]).any(axis=0)


def _add(criteria: list[Criterion], states: list[State], reading: Activations) -> tuple[list[State], Flags]:
    return update_all(
        criteria, states, [criterion.observe(reading) for criterion in criteria], reading[FINITE]
    )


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

    def compile(self, reading: Activations) -> None:
        """Compiles `add` for activations with the types and shapes of these."""
        blank = make_zeros({name: reading[name] for name in Probe.of(self.needs).names}, self._group)
        kernel(_add, donate=(1,)).lower(self.criteria, self.states, blank).compile()

    @property
    def _group(self) -> int:
        multiple = math.lcm(*(criterion.group for criterion in self.criteria))
        return -(-_GROUP // multiple) * multiple

    def add(self, readings: Iterable[Activations]) -> Bool[np.ndarray, " rows"]:
        """Adds activations that are on the host, and tells which rows were new to the first criterion."""
        flags, size, names = [np.zeros(0, bool)], self._group, Probe.of(self.needs).names
        for reading in readings:
            for start in range(0, len(reading[FINITE]), size):
                group = take_rows({name: reading[name] for name in names}, slice(start, start + size))
                states = [c.reserve(state, size) for c, state in zip(self.criteria, self.states, strict=True)]
                self.states, new = kernel(_add, donate=(1,))(self.criteria, states, pad_rows(group, size))
                flags.append(np.asarray(new)[: len(group[FINITE])])
        return np.concatenate(flags)

    def guidance(self) -> np.ndarray:
        """Returns the first criterion's guidance: for most, each neuron's hits, or 0 if it is not covered."""
        return np.array(self.criteria[0].guidance(self.states[0]))

    def results(self) -> list[Coverage]:
        each = zip(self.criteria, jax.device_get(self.states), self.names, strict=True)
        return [criterion.value(state, name) for criterion, state, name in each]
