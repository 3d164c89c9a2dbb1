"""Checks an imported model against its source module, on extreme values and on a job's own rows."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxcov.core.errors import InputError
from jaxcov.core.inputs import FLOAT, MAX_EXACT, Input, narrow
from jaxcov.graph.graph import INPUT, Graph, source_name
from jaxcov.graph.module import Params, run_plainly

Inputs = Any  # rows as the source framework takes them: an array, or a dictionary of several
Outputs = Float[np.ndarray, "rows outputs"]

TOLERANCE = 1e-3  # of the largest output: a wrong translation is far off, and rounding in a deep net is not

_MOST_ROWS, _MOST_NUMBERS = 256, 2**23  # that a check computes
_LEAST_ROWS = 3
_LEAST_LOGARITHM = np.log(np.finfo(np.float32).tiny)
_SCALES = (1.0, 30.0, 1000.0)
_NUDGE, _NUDGES, _AMPLIFIED = 2e-6, 4, 8

# Optimising this code would take longer than running it.
jit_quickly = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


@functools.partial(jit_quickly, static_argnums=0)
def _forward(graph: Graph, params: Params, x: Inputs) -> jax.Array:
    return run_plainly(graph, params, x).output


def _count(x: Inputs) -> int:
    return len(jax.tree.leaves(x)[0])


def batch_size(graph: Graph) -> int:
    """Returns the one size at which a graph is checked, so that it is compiled once."""
    return int(np.clip(_MOST_NUMBERS // 32 // graph.activations, _LEAST_ROWS, 12))


def count_rows(graph: Graph) -> int:
    """Returns how many rows a check can afford."""
    return int(np.clip(_MOST_NUMBERS // graph.activations, _LEAST_ROWS, _MOST_ROWS))


def in_batches(function: Callable[[Inputs], np.ndarray], x: Inputs, size: int) -> Outputs:
    """Applies a function to batches of one size, and pads the last batch by repeating its rows."""

    def batch(start: int) -> Inputs:
        return jax.tree.map(lambda rows: np.resize(rows[start : start + size], (size, *rows.shape[1:])), x)

    results = [np.reshape(function(batch(start)), (size, -1)) for start in range(0, _count(x), size)]
    return np.concatenate(results)[: _count(x)]


def run_graph(graph: Graph, params: Params, x: Inputs) -> Outputs:
    """Runs a graph without lowering, and returns its flattened outputs."""
    forward = functools.partial(_forward, graph, params)
    x = jax.tree.map(narrow, x) if graph.inputs else np.asarray(x, np.float32)
    return in_batches(lambda batch: np.asarray(forward(batch)), x, batch_size(graph))


def as_source_takes(graph: Graph, sources: Mapping[str, jax.Array]) -> Inputs:
    """Returns batches of a graph's `sources` in the layout of its source framework."""

    def restore(source: str, spec: Input) -> np.ndarray:
        x = np.asarray(sources[source])
        return (np.moveaxis(x, -1, 1) if spec.channels_first else x).reshape(len(x), *spec.shape)

    if not graph.inputs:
        return restore(INPUT, Input("", graph.source_shape, channels_first=graph.channels_first))
    return {
        each.name: restore(INPUT if each.name == graph.varied else source_name(each.name), each)
        for each in graph.inputs
    }


def draw_inputs(graph: Graph, count: int, scales: Any = 1.0) -> dict[str, np.ndarray]:
    """Returns random rows for each of several inputs: ids from its vocabulary, flags, or normal numbers."""
    rng, drawn = np.random.default_rng(1), {}
    for each in graph.inputs:
        size, ids = (count, *each.shape), graph.with_varied_input(each.name).vocabulary
        if ids or each.dtype != FLOAT:
            x: Any = rng.integers(ids if ids and ids < MAX_EXACT else 2, size=size)
            x.reshape(count, -1)[:, 0] |= not ids  # a mask or a length must leave one step
        else:
            x = (rng.normal(size=size).T * np.resize(scales, count)).T
        drawn[each.name] = x.astype(each.dtype)
    return drawn


