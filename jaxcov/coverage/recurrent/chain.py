"""DeepStellar's criteria: which of the abstraction's states and transitions a suite visits."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxcov.core.options import one_of, whole
from jaxcov.coverage.criteria.bits import Hits
from jaxcov.coverage.criterion import Coverage, derived, setting
from jaxcov.coverage.profile import Profile
from jaxcov.coverage.reading import Activations
from jaxcov.coverage.recurrent.abstraction import START, Abstraction, Cells, Grid, locate_cells
from jaxcov.coverage.recurrent.positions import RecurrentCriterion
from jaxcov.coverage.recurrent.projection import Projection
from jaxcov.coverage.recurrent.steps import join_names
from jaxcov.graph.layout import stored

AXES, INTERVALS = whole(1, 16), whole(1, 2**16)

_COUNT_BITS = 8


def search_rows(table: Int[Array, "k n"], wanted: list[Int[Array, " rows"]]) -> Int[Array, " rows"]:
    """Returns where each row, given as its columns, stands in a sorted table, or n if it is not there."""
    size, low = table.shape[1], jnp.zeros(len(wanted[0]), jnp.int32)

    def compare(at: Array) -> tuple[Bool[Array, " rows"], Bool[Array, " rows"]]:
        before, equal = jnp.zeros(len(at), bool), jnp.ones(len(at), bool)
        for column, own in zip(table, wanted, strict=True):
            there = column.at[at].get(mode="promise_in_bounds", wrap_negative_indices=False)
            before, equal = before | (equal & (there < own)), equal & (there == own)
        return before, equal

    for power in reversed(range((size - 1).bit_length())):
        at = jnp.minimum(low + 2**power, size - 1)
        low = stored(jnp.where(jnp.logical_or(*compare(at)), at, low))
    return jnp.where(compare(low)[1], low, size)


class BasicStates(RecurrentCriterion):
    """BSCov = |S_T ∩ S| / |S|, where S are the cells that training visits and S_T those of the suite."""

    about = "States of the abstraction that are visited (DeepStellar)"
    needs_profile = repeats = True
    weighted: ClassVar[bool] = False

    k: int = setting(AXES, 3, static=True)
    m: int = setting(INTERVALS, 10, static=True)
    inputs: str = setting(one_of("correct", "all"), "correct", static=True)
    # With "counts" a new bit in one input's count of visits is new too, as in DeepStellar's program.
    novelty: str = setting(one_of("items", "counts"), "items", static=True)
    axes: tuple[Float[Any, " width"], Float[Any, "k width"]] = derived()
    bounds: Float[Any, "2 k"] = derived()
    cells: Int[Any, "k cells"] = derived()
    weights: Int[Any, " items"] = derived()

    @property
    def statistic(self) -> Grid:
        return Grid(self.layers, self.k, self.m, self.inputs == "correct").checked()

    @property
    def needs(self) -> tuple[Any, ...]:  # type: ignore[override]
        return (self.tap,) if self.axes else ()

    @property
    def tap(self) -> Projection:
        return Projection(self.layers, *self.axes, f" {self.inputs}")

    @property
    def depth(self) -> int:
        return _COUNT_BITS if self.novelty == "counts" else 1

    def parts(self) -> dict[str, int]:
        return {join_names(self.statistic.layers): 0 if self.weights is None else len(self.weights)}

    def items(self, abstraction: Abstraction) -> dict[str, Any]:
        return {"cells": abstraction.states.T, "weights": abstraction.visits}

    def fit(self, profile: Profile) -> Self:
        made = Abstraction.of(profile.statistic(self.statistic), {})
        axes, bounds = (made.mean, made.components), np.stack([made.low, made.high])
        fitted = self.replace(axes=axes, bounds=bounds, **self.items(made))
        return fitted.replace(widths=tuple(fitted.parts().items()))

    def visited(self, states: Int[Array, "b steps"]) -> Int[Array, "b steps"]:
        """Returns the state or transition of each step, from its cell's place in `cells`."""
        return states

    def observe(self, activations: Activations) -> Hits:
        (z, length), (low, high) = activations[self.tap.name], self.bounds
        columns = [stored(locate_cells(z[..., i].ravel(), low[i], high[i], self.m)) for i in range(self.k)]
        items = self.visited(search_rows(self.cells, columns).reshape(z.shape[:2]))
        real = (jnp.arange(z.shape[1])[None] < length[:, None]) & (items < self.neurons)
        if self.depth == 1:
            return jnp.where(real, items, self.size)
        visits = (
            ((items[:, None] == items[..., None]) & real[:, None]).sum(axis=2).clip(max=2**self.depth - 1)
        )
        bits = [
            jnp.where(real & ((visits >> bit) % 2 == 1), bit * self.neurons + items, self.size)
            for bit in range(self.depth)
        ]
        return jnp.concatenate(bits, axis=1)

    def value(self, state: Any, name: str = "") -> Coverage:
        weights = np.asarray(self.weights, np.int64) if self.weighted else np.ones(self.neurons, int)
        score = int(weights[self.per_neuron(state) > 0].sum()), int(weights.sum())
        return Coverage(name, *score, {self.widths[0][0]: score})


class WeightedStates(BasicStates):
    """WSCov: each state counts as often as training visits it."""

    about = "Those states, each weighted by its visits in training"
    weighted = True


class StateBoundary(BasicStates):
    """n-SBCov = |S_T ∩ B_n| / |B_n|, where B_n are the other cells within n steps along the axes from S."""

    about = "Cells within n steps of the abstraction's states that are visited (n-SBCov)"
    n: int = setting(whole(1, 64), 1, static=True)

    def items(self, abstraction: Abstraction) -> dict[str, Any]:
        cells: Cells = abstraction.boundary(self.n)
        return {"cells": cells.T, "weights": np.ones(len(cells), np.int32)}


class BasicTransitions(BasicStates):
    """BTCov = |Δ_T ∩ Δ| / |Δ|, for the pairs of consecutive cells, with those from the start."""

    about = "Transitions of the abstraction that are taken (DeepStellar)"
    pairs: Int[Any, "2 pairs"] = derived()

    def items(self, abstraction: Abstraction) -> dict[str, Any]:
        return super().items(abstraction) | {
            "pairs": abstraction.transitions.T,
            "weights": abstraction.counts,
        }

    def visited(self, states: Int[Array, "b steps"]) -> Int[Array, "b steps"]:
        before = jnp.pad(states[:, :-1], ((0, 0), (1, 0)), constant_values=START)
        return search_rows(self.pairs, [*stored((before.ravel(), states.ravel()))]).reshape(states.shape)


class WeightedTransitions(BasicTransitions):
    """WTCov: each transition counts as often as training takes it."""

    about = "Those transitions, each weighted by its count in training"
    weighted = True
