"""Recurrent layers: one scan over the steps, in which padding changes no state."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.nn import initializers
from jaxtyping import Array, Bool, Float

from jaxcov.errors import InputError
from jaxcov.models.activations import activation
from jaxcov.models.ops.base import PRECISION, Op, Shape, Tensor, Weight, Weights

Units = Float[Array, "b units"]
State = tuple[Units, ...]  # h, and for an LSTM c

Gates = dict[str, Units]

_BLOCKS = {"simple": 1, "gru": 3, "lstm": 4}
VECTORS = {"simple": "h", "gru": "hzr", "lstm": "hcifo"}  # what each kind of cell shows at each step


class Steps(NamedTuple):
    """What one direction of a layer did, in the input's order. Padding repeats the state before it."""

    vectors: Mapping[str, Float[Array, "steps b units"]]
    real: Bool[Array, "steps b"] | None  # None if no step is padding
    reverse: bool


@dataclass(frozen=True)
class Recurrent(Op):
    """One direction of one layer. The weights' blocks are in Keras's order: i, f, g, o, or z, r, n.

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

    def shape(self, *inputs: Shape) -> Shape:
        if len(inputs[0]) != 2:
            raise InputError(f"it takes steps of features, got shape {inputs[0]}")
        return self.traced_shape(*inputs)

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        width = _BLOCKS[self.cell] * self.units
        weights = {
            "kernel": Weight((inputs[0][-1], width), initializers.glorot_uniform()),
            "recurrent_kernel": Weight((self.units, width), initializers.orthogonal()),
        }
        if self.bias:
            weights["bias"] = Weight((2, width) if self.reset_after else (width,), initializers.zeros)
        if self.peepholes:
            weights["peepholes"] = Weight((3, self.units), initializers.zeros)
        return weights

    def _through(self, name: str, a: Units) -> Units:
        return activation(name)(a if self.clip is None else jnp.clip(a, -self.clip, self.clip))

    def _gru(self, w: Weights, fed: Tensor, h: Units) -> tuple[State, Gates]:
        cut, kernel = 2 * self.units, w["recurrent_kernel"]
        back = jnp.matmul(h, kernel if self.reset_after else kernel[:, :cut], precision=PRECISION)
        back = back + w["bias"][1] if self.reset_after and self.bias else back
        z, r = jnp.split(self._through(self.gate, fed[:, :cut] + back[:, :cut]), 2, axis=1)
        kept = (
            r * back[:, cut:] if self.reset_after else jnp.matmul(r * h, kernel[:, cut:], precision=PRECISION)
        )
        return (z * h + (1 - z) * self._through(self.candidate, fed[:, cut:] + kept),), {"z": z, "r": r}

    def step(self, w: Weights, fed: Float[Array, "b blocks*units"], state: State) -> tuple[State, Gates]:
        """`fed` is the step's input times the kernel, plus the bias."""
        if self.cell == "gru":
            return self._gru(w, fed, state[0])
        a = fed + jnp.matmul(state[0], w["recurrent_kernel"], precision=PRECISION)
        if self.cell == "simple":
            return (self._through(self.candidate, a),), {}

        def gate(index: int, a: Units, c: Units) -> Units:
            return self._through(self.gate, a + w["peepholes"][index] * c if self.peepholes else a)

        (i, f, g, o), c = jnp.split(a, 4, axis=1), state[1]
        i, f = gate(0, i, c), gate(1, f, c)
        c = f * c + i * self._through(self.candidate, g)
        o = gate(2, o, c)
        return (o * activation(self.output)(c), c), {"i": i, "f": f, "o": o}

    def unfolded(self, w: Weights, *x: Tensor) -> tuple[Tensor, Steps]:
        """The output, and every step. Compiled code keeps only those vectors that it reads."""
        real = x[1].astype(bool).T if self.masked else None
        zeros = jnp.zeros((len(x[0]), self.units), x[0].dtype)
        first = x[1 + self.masked :] or (zeros,) * (1 + (self.cell == "lstm"))
        bias = w["bias"].reshape(-1, w["kernel"].shape[1])[0] if self.bias else 0

        def advance(state: State, inputs: tuple[Tensor, Array | None]) -> tuple[State, Gates]:
            features, counts = inputs
            new, gates = self.step(w, jnp.matmul(features, w["kernel"], precision=PRECISION) + bias, state)
            if counts is not None:
                new = tuple(jnp.where(counts[:, None], *pair) for pair in zip(new, state, strict=True))
            return new, dict(zip("hc", new, strict=False)) | gates

        state, vectors = lax.scan(advance, first, (x[0].swapaxes(0, 1), real), reverse=self.reverse)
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
