"""Sequence packing: short rows are *folded* into one sequence, so that a transformer runs on no padding.

The graph keeps its shapes. Its layers run on a few full sequences in place of many padded rows, and each
attention hides the steps of one row from those of another.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcov.backends.padding.analysis import SCORES, Axes, SpoiledSteps, is_pointwise
from jaxcov.backends.padding.rules import NEEDED, Padding
from jaxcov.core.buffers import take_rows
from jaxcov.graph.activations import activation
from jaxcov.graph.graph import Graph, Node
from jaxcov.graph.layout import LayoutOp, Reduction, Value, stored
from jaxcov.graph.ops import Concatenate, Op, Shape, Tensor, Weights
from jaxcov.graph.ops.tensor import Apply

T = TypeVar("T")

_PLACES = "(folded places)"
_FULL_SPEED = 192  # steps, on which a product nears the processor's peak
_SHORT_ROW = 16  # steps; a sequence has room for as many rows as would fill it at this length,
_LEAST_ROWS, _MOST_ROWS = 4, 16  # within these bounds
_WIDEST_OUTPUT = 2**12  # at each step; spreading more over the rows again costs more than folding gains
_HIDES, _MIXES = "hides", "mixes"


class Folding(NamedTuple):
    """The size of a folded graph's batch: so many sequences of `steps`, each of so many rows at most."""

    sequences: int
    rows: int
    steps: int

    @classmethod
    def of(cls, steps: int) -> "Folding":
        return cls(-(-_FULL_SPEED // steps), min(max(steps // _SHORT_ROW, _LEAST_ROWS), _MOST_ROWS), steps)


def _spread(index: Array, axis: int, rank: int) -> Array:
    """Lays the last axis of a (batch, steps) array along that axis of an array of this rank."""
    return index.reshape(len(index), *[1] * (rank + axis - 1), -1, *[1] * (-axis - 1))


def _take_steps(x: Tensor, rows: Int[Array, "b steps"], steps: Int[Array, "b steps"], axes: Axes) -> Tensor:
    """Gathers steps along all `axes`, from the rows that the first of them names. An axis of 1 is spread."""
    ordered, ends = sorted(axes), range(1, 1 + len(axes))
    x, rank = jnp.moveaxis(x, ordered, ends), len(axes) + 1
    at = (_spread(jnp.minimum(steps, x.shape[end] - 1), end - rank, rank) for end in ends)
    return jnp.moveaxis(x.at[_spread(rows, 1 - rank, rank), *at].get(mode="promise_in_bounds"), ends, ordered)


class _FoldedPlaces(NamedTuple):
    """Where each needed step lies in the sequences. As an input, it has a `Folded` operation run on those."""

    needed: Bool[Array, "b steps"]
    place: Int[Array, "b steps"]
    row: Int[Array, "sequences steps"]  # a place that is left over repeats its sequence's first step,
    step: Int[Array, "sequences steps"]
    used: Bool[Array, "sequences steps"]  # and is not used

    def activate(self, name: str) -> "_FoldedPlaces":
        return self

    def fold(self, x: Any, axes: Axes, rank: int) -> Tensor:
        if isinstance(x, FoldedSteps):
            return x.array
        x = x.tiled(None).array
        x = jnp.expand_dims(x, range(1, 1 + rank - x.ndim))
        return stored(_take_steps(x, self.row, self.step, axes))

    def unfold(self, x: Tensor, axes: Axes) -> Tensor:
        rows = len(self.needed) // len(self.row)
        sequence = jnp.broadcast_to(jnp.arange(len(self.needed))[:, None] // rows, self.needed.shape)
        needed = functools.reduce(jnp.logical_and, (_spread(self.needed, axis, x.ndim) for axis in axes))
        return jnp.where(needed, _take_steps(x, sequence, self.place, axes), 0)

    def apply_in_layout(self, op: "Folded", w: Weights, inputs: list[Any]) -> "FoldedSteps":
        x = [self.fold(each, op.axes, op.rank) for each in inputs[1:]]
        if op.role == _MIXES:
            # A weight of 0 would not keep one row's NaN from the others, so it stays at its own step.
            y = op.op(w, x[0], jnp.where(jnp.isfinite(x[1]), x[1], 0)) + 0 * lax.stop_gradient(x[1])
        else:
            y = op.op(w, *x)
        if op.role == _HIDES:
            seen = (self.row[:, :, None] == self.row[:, None]) & self.used[:, None]
            y = jnp.where(jnp.expand_dims(stored(seen), range(1, y.ndim - 2)), y, -jnp.inf)
        return FoldedSteps(y, op.axes, self)


class FoldedSteps(NamedTuple):
    """A layer's output on the sequences, with the methods of a `Value`. It is 0 at the steps not needed."""

    array: Tensor
    axes: Axes  # that run over the steps
    places: _FoldedPlaces

    @property
    def shape(self) -> Shape:
        return self.array.shape[1:]

    def as_value(self) -> Value:
        return Value.plain(self.places.unfold(self.array, self.axes))

    def activate(self, name: str) -> "FoldedSteps":
        return self._replace(array=activation(name)(self.array))

    def apply_in_layout(self, op: Op, w: Weights, inputs: list[Any]) -> None:
        return None

    def reduce_early(self, reductions: Any) -> None:
        return None

    def tiled(self, tile: Shape | None) -> Value:
        return self.as_value().tiled(tile)

    def per_channel(self, reduce: Reduction, identity: float) -> Float[Array, "b channels"]:
        return self.as_value().per_channel(reduce, identity)

    @property
    def _is_by_step(self) -> bool:
        return len(self.shape) == 2 and self.axes == {-2}

    def map_steps(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        if not self._is_by_step:
            return self.as_value().map_steps(function)
        return self.places.unfold(function(self.array), self.axes)

    def per_real_channel(
        self, reduce: Reduction, identity: float, mask: Tensor
    ) -> Float[Array, "b channels"]:
        if not self._is_by_step or mask.shape != (places := self.places).needed.shape:
            return self.as_value().per_real_channel(reduce, identity, mask)
        rows = jnp.where(places.used & (mask[places.row, places.step] != 0), places.row, len(mask))
        at = jnp.full((len(mask), self.shape[-1]), identity, self.array.dtype).at[rows.ravel()]
        combine: Any = {jnp.sum: at.add, jnp.min: at.min, jnp.max: at.max}[reduce]
        return combine(lax.collapse(self.array, 0, 2), mode="drop")


def _find_needed(flags: Tensor) -> Bool[Array, "b steps"]:
    """A row that needs no step takes all, so that every sequence begins with a step that sees some."""
    return (flags != 0) | ~flags.any(axis=1, keepdims=True)


@dataclass(frozen=True)
class FindPlaces(LayoutOp):
    """Lays the needed steps of consecutive rows into each sequence, as far as they fit."""

    folding: Folding
    has_neurons = False

    def evaluate(self, w: Weights, x: Any) -> _FoldedPlaces:
        (sequences, rows, steps), needed = self.folding, _find_needed(x.array)
        grouped = needed.reshape(sequences, rows * steps)
        ends, numbers = grouped.cumsum(axis=1, dtype=jnp.int32), jnp.arange(steps, dtype=jnp.int32)[None]
        used = numbers < ends[:, -1:]
        source = (ends[:, None] <= jnp.where(used, numbers, 0)[..., None]).sum(axis=2, dtype=jnp.int32)
        row = rows * jnp.arange(sequences, dtype=jnp.int32)[:, None] + source // steps
        place = jnp.clip(ends - 1, 0, steps - 1).reshape(needed.shape)
        return stored(_FoldedPlaces(needed, place, row, source % steps, used))


@dataclass(frozen=True)
class Folded(Op):
    """An operation that runs on the sequences. Its first input gives the places."""

    op: Op
    axes: Axes  # of its output, that run over the steps
    rank: int  # of its output, with the batch
    role: str  # in an attention, if any


def _find_step_axes(graph: Graph, spoiled: SpoiledSteps, node: Node, found: dict[str, Axes]) -> Axes | None:
    """Returns the axes of a node that run over the steps, or None unless it is sure to serve a sequence."""
    axes, inner = spoiled.axes[node.name], [name for name in node.inputs if name in found]
    weights = [weight.shape for weight in graph.weights.get(node.owner, {}).values()]
    if is_pointwise(node):
        own = SCORES if node.activation == "softmax" and found.get(node.inputs[0]) == SCORES else axes
        own = own.union(*map(found.__getitem__, inner))
        return None if any(len(shape) >= -max(own) for shape in weights) else own
    if isinstance(node.op, Apply) and node.op.function == "matmul":
        if len(inner) < 2:
            return None
        weighs = found[inner[0]] == SCORES and found[inner[1]] == axes == {-2}
        fits = graph.shapes[inner[1]] == node.shape if weighs else axes == SCORES
        return axes if fits and (weighs or all(len(found[name]) == 1 for name in inner)) else None
    if inner and len(inner) < len(node.inputs) and not isinstance(node.op, Concatenate):
        return None
    return (
        axes
        if all(found[name] == spoiled.axes[name] and len(found[name]) == len(axes) for name in inner)
        else None
    )


def plan_folding(padding: Padding) -> dict[str, Folded] | None:
    """Returns the operations that would run on sequences, by node, or None if the graph cannot be folded."""
    graph, spoiled, found = padding.graph, padding.spoiled, dict[str, Axes]()
    if spoiled.axes[graph.nodes[-1].name] and graph.nodes[-1].shape[-1] > _WIDEST_OUTPUT:
        return None
    folded, maskings = {}, {node.name for node in spoiled.maskings}
    for node in graph.nodes:
        if not spoiled.axes.get(node.name):
            continue
        if (axes := _find_step_axes(graph, spoiled, node, found)) is None:
            return None
        mixes = not is_pointwise(node) and len(axes) == 1 and found.get(node.inputs[0]) == SCORES
        role = _HIDES if node.name in maskings else _MIXES if mixes else ""
        found[node.name], folded[node.name] = axes, Folded(node.op, axes, len(node.shape) + 1, role)
    return folded


def fold(lowered: Graph, plan: dict[str, Folded]) -> Graph:
    """Returns the graph that `map_folded` runs. It takes the weights of `lowered`, which has `NEEDED`."""
    nodes = []
    for node in lowered.nodes:
        if node.name in plan:
            op = dataclasses.replace(plan[node.name], op=node.op)
            node = dataclasses.replace(node, op=op, inputs=(_PLACES, *node.inputs))
        nodes.append(node)
        if node.name == NEEDED:
            finding = FindPlaces(Folding.of(node.shape[0]))
            nodes.append(Node(_PLACES, finding, (NEEDED,), node.shape, inner=True))
    return lowered.with_nodes(nodes)


def _group_rows(lengths: Int[Array, " b"], folding: Folding) -> Int[Array, "sequences rows"]:
    """Puts each row, from the longest down, into the first sequence that has room for it.

    Returns each sequence's rows, and then numbers past the last. Rows of length 0 are left out.
    """
    count = len(lengths)
    sequences, order = count + -count % folding.sequences, jnp.argsort(-lengths).astype(jnp.int32)

    def put(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (table, room, held), row = state, order[index]
        first = ((room >= lengths[row]) & (held < folding.rows)).argmax()
        return table.at[first, held[first]].set(row), room.at[first].add(-lengths[row]), held.at[first].add(1)

    zeros, table = jnp.zeros(sequences, jnp.int32), jnp.full((sequences, folding.rows), count, jnp.int32)
    stop = (lengths > 0).sum(dtype=jnp.int32)
    return lax.fori_loop(jnp.int32(0), stop, put, (table, zeros + folding.steps, zeros))[0]


def map_folded(
    function: Callable[[Any], T],
    rows: Any,
    flags: Float[Array, "b steps"],
    wanted: Bool[Array, " b"],
) -> T:
    """Applies a function that runs a folded graph to the `wanted` rows, in groups that fit its sequences.

    `flags` are the values of the node `NEEDED`. The other rows get zeros.
    """
    folding, count = Folding.of(flags.shape[1]), len(flags)
    table = _group_rows(wanted * _find_needed(flags).sum(axis=1, dtype=jnp.int32), folding)
    groups = table.reshape(-1, folding.sequences * folding.rows)
    # Compiled, so that finding its shapes does not trace the model a second time.
    run = jax.jit(
        lambda at: function(take_rows(jax.tree.map(jnp.asarray, rows), jnp.where(at < count, at, at[0])))
    )

    def visit(index: Array, results: T) -> T:
        at = groups[index]
        return jax.tree.map(
            lambda old, new: old.at[at].set(new.astype(old.dtype), mode="drop"), results, run(at)
        )

    zeros = jax.tree.map(
        lambda part: jnp.zeros((count, *part.shape[1:]), part.dtype), run.eval_shape(groups[0])
    )
    return lax.fori_loop(jnp.int32(0), (groups[:, 0] < count).sum(dtype=jnp.int32), visit, zeros)
