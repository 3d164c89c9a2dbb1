"""Holds the states of any number of criteria, and feeds them readings in order."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from jaxcov.coverage.criterion import Coverage, Criterion, Flags, State
from jaxcov.coverage.reading import FINITE, Probe, Reading, regrouped
from jaxcov.devices.compiling import kernel, on_device
from jaxcov.devices.lanes import padded, rows_of, spread

_MOST_ROWS, _MOST_VALUES = 1024, 2**17  # in one group


def _observe(criteria: list[Criterion], reading: Reading) -> list[Any]:
    return [criterion.observe(reading) for criterion in criteria]


def update_all(
    criteria: list[Criterion], states: list[State], seen: list[Any], counts: Flags, guides: int = 1
) -> tuple[list[State], Flags]:
    """The new states, and which rows were new to one of the first `guides` criteria."""
    updates = [c.update(state, own, counts) for c, state, own in zip(criteria, states, seen, strict=True)]
    return [state for state, _ in updates], jnp.stack([new for _, new in updates[:guides]]).any(axis=0)


def _unguided(*arguments: Any) -> tuple[list[State], Flags]:
    """Spares the work of finding out which rows were new."""
    return update_all(*arguments)[0], jnp.zeros_like(arguments[-1])


class Meter:
    """Rows go through in groups whose size depends on the model alone, so no result depends on the lanes.

    A row counts if its reading is `FINITE`.
    """

    def __init__(self, criteria: Mapping[str, Criterion], *, guiding: bool = False) -> None:
        self._update = kernel(update_all if guiding else _unguided, donate=(1,))
        self.names, self.criteria = list(criteria), on_device(list(criteria.values()))
        self.states = on_device([criterion.init() for criterion in criteria.values()])
        self.needs = [need for criterion in self.criteria for need in criterion.needs]
        self.parts = Probe.of(self.needs).names
        load = max([1, *(criterion.load for criterion in self.criteria)])
        multiple = math.lcm(*(criterion.group for criterion in self.criteria))
        self.size = -(-min(_MOST_ROWS, max(_MOST_VALUES // load, 16)) // multiple) * multiple

    def compile(self, reading: Reading) -> None:
        """For readings with the types and shapes of this one's rows. Otherwise the first use compiles."""
        wanted = {name: reading[name] for name in self.parts}
        blank = jax.tree.map(lambda part: np.zeros((self.size, *part.shape[1:]), part.dtype), wanted)
        # With real arrays, since arguments that are only described compile a kernel that is not reused.
        seen = kernel(_observe)(self.criteria, blank)
        self._update.lower(self.criteria, self.states, seen, blank[FINITE]).compile()

    def _feed(self, readings: Iterable[Reading]) -> Iterator[tuple[list[Any], np.ndarray, Flags]]:
        def observe(group: Reading) -> tuple[list[Any], np.ndarray]:
            seen = kernel(_observe)(self.criteria, padded(group, self.size))
            return jax.block_until_ready(seen), group[FINITE]

        wanted = ({name: reading[name] for name in self.parts} for reading in readings)
        for seen, counts in spread(observe, regrouped(wanted, self.size)):
            states = [
                criterion.reserve(state, self.size)
                for criterion, state in zip(self.criteria, self.states, strict=True)
            ]
            self.states, new = self._update(self.criteria, states, seen, padded(counts, self.size))
            yield seen, counts, new

    def add(self, readings: Iterable[Reading]) -> Bool[np.ndarray, " rows"]:
        """If it is `guiding`, tells which rows were new to the first criterion."""
        flags = [(new, len(counts)) for _, counts, new in self._feed(readings)]
        return np.concatenate([np.zeros(0, bool), *(np.asarray(new)[:rows] for new, rows in flags)])

    def observed(self, readings: Iterable[Reading]) -> Iterator[list[Any]]:
        """Adds the readings, and yields what each criterion observed of each group, on the host."""
        for seen, counts, _ in self._feed(readings):
            yield rows_of(jax.device_get(seen), slice(len(counts)))

    def guidance(self) -> np.ndarray:
        """From the first criterion: for most, each neuron's hits, which are 0 if it is not covered."""
        return self.criteria[0].guidance(self.states[0])

    def results(self) -> list[Coverage]:
        each = zip(self.criteria, self.states, self.names, strict=True)
        return [criterion.value(state, name) for criterion, state, name in each]
