"""Recurrent layers: one scan over the steps, in which padding changes no state."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import initializers
from jaxtyping import Array, Bool, Float

from jaxcov.core.errors import InputError
from jaxcov.graph.activations import activation
from jaxcov.graph.ops.base import Op, Shape, Tensor, Weight, Weights, matmul

Units = Float[Array, "_ _"]  # (b, units), or the reverse where the batch is last
State = tuple[Units, ...]  # h, and for an LSTM c

Gates = dict[str, Float[Array, "..."]]  # of one step, or stacked over all

BLOCKS = {"simple": "g", "gru": "zrg", "lstm": "ifgo"}  # of the weights' columns; g is the candidate
VECTORS = {"simple": "h", "gru": "hzr", "lstm": "hcifo"}  # what each kind of cell shows at each step


class Steps(NamedTuple):
    """The states and gates of one direction of a layer, in the input's order. Padding repeats a state."""

    vectors: Mapping[str, Float[Array, "steps b units"]]
    real: Bool[Array, "steps b"] | None  # None if no step is padding
    reverse: bool


@dataclass(frozen=True)
class Recurrent(Op):
    """One direction of a recurrent layer. Its weights' blocks are in Keras's order: i, f, g, o or z, r, g.

    Its inputs are the sequence (steps, features); if `masked`, a flag for each step that is not padding; and
    then the first states, if they are not zeros.
    """

    cell: str  # "simple", "gru" or "lstm"
    units: int
    result: str = "last"  # h after the last step, c after it ("cell"), or h at each step ("sequence")
    gate: str = "sigmoid"
    candidate: str = "tanh"
    output: str = "tanh"  # what an LSTM applies to c
    bias: bool = True
    reset_after: bool = False  # a GRU's reset gate acts on h·U with its own bias, not on h
    reverse: bool = False  # starts at the last step; the sequence that it gives is in the input's order
    masked: bool = False
    zero_padding: bool = False  # a step of padding gives zeros, not the output before it
    peepholes: bool = False  # an LSTM's gates i, f and o see c
    clip: float | None = None  # bounds what the gates and the candidate are computed from

    axis: ClassVar[int] = 1  # of the units within a step

    def shape(self, *inputs: Shape) -> Shape:
        if len(inputs[0]) != 2:
            raise InputError(f"it takes steps of features, got shape {inputs[0]}")
        return self.traced_shape(*inputs)

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        width = len(BLOCKS[self.cell]) * self.units
        weights = {
            "kernel": Weight((inputs[0][-1], width), initializers.glorot_uniform()),
            "recurrent_kernel": Weight((self.units, width), initializers.orthogonal()),
        }
        if self.bias:
            weights["bias"] = Weight((2, width) if self.reset_after else (width,), initializers.zeros)
        if self.peepholes:
            weights["peepholes"] = Weight((3, self.units), initializers.zeros)
        return weights

    def activate(self, name: str, a: Units) -> Units:
        return activation(name)(a if self.clip is None else jnp.clip(a, -self.clip, self.clip))

    def convert_layout(self, x: Tensor) -> Tensor:
        """Converts between (…, b, units) and the layout that a subclass uses within a step."""
        return x

    def store_state(self, state: Units) -> Units:
        """Returns a new state as it is. A subclass may make the compiler store it."""
        return state

    def tap_gate(self, w: Weights, name: str, value: Units) -> Units:
        """Returns a gate's value, or the candidate's as g. A subclass may inject a fault here."""
        return value

    def next_state(
        self, w: Weights, a: Tensor, new: Callable[[Units], Units], state: State
    ) -> tuple[State, Gates]:
        """Applies the cell's equations, and returns the new state and the gates.

        `a` holds the pre-activations of the blocks, except for a GRU's candidate, which `new` computes from
        r.
        """

        def candidate(a: Units) -> Units:
            return self.tap_gate(w, "g", self.activate(self.candidate, a))

        if self.cell == "simple":
            return (self.activate(self.candidate, a),), {}
        if self.cell == "gru":
            z, r = jnp.split(self.activate(self.gate, a), 2, self.axis)
            z, r = self.tap_gate(w, "z", z), self.tap_gate(w, "r", r)
            return (self.store_state(z * state[0] + (1 - z) * candidate(new(r))),), {"z": z, "r": r}

        def gate(index: int, a: Units, c: Units) -> Units:
            a = a + w["peepholes"][index] * c if self.peepholes else a
            return self.tap_gate(w, "ifo"[index], self.activate(self.gate, a))

        (i, f, g, o), c = jnp.split(a, 4, self.axis), state[1]
        i, f = gate(0, i, c), gate(1, f, c)
        c = self.store_state(f * c + i * candidate(g))
        o = gate(2, o, c)
        return (self.store_state(o * activation(self.output)(c)), c), {"i": i, "f": f, "o": o}

    def step(self, w: Weights, fed: Float[Array, "b columns"], state: State) -> tuple[State, Gates]:
        """Runs one step, given `fed`: the step's input times the kernel, plus the bias."""
        h, kernel, cut = state[0], w["recurrent_kernel"], 2 * self.units if self.cell == "gru" else None
        back = matmul(h, kernel if self.reset_after else kernel[:, :cut])
        back = back + w["bias"][1] if cut and self.reset_after and self.bias else back

        def new(r: Units) -> Units:
            kept = r * back[:, cut:] if self.reset_after else matmul(r * h, kernel[:, cut:])
            return fed[:, cut:] + kept

        return self.next_state(w, fed[:, :cut] + back[:, :cut], new, state)

    def fed_step(self, w: Weights, features: Tensor, state: State) -> tuple[State, Gates]:
        bias = w["bias"].reshape(-1, w["kernel"].shape[1])[0] if self.bias else 0
        return self.step(w, matmul(features, w["kernel"]) + bias, state)

    def advance(
        self, w: Weights, state: State, inputs: tuple[Tensor, Bool[Array, " b"] | None]
    ) -> tuple[State, Gates]:
        """Returns the state after one step, which padding leaves as it is, and its states and gates."""
        features, real = inputs
        new, gates = self.fed_step(w, features, state)
        if real is not None:
            new = tuple(
                jnp.where(self.convert_layout(real[:, None]), *pair) for pair in zip(new, state, strict=True)
            )
        return new, dict(zip("hc", new, strict=False)) | gates

    def scan(
        self, w: Weights, first: State, features: Tensor, real: Bool[Array, "steps b"] | None
    ) -> tuple[State, Gates]:
        return lax.scan(partial(self.advance, w), first, (features, real), reverse=self.reverse)

    def unroll(self, w: Weights, *x: Tensor) -> tuple[Tensor, Steps]:
        """Returns the output, and the states and gates at every step. XLA drops those that are not read."""
        real = x[1].astype(bool).T if self.masked else None
        zeros = jnp.zeros((len(x[0]), self.units), x[0].dtype)
        given = x[2:] if self.masked else x[1:]
        first = given or ((zeros, zeros) if self.cell == "lstm" else (zeros,))

        first, features = jax.tree.map(self.convert_layout, (first, x[0].swapaxes(0, 1)))
        state, vectors = jax.tree.map(self.convert_layout, self.scan(w, first, features, real))
        steps, h = Steps(vectors, real, self.reverse), vectors["h"]
        if self.result != "sequence":
            return state[1 if self.result == "cell" else 0], steps
        if real is not None:
            # Before its first real step a layer gives zeros, whatever its first state.
            shown = real if self.zero_padding else lax.cummax(real.astype(jnp.int8), 0, self.reverse) > 0
            h = jnp.where(shown[..., None], h, 0)
        return h.swapaxes(0, 1), steps

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return self.unroll(w, *x)[0]
