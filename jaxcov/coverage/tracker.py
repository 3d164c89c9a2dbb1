"""Holds the states of any number of criteria, and feeds them readings in order."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from jaxcov.backends import mesh
from jaxcov.backends.compiling import kernel, on_device
from jaxcov.core.buffers import pad_rows, take_rows
from jaxcov.coverage.criteria.bits import BitCriterion
from jaxcov.coverage.criteria.counted import Counted
from jaxcov.coverage.criterion import Coverage, Criterion, Flags, State
from jaxcov.coverage.reading import FINITE, Activations, Probe, regrouped

_MOST_ROWS, _MOST_VALUES = 1024, 2**17  # in one group


def _observe(criteria: list[Criterion], reading: Activations) -> list[Any]:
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


def _taken_in(criteria: list[Criterion], states: list[State], reading: Activations) -> list[State]:
    return update_all(criteria, states, _observe(criteria, reading), reading[FINITE])[0]


def _merged(criteria: list[Criterion], ours: list[State], theirs: list[State]) -> list[State]:
    return [criterion.merge(*pair) for criterion, *pair in zip(criteria, ours, theirs, strict=True)]


class CoverageTracker:
    """Rows go through in groups whose size depends on the model alone, so no result depends on the lanes.

    A row counts if its reading is `FINITE`.
    """

    def __init__(self, criteria: Mapping[str, Criterion], *, guiding: bool = False) -> None:
        self._update = kernel(update_all if guiding else _unguided, donate=(1,))
        self.names, self.criteria = list(criteria), on_device(list(criteria.values()))
        self.states = on_device([criterion.init() for criterion in criteria.values()])
        self._observe = mesh.Batched(_observe, self.criteria)
        self._apart = (
            mesh.width() > 1 and not guiding and not any(c.ordered or c.grows for c in self.criteria)
        )
        self.needs = [need for criterion in self.criteria for need in criterion.needs]
        self.parts = Probe.of(self.needs).names
        load = max([1, *(criterion.load for criterion in self.criteria)])
        multiple = math.lcm(*(criterion.group for criterion in self.criteria))
        self.size = -(-min(_MOST_ROWS, max(_MOST_VALUES // load, 16)) // multiple) * multiple

    @classmethod
    def counting(cls, criteria: Mapping[str, Criterion], edges: tuple[int, ...]) -> "CoverageTracker":
        """Returns a tracker whose first criterion takes a hit count that reaches one of `edges` as new."""
        name, guide = next(iter(criteria.items()))
        if edges and isinstance(guide, BitCriterion):
            criteria = {**criteria, name: Counted(guide.widths, guide, edges)}
        return cls(criteria, guiding=bool(edges))

    def compile(self, reading: Activations) -> None:
        """For readings with the types and shapes of this one's rows. Otherwise the first use compiles."""
        wanted = {name: reading[name] for name in self.parts}
        blank = jax.tree.map(lambda part: np.zeros((self.size, *part.shape[1:]), part.dtype), wanted)
        # With real arrays, since arguments that are only described compile a kernel that is not reused.
        (seen,) = self._observe([(blank,)])
        self._update.lower(self.criteria, self.states, seen, blank[FINITE]).compile()

    def _groups(self, readings: Iterable[Activations]) -> Iterator[Activations]:
        return regrouped(({name: reading[name] for name in self.parts} for reading in readings), self.size)

    def _feed(self, readings: Iterable[Activations]) -> Iterator[tuple[list[Any], np.ndarray, Flags]]:
        def observe(groups: Sequence[Activations]) -> list[tuple[list[Any], np.ndarray]]:
            seen = jax.block_until_ready(self._observe((pad_rows(group, self.size),) for group in groups))
            return [(own, group[FINITE]) for own, group in zip(seen, groups, strict=True)]

        for seen, counts in mesh.spread(observe, self._groups(readings)):
            states = [
                criterion.reserve(state, self.size)
                for criterion, state in zip(self.criteria, self.states, strict=True)
            ]
            self.states, new = self._update(self.criteria, states, seen, pad_rows(counts, self.size))
            yield seen, counts, new

    def _add_apart(self, readings: Iterable[Activations]) -> int:
        """Each device keeps a state of its own, and a collective merges them. Returns the rows."""
        criteria, rows = mesh.shared(self.criteria), 0
        states = mesh.dealt([jax.device_get(on_device([criterion.init() for criterion in self.criteria]))])
        for groups in mesh.chunked(self._groups(readings)):
            # A device to spare takes no row.
            spare = [take_rows(groups[0], slice(0))] * (mesh.width() - len(groups))
            dealt = mesh.dealt([pad_rows(group, self.size) for group in (*groups, *spare)])
            states = jax.block_until_ready(mesh.across(_taken_in, (0,), (1,))(criteria, states, dealt))
            rows += sum(len(group[FINITE]) for group in groups)
        (merged,) = mesh.collected(mesh.merging(_merged)(criteria, states), 1)
        self.states = kernel(_merged)(self.criteria, self.states, merged)
        return rows

    def add(self, readings: Iterable[Activations]) -> Bool[np.ndarray, " rows"]:
        """If it is `guiding`, tells which rows were new to the first criterion."""
        if self._apart:
            return np.zeros(self._add_apart(readings), bool)
        flags = [(new, len(counts)) for _, counts, new in self._feed(readings)]
        return np.concatenate([np.zeros(0, bool), *(np.asarray(new)[:rows] for new, rows in flags)])

    def observed(self, readings: Iterable[Activations]) -> Iterator[list[Any]]:
        """Adds the readings, and yields what each criterion observed of each group, on the host."""
        for seen, counts, _ in self._feed(readings):
            yield take_rows(jax.device_get(seen), slice(len(counts)))

    def guidance(self) -> np.ndarray:
        """From the first criterion: for most, each neuron's hits, which are 0 if it is not covered."""
        return np.array(self.criteria[0].guidance(self.states[0]))

    def results(self) -> list[Coverage]:
        each = zip(self.criteria, self.states, self.names, strict=True)
        return [criterion.value(state, name) for criterion, state, name in each]
