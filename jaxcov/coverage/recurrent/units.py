"""Coverage of each unit at each step (Guo, Zhao, Han, Jiang and Sun, "RNN-Test", arXiv 1911.06155)."""

import abc
import itertools
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from jaxcov.core.errors import InputError
from jaxcov.core.options import NOT_NEGATIVE, SHARE, whole
from jaxcov.coverage.criterion import setting
from jaxcov.coverage.reading import Activations, Tap
from jaxcov.coverage.recurrent.positions import Positions, Seen, step_setting
from jaxcov.coverage.recurrent.steps import BLOCK, Aligned, Direction, align_steps, find_vector, join_names
from jaxcov.graph.ops.recurrent import VECTORS
from jaxcov.graph.trace import Trace

CELL_CUTS = (-0.8, -0.2, 0.2, 0.8)
GATE_CUTS = (0.1, 0.4, 0.6, 0.9)

Marked = tuple[Int[Array, "#b #size #slots"], Int[Array, "#b #size #slots"]]


class Vectors(Tap):
    """Reads the named vectors of each layer, side by side."""

    layers: tuple[Direction, ...] = struct.field(pytree_node=False)
    names: str = struct.field(pytree_node=False)

    @property
    def name(self) -> str:
        return f"{self.names} of {join_names(self.layers)}"

    def __call__(self, trace: Trace) -> list[Aligned]:
        every = (trace.steps[layer.name] for layer in self.layers)
        return [
            align_steps(steps, jnp.concatenate([steps.vectors[name] for name in self.names], axis=2))
            for steps in every
        ]


class Winners(Vectors):
    """Reads which unit is the largest at each step."""

    @property
    def name(self) -> str:
        return f"largest {super().name}"

    def __call__(self, trace: Trace) -> list[Aligned]:
        every = (trace.steps[layer.name] for layer in self.layers)
        return [
            align_steps(steps, steps.vectors[self.names].argmax(axis=2).astype(jnp.int32)) for steps in every
        ]


def _section(values: Float[Array, "..."], cuts: tuple[float, ...]) -> Int[Array, "..."]:
    """Returns the section of each value. One that lies on a cut belongs to the section above."""
    return sum(((values >= cut).astype(jnp.int32) for cut in cuts), jnp.int32(0))


class UnitCriterion(Positions):
    """A criterion with conditions for each unit at each step."""

    per_unit = every_layer = True
    vectors: ClassVar[str] = "h"  # a letter for each

    @property
    def tap(self) -> Tap:
        for layer, name in itertools.product(self.layers, self.vectors):
            find_vector(layer, name)
        return Vectors(self.layers, self.vectors)

    @abc.abstractmethod
    def marks(self, values: Array) -> Marked:
        """Returns, for one layer's window, each mark's row in the table (−1 for no mark) and its unit."""

    def observe(self, activations: Activations) -> Seen:
        hits, reached = [], []
        for layer, rows in zip(self.layers, activations[self.tap.name], strict=True):
            values, real = self.window(rows)
            (grade, unit), steps = self.marks(values), jnp.arange(real.shape[1], dtype=jnp.int32)
            position = self.spans[layer.name].start + steps[None, :, None] * layer.units + unit
            bits = jnp.where(real[..., None] & (grade >= 0), grade * self.neurons + position, self.size)
            hits.append(bits.reshape(len(real), -1).astype(jnp.int32))
            reached.append(real)
        return Seen(jnp.concatenate(hits, axis=1), jnp.concatenate(reached, axis=1))


class _Graded(UnitCriterion):
    """A criterion under which each unit sets one of its own bits at each step, or none."""

    @abc.abstractmethod
    def grades(self, values: Float[Array, "b size units"]) -> Int[Array, "b size units"]: ...

    def marks(self, values: Array) -> Marked:
        return self.grades(values), jnp.arange(values.shape[2], dtype=jnp.int32)[None, None]


class HiddenState(UnitCriterion):
    """HS_C: an input marks, at each step, the unit whose h is the largest; on a tie, the first."""

    about = "Units that have the largest h at a step (RNN-Test)"

    @property
    def tap(self) -> Tap:
        return Winners(self.layers, "h")

    def marks(self, values: Array) -> Marked:
        return jnp.zeros_like(values)[..., None], values[..., None]


class CellState(_Graded):
    """CS_C: the section of tanh c, with cuts at ±0.2 and ±0.8."""

    about = "Five sections of each LSTM unit's tanh c at each step (RNN-Test)"
    vectors = "c"
    depth = len(CELL_CUTS) + 1

    def grades(self, values: Float[Array, "b size units"]) -> Int[Array, "b size units"]:
        return _section(jnp.tanh(values), CELL_CUTS)


class GateState(UnitCriterion):
    """The section of each gate, with cuts at 0.1, 0.4, 0.6 and 0.9. Sections are listed gate by gate."""

    about = "Five sections of each gate of each unit at each step (RNN-Test)"

    @property
    def vectors(self) -> str:  # type: ignore[override]
        if self.layers[0].cell == BLOCK:
            return "f"  # which `find_vector` refuses
        kinds = {VECTORS[layer.cell].lstrip("hc") for layer in self.layers}
        if len(kinds) > 1 or "" in kinds:
            raise InputError("it needs LSTM layers alone or GRU layers alone; choose them with layer=")
        return kinds.pop()

    @property
    def depth(self) -> int:
        return len(self.vectors) * (len(GATE_CUTS) + 1)

    def marks(self, values: Array) -> Marked:
        gate, unit = np.divmod(
            np.arange(values.shape[2], dtype=np.int32), values.shape[2] // len(self.vectors)
        )
        return _section(values, GATE_CUTS) + (gate * (len(GATE_CUTS) + 1))[None, None], jnp.array([[unit]])


class Unrolled(_Graded):
    """Neuron coverage of the unrolled network: each step's h is scaled to [0, 1] and compared with t."""

    about = "Units that pass t at a step, once that step's h is scaled to [0, 1]"
    t: float = setting(SHARE, 0.5)

    def grades(self, values: Float[Array, "b size units"]) -> Int[Array, "b size units"]:
        low, high = values.min(axis=2, keepdims=True), values.max(axis=2, keepdims=True)
        return jnp.where(values - low > self.t * (high - low), 0, -1)


class HiddenSections(_Graded):
    """testRNN's stand-in for KMNC, which needs no profile."""

    about = "k equal sections of [−1, 1) for each unit's last h (testRNN's KMNC)"
    every_layer = False
    first: int = step_setting(-1)
    k: int = setting(whole(1, 10**4), 10, static=True)

    @property
    def depth(self) -> int:
        return self.k

    def grades(self, values: Float[Array, "b size units"]) -> Int[Array, "b size units"]:
        section = jnp.floor((values + 1) * (self.k / 2)).astype(jnp.int32)
        return jnp.where(section < self.k, section, -1)


class HiddenBounds(_Graded):
    """testRNN's stand-in for NBC. Its second section is its SNAC."""

    about = "Units whose last h falls below −t, and those that pass t (testRNN's NBC)"
    every_layer, depth = False, 2
    first: int = step_setting(-1)
    t: float = setting(NOT_NEGATIVE, 0.7)

    def grades(self, values: Float[Array, "b size units"]) -> Int[Array, "b size units"]:
        return jnp.where(jnp.abs(values) > self.t, (values > 0).astype(jnp.int32), -1)
