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

Units = Float[Array, "b units"]
State = tuple[Units, ...]  # h, and for an LSTM c

Gates = dict[str, Units]

BLOCKS = {"simple": "g", "gru": "zrg", "lstm": "ifgo"}  # of the weights' columns; g is the candidate
VECTORS = {"simple": "h", "gru": "hzr", "lstm": "hcifo"}  # what each kind of cell shows at each step


class Steps(NamedTuple):
    """What one direction of a layer did, in the input's order. Padding repeats the state before it."""

    vectors: Mapping[str, Float[Array, "steps b units"]]
    real: Bool[Array, "steps b"] | None  # None if no step is padding
    reverse: bool


@dataclass(frozen=True)
class Recurrent(Op):
    """One direction of one layer. The weights' blocks are in Keras's order: i, f, g, o, or z, r, g.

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

    def through(self, name: str, a: Units) -> Units:
        return activation(name)(a if self.clip is None else jnp.clip(a, -self.clip, self.clip))

    def turned(self, x: Tensor) -> Tensor:
        """Between (…, b, units) and the layout within a step."""
        return x

    def kept(self, state: Units) -> Units:
        return state

    def gated(self, w: Weights, name: str, value: Units) -> Units:
        """Each gate passes through here, and the candidate as g."""
        return value

    def next_state(
        self, w: Weights, a: Tensor, new: Callable[[Units], Units], state: State
    ) -> tuple[State, Gates]:
        """The cells' equations. `a` are the blocks' sums, but for a GRU's last, which `new` gives from r."""

        def candidate(a: Units) -> Units:
            return self.gated(w, "g", self.through(self.candidate, a))

        if self.cell == "simple":
            return (self.through(self.candidate, a),), {}
        if self.cell == "gru":
            z, r = jnp.split(self.through(self.gate, a), 2, self.axis)
            z, r = self.gated(w, "z", z), self.gated(w, "r", r)
            return (self.kept(z * state[0] + (1 - z) * candidate(new(r))),), {"z": z, "r": r}

        def gate(index: int, a: Units, c: Units) -> Units:
            a = a + w["peepholes"][index] * c if self.peepholes else a
            return self.gated(w, "ifo"[index], self.through(self.gate, a))

        (i, f, g, o), c = jnp.split(a, 4, self.axis), state[1]
        i, f = gate(0, i, c), gate(1, f, c)
        c = self.kept(f * c + i * candidate(g))
        o = gate(2, o, c)
        return (self.kept(o * activation(self.output)(c)), c), {"i": i, "f": f, "o": o}

    def step(self, w: Weights, fed: Float[Array, "b blocks*units"], state: State) -> tuple[State, Gates]:
        """`fed` is the step's input times the kernel, plus the bias."""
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
        """The state after a step, which padding leaves as it is, and all that the step shows."""
        features, real = inputs
        new, gates = self.fed_step(w, features, state)
        if real is not None:
            new = tuple(jnp.where(self.turned(real[:, None]), *pair) for pair in zip(new, state, strict=True))
        return new, dict(zip("hc", new, strict=False)) | gates

    def scanned(
        self, w: Weights, first: State, features: Tensor, real: Bool[Array, "steps b"] | None
    ) -> tuple[State, Gates]:
        return lax.scan(partial(self.advance, w), first, (features, real), reverse=self.reverse)

    def unfolded(self, w: Weights, *x: Tensor) -> tuple[Tensor, Steps]:
        """The output, and every step. Compiled code keeps only those vectors that it reads."""
        real = x[1].astype(bool).T if self.masked else None
        zeros = jnp.zeros((len(x[0]), self.units), x[0].dtype)
        first = x[1 + self.masked :] or (zeros,) * (1 + (self.cell == "lstm"))

        first, features = jax.tree.map(self.turned, (first, x[0].swapaxes(0, 1)))
        state, vectors = jax.tree.map(self.turned, self.scanned(w, first, features, real))
        steps, h = Steps(vectors, real, self.reverse), vectors["h"]
        if self.result != "sequence":
            return state[self.result == "cell"], steps
        if real is not None:
            # Before its first real step a layer gives zeros, whatever its first state.
            shown = real if self.zero_padding else lax.cummax(real.astype(jnp.int8), 0, self.reverse) > 0
            h = jnp.where(shown[..., None], h, 0)
        return h.swapaxes(0, 1), steps

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return self.unfolded(w, *x)[0]
