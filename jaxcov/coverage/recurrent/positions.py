"""Criteria whose conditions belong to a step: the base of testRNN's and RNN-Test's."""

import abc
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.options import TEXT, Kind, whole
from jaxcov.coverage.criteria.bits import Hits, SparseBits
from jaxcov.coverage.criterion import Coverage, Flags, derived, setting
from jaxcov.coverage.reading import Probe, Tap
from jaxcov.coverage.recurrent.steps import Direction, Window, choose_directions

_STEP = Kind("a step, from 0 or back from -1", whole(-(2**16), 2**16).parse)


def step_setting(default: int) -> Any:
    """Declares a setting that names a step."""
    return setting(_STEP, default, static=True)


class RecurrentCriterion(SparseBits):
    """A criterion on the steps of recurrent layers, which it reads through a `Tap`."""

    by_neuron = False
    every_layer: ClassVar[bool] = False  # or by default the last

    layer: str | None = setting(TEXT, None, static=True)
    layers: tuple[Direction, ...] = derived((), static=True)

    @property
    @abc.abstractmethod
    def tap(self) -> Tap: ...

    @property
    def needs(self) -> tuple[Tap]:  # type: ignore[override]
        return (self.tap,)

    @abc.abstractmethod
    def parts(self) -> dict[str, int]:
        """Returns the parts that are reported apart, each with its number of columns in the table."""

    def bound(self, subject: BoundModel) -> Self:
        criterion = self.replace(layers=choose_directions(subject, self.layer, every=self.every_layer))
        criterion = criterion.replace(widths=tuple(criterion.parts().items()))
        Probe.of(criterion.needs)  # so that a vector that a layer lacks is refused now
        return criterion.check_size()


class WindowCriterion(RecurrentCriterion):
    """A recurrent criterion that counts the steps from `first` to `last` alone."""

    first: int = step_setting(0)
    last: int = step_setting(-1)

    @property
    def window(self) -> Window:
        return Window(self.first, self.last)

    def hits(self, seen: Any) -> Hits:
        return seen.hits


class PositionState(NamedTuple):
    table: Bool[Any, " bits"]
    reached: Bool[Any, " places"]  # the steps of each layer's window that some input has


class Seen(NamedTuple):
    hits: Hits
    reached: Bool[Array, "b places"]
    values: Any = None  # what a targeted search needs to tell how close a row came


class Positions(WindowCriterion):
    """A position is a step of the window in one layer, and perhaps a unit.

    The total counts only the steps that some input reaches, so it does not depend on the padding.
    """

    per_unit: ClassVar[bool] = False
    sections: ClassVar[str] = "section, from the lowest"  # how the table's rows are told apart

    def _width(self, layer: Direction) -> int:
        return layer.units if self.per_unit else 1

    def parts(self) -> dict[str, int]:
        return {layer.name: self.window.size(layer.steps) * self._width(layer) for layer in self.layers}

    def init(self) -> PositionState:
        return PositionState(
            super().init(), np.zeros(sum(self.window.size(each.steps) for each in self.layers), bool)
        )

    def update(self, state: PositionState, seen: Seen, counts: Flags) -> tuple[PositionState, Flags]:
        table, new = super().update(state.table, seen, counts)
        return PositionState(table, state.reached | (seen.reached & counts[:, None]).any(axis=0)), new

    def merge(self, state: PositionState, other: PositionState) -> PositionState:
        return PositionState(state.table | other.table, state.reached | other.reached)

    def guidance(self, state: PositionState) -> Bool[Array, "depth positions"]:
        return jnp.reshape(state.table, (self.depth, self.neurons))

    def value(self, state: PositionState, name: str = "") -> Coverage:
        table = np.reshape(np.asarray(state.table), (self.depth, self.neurons))
        ends = np.cumsum([self.window.size(each.steps) for each in self.layers])
        scores: Any = {
            layer.name: (
                int(np.count_nonzero(table[:, self.spans[layer.name]])),
                int(reached.sum()) * self._width(layer) * self.depth,
            )
            for layer, reached in zip(self.layers, np.split(np.asarray(state.reached), ends), strict=False)
        }
        covered, total = map(sum, zip(*scores.values(), strict=True))
        sections = tuple(np.count_nonzero(table, axis=1).tolist()) if self.depth > 1 else ()
        note = f"of {total // self.depth} positions, by {self.sections}: {', '.join(map(str, sections))}"
        return Coverage(name, covered, total, scores, note if sections else "", sections)
