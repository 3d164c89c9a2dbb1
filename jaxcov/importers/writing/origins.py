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
from jaxcov.importers.writing.weight_store import Arrays, WeightStore, rename_weights

NONE = -1

_NAN, _TAGS = 0x7FC00000, 2**22 - 1  # a quiet NaN, and how many others there are
_TOLERANCE = 1e-4

Flat = Float[np.ndarray, " weights"]  # all of a graph's, in its order
Places = Int[np.ndarray, " weights"]


def _join(arrays: Sequence[np.ndarray]) -> Flat:
    return np.concatenate([np.zeros(0), *map(np.ravel, arrays)], dtype=np.float32, casting="unsafe")


def _split(flat: np.ndarray, shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes], dtype=int)
    return [part.reshape(shape) for part, shape in zip(np.split(flat, ends), shapes, strict=False)]


def _flatten(graph: Graph, params: Params) -> Flat:
    return _join([np.asarray(params[layer][name]) for layer, name in list_weights(graph)])


def _split_by_weight(graph: Graph, flat: np.ndarray) -> dict[tuple[str, str], np.ndarray]:
    keys = list_weights(graph)
    return dict(
        zip(keys, _split(flat, [graph.weights[layer][name].shape for layer, name in keys]), strict=True)
    )


class _Pool:
    """Some of a source's arrays, joined into one vector."""

    def __init__(self, arrays: Arrays, names: Sequence[str]) -> None:
        self.names, self.shapes = list(names), [arrays[name].shape for name in names]
        self.values = _join([arrays[name] for name in names])

    def arrays(self, values: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self.names, _split(values, self.shapes), strict=True))

    def find_arrays(self, places: Places) -> list[str]:
        """Returns the names of the arrays in which these places lie."""
        marked = np.zeros(len(self.values), bool)
        marked[places[places != NONE]] = True
        return [name for name, part in self.arrays(marked).items() if part.any()]


class Origins(NamedTuple):
    """Each weight's source: when number `place` of the pool moves by d, the weight moves by `slope` × d."""

    graph: Graph
    start: Flat
    pool: _Pool
    place: Places
    slope: Flat

    @property
    def movable(self) -> int:
        return int(np.count_nonzero(self.place != NONE))

    def tying(self) -> WeightTying:
        """Returns a tying that freezes the weights without an origin, and ties those that share one."""
        linked = self.place != NONE
        shared = np.bincount(self.place[linked], minlength=len(self.pool.values)) > 1
        group = np.append(np.where(shared, shared.cumsum(), OWN), FROZEN).astype(np.int32)[self.place]
        return WeightTying.of(_split_by_weight(self.graph, group))

    def list_frozen(self) -> list[str]:
        """Names the weights that training would move if they had an origin."""
        return self.tying().list_frozen(self.graph)

    def arrays(self, trained: Params) -> Arrays:
        """Returns the new values of those source arrays that must change to give the trained weights."""
        linked, values = self.place != NONE, self.pool.values.copy()
        change = _flatten(self.graph, trained)[linked] - self.start[linked]
        values[self.place[linked]] += change / self.slope[linked]
        arrays = self.pool.arrays(values)
        return {name: arrays[name] for name in self.pool.find_arrays(self.place[linked][change != 0])}


