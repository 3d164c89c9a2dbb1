"""The steps that count: those that are no padding, numbered in the order in which a layer takes them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped

from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.errors import InputError
from jaxcov.coverage.criterion import match_layers
from jaxcov.graph.blocks.neurons import OUTPUT, list_parts
from jaxcov.graph.ops import Steps
from jaxcov.graph.ops.recurrent import VECTORS
from jaxcov.tasks.decoding import compact

BLOCK = "block"  # the kind of cell that a transformer has


class Aligned(NamedTuple):
    """Values by step, with each row's real steps first. What follows those means nothing."""

    values: Shaped[Any, "b steps ..."]
    length: Int[Any, " b"]


class Direction(NamedTuple):
    """One direction of one recurrent layer, or the output of a transformer's block over its tokens."""

    name: str
    steps: int
    units: int
    cell: str


def align_steps(steps: Steps, values: Shaped[Array, "steps b ..."]) -> Aligned:
    """Moves each row's real steps to its front, in the order in which the layer takes them."""
    values = (values[::-1] if steps.reverse else values).swapaxes(0, 1)
    rows, count = values.shape[:2]
    if steps.real is None:
        return Aligned(values, jnp.full(rows, count, jnp.int32))
    real = (steps.real[::-1] if steps.reverse else steps.real).T
    order = compact(jnp.broadcast_to(jnp.arange(count, dtype=jnp.int32), real.shape), real, 0)
    return Aligned(values[jnp.arange(rows)[:, None], order], real.sum(axis=1, dtype=jnp.int32))


class Window(NamedTuple):
    """A range of steps that includes both ends. A negative end counts from each input's own last step."""

    first: int
    last: int

    def size(self, steps: int) -> int:
        if self.first >= steps > 0:
            raise InputError(f"first={self.first} lies beyond the {steps} steps that there are")
        if (self.first < 0) != (self.last < 0):
            return steps if self.first >= 0 else -self.first
        if self.last < self.first:
            raise InputError(f"first={self.first} comes after last={self.last}")
        return self.last - self.first + 1

    def __call__(self, rows: Aligned) -> tuple[Shaped[Array, "b size ..."], Bool[Array, "b size"]]:
        """Returns the window's values, and which of its places each row has."""
        values, length = rows.values, rows.length[:, None]
        steps = values.shape[1]
        first, last = (end + length if end < 0 else jnp.full_like(length, end) for end in self)
        places = first + jnp.arange(self.size(steps), dtype=jnp.int32)[None]
        if self.first or self.size(steps) != steps:
            values = values[jnp.arange(len(values))[:, None], places.clip(0, steps - 1)]
        return values, (places >= 0) & (places <= last) & (places < length)


def _choose_blocks(subject: BoundModel, pattern: str | None, every: bool) -> tuple[Direction, ...]:
    parts = list_parts(subject.blocks).values()
    shapes = {part.name: subject.graph.shapes[part.block.output] for part in parts if part.kind == OUTPUT}
    if pattern:
        whole = f"{pattern}.{OUTPUT}"  # so that block1 is not also block10
        names = match_layers(whole if whole in shapes else pattern, list(shapes), "blocks' outputs")
    elif not (names := subject.cells if every else subject.cells[-1:]):
        raise InputError(f"--layers and --exclude_layers leave no hidden states of: {', '.join(shapes)}")
    return tuple(Direction(name, math.prod(shapes[name][:-1]), shapes[name][-1], BLOCK) for name in names)


def choose_directions(
    subject: BoundModel, pattern: str | None, *, every: bool = False
) -> tuple[Direction, ...]:
    """Returns the directions that `layer=` names: by default `every` one, or those of the last layer."""
    nodes = subject.graph.recurrent
    if not nodes and subject.blocks:
        return _choose_blocks(subject, pattern, every)
    if not nodes:
        raise InputError(
            "the model has no recurrent layer (LSTM, GRU or simple) whose steps can be read, "
            "and no transformer block"
        )
    if not subject.cells:
        raise InputError(f"--layers and --exclude_layers leave no recurrent layer of: {', '.join(nodes)}")
    if pattern:
        names = match_layers(pattern, subject.cells, "recurrent layers")
    else:
        last = nodes[subject.cells[-1]].inputs[0]
        names = tuple(name for name in subject.cells if every or nodes[name].inputs[0] == last)

    def describe(name: str, op: Any) -> Direction:
        return Direction(name, subject.graph.shapes[nodes[name].inputs[0]][0], op.units, op.cell)

    return tuple(describe(name, nodes[name].op) for name in names)


def find_vector(direction: Direction, name: str) -> str:
    """Returns the cell's name for a vector. A GRU's update gate z stands in for the forget gate."""
    if direction.cell == BLOCK:
        if name != "h":
            what = "a cell state" if name == "c" else "gates"
            raise InputError(f"it needs {what}, and a transformer's block has only its hidden state h")
        return name
    name = "z" if (name, direction.cell) == ("f", "gru") else name
    if name not in tuple(VECTORS[direction.cell]):
        has = ", ".join(VECTORS[direction.cell])
        raise InputError(f"layer {direction.name!r} has no vector {name}; a {direction.cell} cell has {has}")
    return name


def join_names(layers: Sequence[Direction]) -> str:
    return "+".join(layer.name for layer in layers)