def _draw_extreme_rows(graph: Graph) -> Inputs:
    """Returns negative, large and whole numbers, or tokens from all over the vocabulary."""
    if graph.inputs:
        return draw_inputs(graph, batch_size(graph), _SCALES)
    rng, shape = np.random.default_rng(1), graph.source_shape
    if graph.vocabulary:
        x = rng.integers(graph.vocabulary, size=(_LEAST_ROWS, *shape))
        x[0].flat[::2] = graph.vocabulary - 1
        return x.astype(np.float32)
    rows = [rng.normal(0, scale, shape) for scale in _SCALES * (batch_size(graph) // len(_SCALES))]
    return np.array([*rows[:-1], rows[-2].round()], np.float32)


def _nudge(x: Inputs) -> Iterator[Inputs]:
    """Yields copies of the rows that differ from them by about a rounding error."""
    rng = np.random.default_rng(0)

    def draw_change(rows: np.ndarray) -> np.ndarray:
        whole = (rows % 1 == 0).all() and isinstance(x, dict)  # ids or flags beside other inputs
        return np.zeros(rows.shape) if whole else _NUDGE * rng.choice([-1, 1], rows.shape) * rows

    for _ in range(_NUDGES // 2):
        change = jax.tree.map(draw_change, x)
        for move in (np.add, np.subtract):
            yield jax.tree.map(lambda rows, by, move=move: move(rows, by).astype(rows.dtype), x, change)


@dataclasses.dataclass(frozen=True)
class ReferenceModule:
    """The source module against which an import is checked.

    `run` gives NaNs for what the module rejects or leaves out.
    """

    run: Callable[[Inputs], Outputs]
    tolerance: float = TOLERANCE
    whole: bool = False  # the module takes integers
    is_current: Callable[[], bool] = lambda: True  # the module is still as it was imported

    def find_gaps(self, graph: Graph, params: Params, x: Inputs) -> Float[np.ndarray, " rows"]:
        """Returns each row's largest difference between graph and module, or 0 if rounding explains it."""
        expected, got = self.run(x), run_graph(graph, params, x)
        if expected.shape != got.shape:
            return np.full(_count(x), np.inf)
        # XLA flushes tiny numbers to zero, and so gives −∞ for their logarithm.
        known = np.isfinite(expected) & ~(np.isneginf(got) & (expected < _LEAST_LOGARITHM))
        with np.errstate(all="ignore"):
            gaps = np.where(known, np.where(np.isnan(got), np.inf, np.abs(got - expected)), 0).max(axis=1)
            sizes = np.where(known, np.abs(expected), 0).max(axis=1)
            # One row of huge outputs must not excuse the others.
            margins = self.tolerance * np.maximum(sizes, max(np.median(sizes), 1e-2))
            wrong: Bool[np.ndarray, " rows"] = gaps > margins
            if wrong.any() and (graph.inputs or not (self.whole or graph.vocabulary)):
                # Where the module itself is this sensitive to rounding, no two programs would agree.
                doubtful = jax.tree.map(lambda rows: rows[wrong], x)
                moves = [np.abs(self.run(near) - expected[wrong]) for near in _nudge(doubtful)]
                margins[wrong] += _AMPLIFIED * np.nan_to_num(moves, nan=0, posinf=0).max(axis=(0, 2))
        return np.where(gaps > margins, gaps, 0)

    def check_extremes(self, graph: Graph, params: Params) -> None:
        x = _draw_extreme_rows(graph)
        if gap := self.find_gaps(graph, params, x.round() if self.whole else x).max():
            what = "some tokens" if graph.vocabulary else "negative or large inputs"
            raise InputError(f"on {what}, the outputs of its import differ from its own by up to {gap:.2g}")


@dataclasses.dataclass(eq=False)
class Original:
    """The module behind a model, with the graph and weights that were imported from it."""

    reference: ReferenceModule
    graph: Graph
    checksum: int
    checked: set[int] = dataclasses.field(default_factory=set)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # a model that is pickled leaves its module behind

    def find_gaps(self, params: Params, x: Inputs) -> Float[np.ndarray, " rows"]:
        """Returns each row's gap to the module, or zeros if the rows have passed or the module changed."""
        key = zlib.crc32(b"".join(rows.tobytes() for rows in jax.tree.leaves(x)))
        if key in self.checked or not self.reference.is_current():
            return np.zeros(_count(x))
        if not (gaps := self.reference.find_gaps(self.graph, params, x)).any():
            self.checked.add(key)
        return gaps