class _Tracer:
    def __init__(self, store: WeightStore, graph: Graph, params: Params) -> None:
        self.store, self.graph, self.start = store, graph, _flatten(graph, params)
        fixed = find_constants(graph)
        sizes = [np.size(params[layer][name]) for layer, name in list_weights(graph)]
        self.fixed = np.repeat([key in fixed for key in list_weights(graph)], sizes).astype(bool)

    def list_candidates(self) -> list[str]:
        """Names the arrays that may be weights. Most scalars are settings, which are costly to rule out."""
        arrays = {name: np.asarray(array, np.float32) for name, array in self.store.arrays.items()}
        learnt = self.start[~self.fixed]
        return [
            name
            for name, array in arrays.items()
            if np.isfinite(array).all() and (array.size > 1 or (array.size and array.item() in learnt))
        ]

    def mark_pinned(self, pool: _Pool) -> Bool[np.ndarray, " places"]:
        """Marks the numbers of the pool that must stay, with one more entry that stands for NONE."""
        shapes = zip(pool.names, pool.shapes, strict=True)
        marks = [self.store.pinned.get(name, np.zeros(shape, bool)).ravel() for name, shape in shapes]
        return np.concatenate([*marks, [True]])

    def import_with(self, pool: _Pool, values: np.ndarray) -> Flat | None:
        """Imports the source with these values. Returns the weights, or None if more than those changed."""
        try:
            params = rename_weights(self.graph, *self.store.import_with(pool.arrays(values)))
        except InputError:
            return None
        return None if params is None else _flatten(self.graph, params)

    def _import_tagged(self, pool: _Pool, numbers: np.ndarray) -> Places | None:
        got = self.import_with(pool, (_NAN + 1 + numbers % _TAGS).astype(np.uint32).view(np.float32))
        return None if got is None else np.where(np.isnan(got), got.view(np.int32) & _TAGS, 0) - 1

    def trace_places(self, pool: _Pool) -> Places | None:
        """Returns the place in the pool that each weight comes from, or None if the pool cannot be tagged.

        A large model needs a second digit in its tags. That too varies within an array, so that no two look
        alike.
        """
        numbers = np.arange(len(pool.values))
        low = high = self._import_tagged(pool, numbers)
        if low is not None and len(numbers) > _TAGS:
            high = self._import_tagged(pool, numbers + numbers // _TAGS)
        if low is None or high is None:
            return None
        place = low + (high - low).astype(int) % _TAGS * _TAGS
        return np.where((low == NONE) | (place >= len(numbers)), NONE, place)

    def find_taggable(self, names: Sequence[str]) -> list[str]:
        """Bisects arrays that cannot all be tagged, and returns those that can. The others are settings."""
        halves = (names[: len(names) // 2], names[len(names) // 2 :]) if len(names) > 1 else ()
        return [
            name
            for half in halves
            for name in (
                self.find_taggable(half)
                if self.trace_places(_Pool(self.store.arrays, half)) is None
                else half
            )
        ]

    def measure_slopes(self, pool: _Pool, place: Places) -> tuple[Flat, Bool[np.ndarray, " weights"]]:
        """Returns each weight's slope, and which weights do not follow theirs. A masked one has slope 0."""
        rng, linked, moves = np.random.default_rng(0), place != NONE, []
        for sign in (1, -1):  # across 0 whatever the sign, which shows an abs or a clamp
            step = np.zeros(len(pool.values) + 1, np.float32)  # the last stands for NONE
            step[place[linked]] = 1 + rng.random(np.count_nonzero(linked), np.float32)
            step[:-1] *= sign * np.maximum(np.abs(pool.values), 1)
            if (got := self.import_with(pool, pool.values + step[:-1])) is None:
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
        """Finds the origins, dropping in rounds the arrays that reach a weight other than linearly."""
        names = self.list_candidates()
        while names:
            pool = _Pool(self.store.arrays, names)
            if (traced := self.trace_places(pool)) is None:
                kept = self.find_taggable(names)
            else:
                place = np.where(
                    np.isin(traced, traced[self.fixed]) | self.mark_pinned(pool)[traced], NONE, traced
                )
                slope, astray = self.measure_slopes(pool, place)
                if not astray.any():
                    return Origins(self.graph, self.start, pool, np.where(slope == 0, NONE, place), slope)
                culprits = pool.find_arrays(traced[astray])
                kept = [name for name in names if name not in culprits]
            names = kept if len(kept) < len(names) else []
        return Origins(self.graph, self.start, _Pool({}, []), np.full(len(self.start), NONE), self.start)


def find_origins(store: WeightStore, graph: Graph, params: Params) -> Origins:
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return _Tracer(store, graph, params).origins()
