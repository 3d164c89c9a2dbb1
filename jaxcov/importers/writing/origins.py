"""Finds where each imported weight came from, by running the importer on tagged copies of its source.

Importers move weights about, and may scale or sum them. A tag is a NaN whose spare bits hold a number, which
arithmetic hands on, so one run names a source for each weight. Two more, with those sources moved up and down
at random, show that the weight follows it along a straight line. Only what they confirm is relied on.
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcov.core.errors import InputError
from jaxcov.graph.graph import Graph
from jaxcov.graph.module import Params
from jaxcov.graph.tying import FROZEN, OWN, WeightTying, find_constants, list_weights
from jaxcov.importers.writing.weight_store import Arrays, WeightStore, fitted_to

NONE = -1

_NAN, _TAGS = 0x7FC00000, 2**22 - 1  # a quiet NaN, and how many others there are
_TOLERANCE = 1e-4

Flat = Float[np.ndarray, " weights"]  # all of a graph's, in its order
Places = Int[np.ndarray, " weights"]


def _joined(arrays: Sequence[np.ndarray]) -> Flat:
    return np.concatenate([np.zeros(0), *map(np.ravel, arrays)], dtype=np.float32, casting="unsafe")


def _cut(flat: np.ndarray, shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes], dtype=int)
    return [part.reshape(shape) for part, shape in zip(np.split(flat, ends), shapes, strict=False)]


def _flat(graph: Graph, params: Params) -> Flat:
    return _joined([np.asarray(params[layer][name]) for layer, name in list_weights(graph)])


def _by_weight(graph: Graph, flat: np.ndarray) -> dict[tuple[str, str], np.ndarray]:
    keys = list_weights(graph)
    return dict(
        zip(keys, _cut(flat, [graph.weights[layer][name].shape for layer, name in keys]), strict=True)
    )


class _Pool:
    """Some of a source's arrays, as one row of numbers."""

    def __init__(self, arrays: Arrays, names: Sequence[str]) -> None:
        self.names, self.shapes = list(names), [arrays[name].shape for name in names]
        self.values = _joined([arrays[name] for name in names])

    def arrays(self, values: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self.names, _cut(values, self.shapes), strict=True))

    def holding(self, places: Places) -> list[str]:
        """The arrays in which these places lie."""
        marked = np.zeros(len(self.values), bool)
        marked[places[places != NONE]] = True
        return [name for name, part in self.arrays(marked).items() if part.any()]


class Origins(NamedTuple):
    """When number `place` of the pool moves by d, the weight moves by `slope` × d."""

    graph: Graph
    start: Flat
    pool: _Pool
    place: Places
    slope: Flat

    @property
    def movable(self) -> int:
        return int(np.count_nonzero(self.place != NONE))

    def tying(self) -> WeightTying:
        """Weights without an origin stay, and those with the same one move together."""
        linked = self.place != NONE
        shared = np.bincount(self.place[linked], minlength=len(self.pool.values)) > 1
        group = np.append(np.where(shared, shared.cumsum(), OWN), FROZEN).astype(np.int32)[self.place]
        return WeightTying.of(_by_weight(self.graph, group))

    def frozen(self) -> list[str]:
        """The weights that training would move if they had an origin."""
        return self.tying().list_frozen(self.graph)

    def arrays(self, trained: Params) -> Arrays:
        """Those of the source's arrays that must change to give these weights."""
        linked, values = self.place != NONE, self.pool.values.copy()
        change = _flat(self.graph, trained)[linked] - self.start[linked]
        values[self.place[linked]] += change / self.slope[linked]
        arrays = self.pool.arrays(values)
        return {name: arrays[name] for name in self.pool.holding(self.place[linked][change != 0])}


