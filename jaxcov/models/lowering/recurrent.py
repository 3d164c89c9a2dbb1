"""A recurrent layer with the batch last, in which a step is one product and each gate one block of memory."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxcov.models.layout import stored
from jaxcov.models.lowering.tiled import Packed
from jaxcov.models.ops import Recurrent, Tensor, Weights
from jaxcov.models.ops.recurrent import VECTORS, Gates, State, Units


@jax.custom_vjp
def _product(forth: Float[Array, "out in"], back: Float[Array, "in out"], x: Float[Array, "in b"]) -> Units:
    """With its transpose at hand, which XLA would make anew at each step of a gradient."""
    return forth @ x


_product.defvjp(lambda forth, back, x: (forth @ x, back), lambda back, g: (None, None, back @ g))


@dataclass(frozen=True)
class BatchLast(Recurrent, Packed):
    """It has no gradient by its weights."""

    gradients: bool = True
    axis = 0

    def pack(self, w: Weights) -> Weights:
        kernel, back = np.asarray(w["kernel"]), np.asarray(w["recurrent_kernel"])
        biases = np.asarray(w.get("bias", np.zeros_like(kernel[0]))).reshape(-1, kernel.shape[1], 1)
        cut = 2 * self.units if self.cell == "gru" else None
        parts = {"gates": (np.vstack([kernel[:, :cut], back[:, :cut]]), biases[:, :cut].sum(axis=0))}
        if cut and self.reset_after:
            parts |= {"fed": (kernel[:, cut:], biases[0, cut:]), "kept": (back[:, cut:], biases[-1, cut:])}
        elif cut:
            parts["new"] = np.vstack([kernel[:, cut:], back[:, cut:]]), biases[0, cut:]
        packed = {"peepholes": np.asarray(w["peepholes"])[..., None]} if self.peepholes else {}
        for name, (matrix, bias) in parts.items():
            packed |= {name: np.ascontiguousarray(matrix.T), f"{name} bias": bias}
            packed |= {f"{name} back": np.ascontiguousarray(matrix)} if self.gradients else {}
        return packed  # type: ignore[return-value]

    def turned(self, x: Tensor) -> Tensor:
        return x.swapaxes(-1, -2)

    def kept(self, state: Units) -> Units:
        return stored(state)  # or XLA works it out anew for each reader

    def through(self, name: str, a: Units) -> Units:
        if name != "sigmoid" or self.clip is not None:
            return super().through(name, a)
        return 0.5 * jnp.tanh(0.5 * a) + 0.5  # which is quicker than an exponential and a division

    def fed_step(self, w: Weights, features: Units, state: State) -> tuple[State, Gates]:
        def affine(name: str, *x: Units) -> Units:
            return _product(w[name], w.get(f"{name} back"), jnp.concatenate(x)) + w[f"{name} bias"]

        def new(r: Units) -> Units:
            h = state[0]
            return (
                affine("fed", features) + r * affine("kept", h)
                if self.reset_after
                else affine("new", features, r * h)
            )

        return self.next_state(w, affine("gates", features, state[0]), new, state)

    def advance(
        self, w: Weights, state: State, inputs: tuple[Tensor, Bool[Array, " b"] | None]
    ) -> tuple[State, Gates]:
        """Skips a step that is padding in every row, but not for a gradient, which that slows fivefold."""
        step = partial(super().advance, w, state, inputs)
        if inputs[1] is None or self.gradients:
            return step()
        shown = dict.fromkeys(VECTORS[self.cell], jnp.zeros_like(state[0])) | dict(
            zip("hc", state, strict=False)
        )
        return lax.cond(inputs[1].any(), step, lambda: (state, shown))
