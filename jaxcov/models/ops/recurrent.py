"""Recurrent layers: one scan over the steps, in which padding changes no state."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax
from jax.nn import initializers
from jaxtyping import Array, Float

from jaxcov.errors import InputError
from jaxcov.models.activations import activation
from jaxcov.models.ops.base import PRECISION, Op, Shape, Tensor, Weight, Weights

Units = Float[Array, "b units"]
State = tuple[Units, ...]  # h, and for an LSTM c

_BLOCKS = {"simple": 1, "gru": 3, "lstm": 4}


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

    def _gru(self, w: Weights, fed: Tensor, h: Units) -> Units:
        cut, kernel = 2 * self.units, w["recurrent_kernel"]
        back = jnp.matmul(h, kernel if self.reset_after else kernel[:, :cut], precision=PRECISION)
        back = back + w["bias"][1] if self.reset_after and self.bias else back
        z, r = jnp.split(self._through(self.gate, fed[:, :cut] + back[:, :cut]), 2, axis=1)
        kept = (
            r * back[:, cut:] if self.reset_after else jnp.matmul(r * h, kernel[:, cut:], precision=PRECISION)
        )
        return z * h + (1 - z) * self._through(self.candidate, fed[:, cut:] + kept)

    def step(self, w: Weights, fed: Float[Array, "b blocks*units"], state: State) -> State:
        """`fed` is the step's input times the kernel, plus the bias."""
        if self.cell == "gru":
            return (self._gru(w, fed, state[0]),)
        a = fed + jnp.matmul(state[0], w["recurrent_kernel"], precision=PRECISION)
        if self.cell == "simple":
            return (self._through(self.candidate, a),)

        def gate(index: int, a: Units, c: Units) -> Units:
            return self._through(self.gate, a + w["peepholes"][index] * c if self.peepholes else a)

        (i, f, g, o), c = jnp.split(a, 4, axis=1), state[1]
        c = gate(1, f, c) * c + gate(0, i, c) * self._through(self.candidate, g)
        return gate(2, o, c) * activation(self.output)(c), c

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        real = x[1].astype(bool).T[..., None] if self.masked else None
        zeros = jnp.zeros((len(x[0]), self.units), x[0].dtype)
        first = x[1 + self.masked :] or (zeros,) * (1 + (self.cell == "lstm"))
        bias = w["bias"].reshape(-1, w["kernel"].shape[1])[0] if self.bias else 0

        def advance(
            carry: tuple[State, Units], inputs: tuple[Tensor, Array | None]
        ) -> tuple[tuple[State, Units], Units | None]:
            (state, shown), (features, counts) = carry, inputs
            new = self.step(w, jnp.matmul(features, w["kernel"], precision=PRECISION) + bias, state)
            if counts is None:
                state, shown = new, new[0]
            else:
                state = tuple(jnp.where(counts, *pair) for pair in zip(new, state, strict=True))
                shown = jnp.where(counts, new[0], 0 if self.zero_padding else shown)
            return (state, shown), shown if self.result == "sequence" else None

        steps = x[0].swapaxes(0, 1), real
        (state, _), sequence = lax.scan(advance, (first, zeros), steps, reverse=self.reverse)
        return state[self.result == "cell"] if sequence is None else sequence.swapaxes(0, 1)