class _Tracer:
    def __init__(self, store: WeightStore, graph: Graph, params: Params) -> None:
        self.store, self.graph, self.start = store, graph, _flat(graph, params)
        fixed = find_constants(graph)
        sizes = [np.size(params[layer][name]) for layer, name in list_weights(graph)]
        self.fixed = np.repeat([key in fixed for key in list_weights(graph)], sizes).astype(bool)

    def candidates(self) -> list[str]:
        """Most lone numbers are settings, which would cost runs to rule out."""
        arrays = {name: np.asarray(array, np.float32) for name, array in self.store.arrays.items()}
        learnt = self.start[~self.fixed]
        return [
            name
            for name, array in arrays.items()
            if np.isfinite(array).all() and (array.size > 1 or (array.size and array.item() in learnt))
        ]

    def pinned(self, pool: _Pool) -> Bool[np.ndarray, " places"]:
        """Marks the numbers of the pool that must stay, with one more entry that stands for NONE."""
        shapes = zip(pool.names, pool.shapes, strict=True)
        marks = [self.store.pinned.get(name, np.zeros(shape, bool)).ravel() for name, shape in shapes]
        return np.concatenate([*marks, [True]])

    def imported(self, pool: _Pool, values: np.ndarray) -> Flat | None:
        """None if these values decide more than the weights."""
        try:
            params = fitted_to(self.graph, *self.store.imported(pool.arrays(values)))
        except InputError:
            return None
        return None if params is None else _flat(self.graph, params)

    def _tagged(self, pool: _Pool, numbers: np.ndarray) -> Places | None:
        got = self.imported(pool, (_NAN + 1 + numbers % _TAGS).astype(np.uint32).view(np.float32))
        return None if got is None else np.where(np.isnan(got), got.view(np.int32) & _TAGS, 0) - 1

    def places(self, pool: _Pool) -> Places | None:
        """A large model takes a second digit. That too varies within an array, lest two arrays look alike."""
        numbers = np.arange(len(pool.values))
        low = high = self._tagged(pool, numbers)
        if low is not None and len(numbers) > _TAGS:
            high = self._tagged(pool, numbers + numbers // _TAGS)
        if low is None or high is None:
            return None
        place = low + (high - low).astype(int) % _TAGS * _TAGS
        return np.where((low == NONE) | (place >= len(numbers)), NONE, place)

    def weights_among(self, names: Sequence[str]) -> list[str]:
        """Of arrays that cannot all be tagged, those that can. The others are settings, such as a scale."""
        halves = (names[: len(names) // 2], names[len(names) // 2 :]) if len(names) > 1 else ()
        return [
            name
            for half in halves
            for name in (
                self.weights_among(half) if self.places(_Pool(self.store.arrays, half)) is None else half
            )
        ]

    def slopes(self, pool: _Pool, place: Places) -> tuple[Flat, Bool[np.ndarray, " weights"]]:
        """Returns each weight's slope, and which weights do not follow theirs. A masked one has slope 0."""
        rng, linked, moves = np.random.default_rng(0), place != NONE, []
        for sign in (1, -1):  # across 0 whatever the sign, which shows an abs or a clamp
            step = np.zeros(len(pool.values) + 1, np.float32)  # the last stands for NONE
            step[place[linked]] = 1 + rng.random(np.count_nonzero(linked), np.float32)
            step[:-1] *= sign * np.maximum(np.abs(pool.values), 1)
            if (got := self.imported(pool, pool.values + step[:-1])) is None:
                return np.zeros_like(self.start), linked
            moves.append((step[place], got))
        (step, got), (second, seen) = moves
        slope = np.where(linked, (got - self.start) / step, 0)
        slope[np.abs(slope - 1) < _TOLERANCE] = 1
        close = np.abs(self.start + slope * second - seen) <= _TOLERANCE * (np.abs(seen) + np.abs(self.start))
        common = np.zeros(len(pool.values) + 1, np.float32)
        common[place[slope != 0]] = slope[slope != 0]  # copies get equal updates, so they need equal slopes
        follows = close & ((slope == 0) | np.isclose(slope, common[place], _TOLERANCE, 0))
        return slope, np.where(linked, ~follows, (seen != self.start) & ~np.isnan(self.start))

    def origins(self) -> Origins:
        """Arrays that reach a weight in any other way than along a line are left alone, one lot at a time."""
        names = self.candidates()
        while names:
            pool = _Pool(self.store.arrays, names)
            if (traced := self.places(pool)) is None:
                kept = self.weights_among(names)
            else:
                place = np.where(
                    np.isin(traced, traced[self.fixed]) | self.pinned(pool)[traced], NONE, traced
                )
                slope, astray = self.slopes(pool, place)
                if not astray.any():
                    return Origins(self.graph, self.start, pool, np.where(slope == 0, NONE, place), slope)
                culprits = pool.holding(traced[astray])
                kept = [name for name in names if name not in culprits]
            names = kept if len(kept) < len(names) else []
        return Origins(self.graph, self.start, _Pool({}, []), np.full(len(self.start), NONE), self.start)


def find_origins(store: WeightStore, graph: Graph, params: Params) -> Origins:
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return _Tracer(store, graph, params).origins()
