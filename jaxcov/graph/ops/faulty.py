"""A recurrent layer whose state or gate is disturbed at one step, or at all: a mutant of DeepMutation++."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.nn import initializers
from jaxtyping import Array, Bool

from jaxcov.graph.ops.base import Shape, Tensor, Weight, Weights
from jaxcov.graph.ops.recurrent import BLOCKS, Gates, Recurrent, State, Units
from jaxcov.graph.ops.tokens import ThroughPadding

STATE = "s"  # an LSTM's c, or another cell's h, as it enters a step
SCALE, ROUNDING, WHEN = "fault_scale", "fault_rounding", "fault_when"


@dataclass(frozen=True)
class Faulty(Recurrent):
    """A recurrent layer with a fault that is encoded in its weights, so that all such mutants share a kernel.

    Each of its `targets` has a row of `SCALE`, by which it is multiplied, and an entry of `ROUNDING`: 10 to
    the number of decimals kept, or 0 to keep all. `WHEN` holds three numbers:
    - the earliest step at which the fault can strike; below 0, it strikes at every step;
    - its place, as a share of an input's real steps from there on;
    - that of the state that is put back, as a share of the steps between the first and it; below 0, none is.
    """

    @property
    def targets(self) -> str:
        return STATE + BLOCKS[self.cell]

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        return super().weights(*inputs) | {
            SCALE: Weight((len(self.targets), self.units), initializers.ones),
            ROUNDING: Weight((len(self.targets),), initializers.zeros),
            WHEN: Weight((3,), initializers.constant(-1)),
        }

    def tap_gate(self, w: Weights, name: str, value: Units) -> Units:
        scale, grid = (lax.stop_gradient(w[part][self.targets.index(name)]) for part in (SCALE, ROUNDING))
        scaled = value * self.convert_layout(scale[None])
        return jnp.where(w["now"], jnp.where(grid > 0, jnp.round(scaled * grid) / grid, scaled), value)

    def scan(
        self, w: Weights, first: State, features: Tensor, real: Bool[Array, "steps b"] | None
    ) -> tuple[State, Gates]:
        counts = jnp.ones((len(features), 1), bool) if real is None else real
        rank = lax.cumsum(counts.astype(jnp.int32), reverse=self.reverse) - 1
        earliest, place, source = w[WHEN]
        at = earliest + jnp.floor(place * jnp.maximum(counts.sum(axis=0) - earliest, 0))
        now, then = (counts & (rank == step) for step in (at, 1 + jnp.floor(source * (at - 1))))

        def advance(carry: tuple[State, Units], inputs: Any) -> tuple[tuple[State, Units], Gates]:
            (state, saved), (now, then) = carry, (self.convert_layout(flags[:, None]) for flags in inputs[2:])
            own, saved = {**w, "now": now}, jnp.where(then, state[-1], saved)
            memory = self.tap_gate(own, STATE, jnp.where(now & (source >= 0), saved, state[-1]))
            state, shown = self.advance(own, (*state[:-1], self.store_state(memory)), inputs[:2])
            return (state, saved), shown

        inputs = features, real, now | (counts & (earliest < 0)), then
        (state, _), shown = lax.scan(advance, (first, first[-1]), inputs, reverse=self.reverse)
        return state, shown


@dataclass(frozen=True)
class FaultyThroughPadding(ThroughPadding, Faulty):
    pass
