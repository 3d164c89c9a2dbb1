"""A recurrent layer with the batch last, in which a step is one product and each gate one block of memory."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxcov.backends.cpu.tiled import Packed
from jaxcov.graph.layout import in_stages, stored
from jaxcov.graph.ops import Recurrent, Tensor, Weights
from jaxcov.graph.ops.recurrent import VECTORS, Gates, State, Units

_FEW = 8  # rows, which fill a vector


@jax.custom_vjp
def _product(
    forth: Float[Array, "out in"], back: Float[Array, "in out"] | None, x: Float[Array, "in b"]
) -> Units:
    """Multiplies by a matrix whose transpose is given, or XLA would make that at each step of a gradient."""
    return forth @ x


_product.defvjp(lambda forth, back, x: (forth @ x, back), lambda back, g: (None, None, back @ g))


@dataclass(frozen=True)
class BatchLast(Recurrent, Packed):
    """A recurrent layer with the batch last. It has no gradient by its weights."""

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

    def convert_layout(self, x: Tensor) -> Tensor:
        return x.swapaxes(-1, -2)

    def store_state(self, state: Units) -> Units:
        return stored(state)  # or XLA works it out anew for each reader

    def activate(self, name: str, a: Units) -> Units:
        if name != "sigmoid" or self.clip is not None:
            return super().activate(name, a)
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

    def scan(
        self, w: Weights, first: State, features: Tensor, real: Bool[Array, "steps b"] | None
    ) -> tuple[State, Gates]:
        """Runs the steps, and saves work on those that need not be computed for every row.

        It skips the padding that all rows have at their ends. Without a mask, it computes the steps with
        which all rows begin alike for a few rows only. Loops of such lengths have no gradient, so this is
        for forward passes.
        """
        count, _, rows = features.shape
        if self.gradients or (real is None and rows <= _FEW):
            return super().scan(w, first, features, real)

        def alike(x: Tensor) -> Bool[Array, "..."]:
            return in_stages(jnp.all, in_stages(jnp.all, x == x[..., :1], x.ndim - 2), x.ndim - 2)

        def skipped(state: State, inputs: Any) -> tuple[State, Gates]:
            gates = dict.fromkeys(VECTORS[self.cell], jnp.zeros_like(state[0]))
            return state, gates | dict(zip("hc", state, strict=False))

        def shared(state: State, inputs: Any) -> tuple[State, Gates]:
            few = self.advance(w, *jax.tree.map(lambda x: x[:, :_FEW], (state, inputs)))
            return jax.tree.map(lambda x: jnp.broadcast_to(x[:, :1], (len(x), rows)), few)

        def run(step: Any, end: Any, carry: tuple[Any, State, Gates]) -> tuple[Any, State, Gates]:
            def advance(carry: tuple[Any, State, Gates]) -> tuple[Any, State, Gates]:
                (done, state, shown), at = carry, count - 1 - carry[0] if self.reverse else carry[0]
                state, new = step(state, jax.tree.map(lambda x: jnp.asarray(x)[at], (features, real)))
                return (
                    done + 1,
                    state,
                    {name: lax.dynamic_update_index_in_dim(v, new[name], at, 0) for name, v in shown.items()},
                )

            return lax.while_loop(lambda carry: carry[0] < end, advance, carry)

        def leading(flags: Bool[Array, " steps"], backwards: bool) -> Array:
            return lax.cummin(flags.astype(jnp.int32), reverse=backwards).sum(dtype=jnp.int32)

        blank = dict.fromkeys(VECTORS[self.cell], jnp.zeros((count, *first[0].shape), first[0].dtype))
        carry, whole = (jnp.int32(0), first, blank), partial(self.advance, w)
        if real is None:
            begun = run(shared, leading(alike(features) & alike(jnp.concatenate(first)), self.reverse), carry)
            return run(whole, count, begun)[1:]
        before, after = (leading(~real.any(axis=1), side) for side in (self.reverse, not self.reverse))
        return run(skipped, count, run(whole, count - after, run(skipped, before, carry)))[1:]
